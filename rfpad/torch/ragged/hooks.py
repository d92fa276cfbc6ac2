"""Calls a module's hooks in torch's order, around a forward pass that rfpad supplies."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import BackwardHook

from rfpad.torch import libraries
from rfpad.torch.ragged.errors import LengthsError, refuse_to_compile
from rfpad.torch.ragged.values.journal import Journal, SavedItems
from rfpad.torch.scopes import scope_of
from rfpad_torch import internals

Forward = Callable[[nn.Module, Any, dict[str, Any]], Any]
Invoke = Callable[[Callable[..., Any], tuple[Any, ...]], Any]
"""Calls a hook with these arguments, of which it may replace the last."""


SCOPED_MODELS: list[nn.Module] = []
"""The models of all open scopes, in a form that the compiler can read."""


def guard(module: nn.Module, args: Any) -> None:
    """A global pre-hook. It runs only where something goes around rfpad, as a compiler does."""
    if torch.compiler.is_compiling():
        if any(model is module for model in SCOPED_MODELS):
            refuse_to_compile()
    elif scope_of(module) is not None:
        refuse_to_compile()


def directly(hook: Callable[..., Any], given: tuple[Any, ...]) -> Any:
    return hook(*given)


def has_hooks(module: nn.Module) -> bool:
    return internals.has_hooks(module, ignored_global_pre_hooks=1)  # the guard


def call_with_hooks(
    module: nn.Module,
    args: Any,
    kwargs: dict[str, Any],
    forward: Forward,
    invoke: Invoke | None,
    journal: Journal,
    review: Callable[[internals.Hook, Any], Any] = lambda hook, result: result,
) -> Any:
    """What `module(*args, **kwargs)` does. With `invoke=None`, the user's hooks do not fire.

    `review` gets the result after each forward hook, and gives the result to go on with.
    """
    before = internals.hooks_before(module)
    args, kwargs = run_pre_hooks(module, before, args, kwargs, invoke, journal)
    if invoke is None:
        return forward(module, args, kwargs)
    after = internals.hooks_after(module)

    def run(hook: internals.Hook, result: Any) -> Any:
        return review(hook, run_hook(module, hook, args, kwargs, result, invoke))

    backward, result = _backward_hook(module), None
    try:
        args = invoke(backward.setup_input_hook, (args,)) if backward else args
        result = forward(module, args, kwargs)
        while after:
            result = run(after.pop(0), result)
    except BaseException:
        for hook in after:
            if hook.runs_after_errors:
                with contextlib.suppress(Exception):
                    run(hook, result)
        raise
    return invoke(backward.setup_output_hook, (result,)) if backward else result


def run_hook(
    module: nn.Module, hook: internals.Hook, args: Any, kwargs: Any, result: Any, invoke: Invoke
) -> Any:
    """The module's result after one forward hook."""
    given = (args, kwargs, result) if hook.takes_keywords else (args, result)
    changed = invoke(functools.partial(hook.function, module), given)
    return result if changed is None else changed


def is_users(hook: internals.Hook) -> bool:
    """Whether a hook is not a library's own part of the model."""
    return not libraries.is_from_framework(hook.function)


def run_pre_hooks(
    module: nn.Module,
    hooks: Iterable[internals.Hook],
    args: Any,
    kwargs: dict[str, Any],
    invoke: Invoke | None,
    journal: Journal,
) -> tuple[Any, dict[str, Any]]:
    """The module's arguments after these pre-hooks."""
    for hook, takes_keywords, _ in hooks:
        if hook is guard:
            continue
        if internals.initializes_lazily(hook):
            journal.is_paused = True
            try:
                hook(module, args, kwargs)
            finally:
                journal.is_paused = False
        elif internals.computes_weight(hook):
            hook(module, args)
        elif invoke is not None and takes_keywords:
            changed = invoke(functools.partial(_with_keywords, hook, module), ((args, kwargs),))
            args, kwargs = changed or (args, kwargs)
        elif invoke is not None:
            changed = invoke(functools.partial(hook, module), (args,))
            if changed is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
    return args, kwargs


def _with_keywords(hook: Any, module: nn.Module, arguments: Any) -> Any:
    """A hook may also change the keywords in place."""
    keywords = SavedItems(dict(arguments[1]))
    changed = hook(module, arguments[0], keywords.target)
    return changed or ((arguments[0], keywords.target) if keywords.has_changed() else None)


def _backward_hook(module: nn.Module) -> BackwardHook | None:
    full, others, before = internals.backward_hooks(module)
    if others:
        raise LengthsError(
            f"a {type(module).__name__} has a hook from register_backward_hook, which would see "
            "only the last step of rfpad's work. Use register_full_backward_hook."
        )
    return BackwardHook(module, full, before) if full or before else None
