"""Makes a backward pass run under the behavior that its forward pass had.

Activation checkpointing and custom gradients run Python code during the backward pass, when a scope
or a bound model's call has ended. Neither framework has a public way to carry state there, so a few
of their functions are hooked. That happens once a program has chosen a behavior.
"""

import atexit
import contextlib
import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from behavior_versions import ConfigError
from rfpad.core.hooks import Hook, after_import, hooked


class Carried(Protocol):
    """State that a backward pass gets back from its forward pass. A `Setting` is one."""

    def choice(self) -> Any: ...
    def run(self, choice: Any, function: Callable[[], Any]) -> Any: ...


Choices = list[tuple[Carried, Any]]

_AUTOGRAD = "torch.autograd.function"
_carried: set[Carried] = set()
_for_the_process = contextlib.ExitStack()
_is_hooked = False


def carry_into_backward_pass(state: Carried) -> None:
    """From now on, give each backward pass the value that this state had in the forward pass."""
    global _is_hooked
    _carried.add(state)
    if not _is_hooked:
        _is_hooked = True
        _for_the_process.enter_context(after_import([_AUTOGRAD], _note_choices_on_nodes))
        _for_the_process.enter_context(hooked(_HOOKS, _warn_of_failure))
        atexit.register(_for_the_process.close)


def _current_choices() -> Choices:
    choices = []
    for state in tuple(_carried):
        # A setting without a valid behavior raises where it is read, and not in unrelated code.
        with contextlib.suppress(ConfigError):
            choices.append((state, state.choice()))
    return choices


def _under(choices: Choices, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = functools.partial(function, *args, **kwargs)
    for state, choice in choices:
        call = functools.partial(state.run, choice, call)
    return call()


def _note_choices_on_nodes(module: ModuleType) -> None:
    """torch makes one node for each call of an `autograd.Function`, such as a checkpoint."""

    def note(node: Any) -> None:
        node._rfpad_choices = _current_choices()

    module.BackwardCFunction.__init__ = note


def _torch_backward(original: Callable[..., Any], node: Any, /, *gradients: Any) -> Any:
    return _under(getattr(node, "_rfpad_choices", []), original, node, *gradients)


def _torch_checkpoint(
    original: Callable[..., None], frame: Any, /, recompute_fn: Any, *args: Any, **kwargs: Any
) -> None:
    original(frame, functools.partial(_under, _current_choices(), recompute_fn), *args, **kwargs)


def _tensorflow_gradient(original: Callable[..., Any], function: Any, /, *rest: Any) -> Any:
    from rfpad_tensorflow.internals import with_signature_of

    choices = _current_choices()

    @functools.wraps(function)
    def forward(*args: Any, **kwargs: Any) -> Any:
        result, gradient = function(*args, **kwargs)

        def backward(*args: Any, **kwargs: Any) -> Any:
            return _under(choices, gradient, *args, **kwargs)

        # TensorFlow looks for `variables` among the gradient function's own arguments.
        return result, with_signature_of(gradient, backward)

    return original(forward, *rest)


_HOOKS: dict[str, dict[str, Hook]] = {
    _AUTOGRAD: {"BackwardCFunction.apply": _torch_backward},
    "torch.utils.checkpoint": {"_CheckpointFrame.__init__": _torch_checkpoint},
    "tensorflow.python.ops.custom_gradient": {
        "_eager_mode_decorator": _tensorflow_gradient,
        "_graph_mode_decorator": _tensorflow_gradient,
    },
}


def _warn_of_failure(function: str) -> None:
    warnings.warn(
        f"this release of the framework has no {function}, so a backward pass may recompute under "
        "another behavior than its forward pass had. Upgrade rfpad.",
        RuntimeWarning,
        stacklevel=2,
    )
