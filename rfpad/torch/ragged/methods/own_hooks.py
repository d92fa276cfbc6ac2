"""The user's hooks on a scope's own model.

They see the user's arguments and the padded results. One that changes a value may have read the
padding, so it runs again as a part of the model.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rfpad.torch.ragged import hooks, trees
from rfpad.torch.ragged.boundary.samples import Call
from rfpad.torch.ragged.calls.model_call import is_observed
from rfpad.torch.ragged.dispatch import draws, loop, writes
from rfpad.torch.ragged.dispatch.registry import name_of
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.values.journal import (
    Journal,
    SavedItems,
    SavedValues,
    containers_of,
    mutable_parts,
)
from rfpad.torch.ragged.values.shapes import has_values
from rfpad_torch import internals

Run = Callable[[Callable[..., Any], Call], Any]
"""Gives each sequence its result of a function, for the arguments of the padded batch."""

_CURRENT: ContextVar["_HookedCall | None"] = ContextVar(__name__, default=None)
_WRAP_IT = "Give the lengths to a module around the model, such as nn.Sequential(model)."


def call_model(model: nn.Module, args: Any, kwargs: Any, forward: hooks.Forward) -> Any:
    """Run a model's hooks around `forward`, which is to call `run_forward` if it has lengths."""
    if not is_observed(model):
        return hooks.call_with_hooks(model, args, kwargs, forward, hooks.directly, Journal())
    call = _HookedCall(model, (args, dict(kwargs)), forward)
    token = _CURRENT.set(call)
    try:
        return hooks.call_with_hooks(
            model, args, kwargs, call.forward, call.invoke, Journal(), call.review
        )
    finally:
        _CURRENT.reset(token)


def run_forward(model: nn.Module, forward: Callable[..., Any], arguments: Call, run: Run) -> Any:
    """Run the model's `forward`, together with those of its hooks that change a value."""
    call = _CURRENT.get()
    if call is None or call.model is not model:
        return run(forward, arguments)
    return call.run_forward(forward, arguments, run)


class _HookedCall:
    """One call of a model that has hooks of the user's."""

    def __init__(self, model: nn.Module, given: Call, forward: hooks.Forward) -> None:
        self.model, self._given, self._forward = model, given, forward
        self._arguments = given
        """The arguments after the pre-hooks."""
        has_pre_hook = any(map(hooks.is_users, internals.hooks_before(model)))
        inputs = trees.tensors_in(given) if has_pre_hook else []
        self._inputs, self._uses = _SavedTensors(inputs), _Uses(inputs)
        self._is_changed_by_pre_hook = False
        self._joined: list[internals.Hook] = []
        """The forward hooks that run as a part of the model."""
        self._passed: list[internals.Hook] = []
        """Those that have since cast or picked from the result. A second run must repeat them."""
        self._before: _State | None = None
        """It stays `None` if the call has no lengths, or the model no forward hook."""
        self._result: Any = None
        """What the next forward hook gets."""
        self._leaves: list[tuple[Any, Any]] = []
        """Each leaf of the model's result, with a copy that no hook writes into."""

    def invoke(self, hook: Callable[..., Any], given: tuple[Any, ...]) -> Any:
        with self._uses if self._uses.ids else contextlib.nullcontext():
            return hook(*given)

    def forward(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self._arguments = args, kwargs
        self._result = self._forward(model, args, kwargs)
        if self._before is not None:
            self._before.forget_unchanged()
            self._leaves = [(leaf, _copied(leaf)) for leaf in trees.leaves_in(self._result)]
            self._uses = _Uses(trees.tensors_in(self._result))
        return self._result

    def run_forward(self, forward: Callable[..., Any], arguments: Call, run: Run) -> Any:
        model = self.model
        if not self._joined:  # or else this is a second run of the same call
            self._is_changed_by_pre_hook = self._take_back_changed_input()
        pre_hooks = list(filter(hooks.is_users, internals.hooks_before(model)))
        pre_hooks = pre_hooks if self._is_changed_by_pre_hook else []
        if any(map(hooks.is_users, internals.hooks_after(model))):
            self._before = _State(model, (self._given, arguments))
        if not pre_hooks and not self._joined:
            return run(forward, arguments)

        def hooked(*args: Any, **kwargs: Any) -> Any:
            invoke = hooks.directly
            args, kwargs = hooks.run_pre_hooks(model, pre_hooks, args, kwargs, invoke, Journal())
            result = forward(*args, **kwargs)
            for hook in self._joined:
                result = hooks.run_hook(model, hook, args, kwargs, result, invoke)
            return result

        vars(hooked)["__wrapped__"] = forward  # for its signature
        return run(hooked, self._given if pre_hooks else arguments)

    def _take_back_changed_input(self) -> bool:
        """Undo the pre-hooks' writes, and say whether they have changed any value of the input."""
        if self._uses.has_read:
            old, new = trees.leaves_in(self._given), trees.leaves_in(self._arguments)
        else:  # What a pre-hook adds without a look at the input is an argument of its own.
            old = trees.tensors_in(self._given)
            new = trees.tensors_in(self._arguments)[: len(old)]
        is_replaced = len(old) != len(new) or not all(map(_is_kept, old, old, new))
        return self._inputs.restore() or is_replaced or self._uses.has_written

    def review(self, hook: internals.Hook, result: Any) -> Any:
        """The result to go on with, once a forward hook has had it."""
        if self._before is None:
            return result
        leaves = trees.leaves_in(result) if hooks.is_users(hook) else []
        is_kept = all(any(_is_kept(*old, leaf) for old in self._leaves) for leaf in leaves)
        if is_kept and not (leaves and self._uses.has_written):
            if result is not self._result:
                self._passed.append(hook)
                self._result = result
            return result
        if any(is_observed(part) for part in self.model.modules() if part is not self.model):
            warnings.warn(
                "a forward hook on the model itself changes its result, so the model runs again, "
                f"and the hooks inside it see this batch twice. {_WRAP_IT}",
                stacklevel=1,
            )
        self._before.restore()
        self._joined += [*self._passed, hook]
        self._passed.clear()
        return self.forward(self.model, *self._arguments)


class _Uses(TorchFunctionMode):
    """Notes whether code writes into some tensors, or reads more than their type or device."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.ids, self._memories = set(map(id, tensors)), set(map(loop.memory_of, tensors))
        self.has_read = self.has_written = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if name_of(func) not in ("dtype", "device"):
            given = trees.tensors_in((args, kwargs))
            self.has_read |= not self.ids.isdisjoint(map(id, given))
        targets = writes.targets_of(func, args, kwargs)
        self.has_written |= not self._memories.isdisjoint(map(loop.memory_of, targets))
        return func(*args, **kwargs)


class _State:
    """What a call may change in its model, its arguments and the random generators."""

    def __init__(self, model: nn.Module, arguments: Any) -> None:
        containers, tensors = mutable_parts(arguments), trees.tensors_in(arguments)
        for module in model.modules():
            if not isinstance(module, nn.modules.lazy.LazyModuleMixin):  # Its weights must stay.
                containers += vars(module), internals.own_buffers(module)
                containers += containers_of(module, is_changing=False)
                tensors += module.buffers(recurse=False)
        self._containers = list(map(SavedItems, containers))
        self._tensors = _SavedTensors(tensors)
        generators = draws.TORCH, draws.NUMPY, draws.PYTHON
        self._generators = [functools.partial(put, get()) for get, put in generators]

    def forget_unchanged(self) -> None:
        """Call this before the hooks run, so that what they store in the model stays there."""
        self._containers = [saved for saved in self._containers if saved.has_changed()]

    def restore(self) -> None:
        for restore in self._containers:
            restore()
        for rewind in self._generators:
            rewind()
        self._tensors.restore()


class _SavedTensors:
    def __init__(self, tensors: list[Tensor]) -> None:
        self._saved = [(SavedValues(tensor), tensor.grad_fn) for tensor in tensors]

    def restore(self) -> bool:
        """Put the values back, and say whether any had changed."""
        changed = [pair for pair in self._saved if not _is_same(pair[0].values, pair[0].target)]
        for saved, history in changed:
            if saved.target.grad_fn is not history:
                raise LengthsError(
                    "a hook on the model itself changes a value, so rfpad must repeat it, but "
                    f"cannot undo a write into an argument that needs a gradient. {_WRAP_IT}"
                )
            saved()
        return bool(changed)


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _is_kept(old: Any, values: Any, new: Any) -> bool:
    """Whether `new` is `old` with these values, or a view, a move or a cast of it.

    Equal values are not enough: `x - x.min()` changes nothing where the padding is the least.
    """
    is_alike = isinstance(old, Tensor) and isinstance(new, Tensor)
    is_alike = is_alike and (old.dtype, old.device) == (new.dtype, new.device)
    return not (is_alike and loop.memory_of(old) != loop.memory_of(new)) and _is_same(values, new)


def _is_same(old: Any, new: Any) -> bool:
    """Whether the values are equal, after a move or a cast."""
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return old.shape == new.shape and old.tobytes() == new.tobytes()
    if old is new or not isinstance(old, Tensor) or not isinstance(new, Tensor):
        return old is new
    if old.shape != new.shape or not has_values(new) or new.layout != torch.strided:
        return old.shape == new.shape
    return bool(old.to(new).isclose(new, 0, 0, equal_nan=True).all())
