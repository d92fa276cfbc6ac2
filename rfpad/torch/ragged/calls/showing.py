"""Shows a hook the padded batch, and takes back what the hook makes of it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import combining, writes
from rfpad.torch.ragged.dispatch.dispatcher import is_in_custom_function, recovered
from rfpad.torch.ragged.dispatch.op import follow, needs_gradient
from rfpad.torch.ragged.dispatch.registry import spellings
from rfpad.torch.ragged.errors import Divergence
from rfpad.torch.ragged.modes import OwnMode
from rfpad.torch.ragged.thread import watched_by
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.padding import LAYOUTS, from_user, to_user
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.storage import Padded
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad.torch.scopes import using

_SAME_ALONE = {
    *spellings(Tensor.dtype, Tensor.device, Tensor.dim, Tensor.ndim, Tensor.is_cuda),
    *spellings(Tensor.requires_grad, Tensor.grad_fn, Tensor.register_hook, Tensor.retain_grad),
    *spellings(torch.is_floating_point, Tensor.__repr__),
}


class _Shown:
    """Gives back the followed tensor that a padded one stands for."""

    def __init__(self, value: Sequences) -> None:
        frozen = value.frozen()
        self.value, self.at_the_time = value, lambda: frozen

    def __call__(self) -> Sequences:
        return self.value


class _Operand:
    """Stands for a padded tensor in a recorded call, so that the record does not keep it alive."""

    def __init__(self, source: Any) -> None:
        self.make = source.at_the_time if type(source) is _Shown else source


class _Recorder(OwnMode):
    """Notes how the hook computes each tensor, so that rfpad can do the same for each sequence."""

    def __init__(self, batch: SequenceBatch) -> None:
        super().__init__()
        self.batch = batch
        self.has_read = False
        """Whether the hook has taken a size or a value of the padded batch into Python."""
        self.has_written = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, batch, escaped = kwargs or {}, self.batch, self.batch.escaped
        tensors: list[Tensor] = []
        trees.collect_arguments((*args, *kwargs.values()), tensors, [])
        result = func(*args, **kwargs)
        if not any(tensor in escaped for tensor in tensors):
            return result
        if is_in_custom_function():
            # A backward hook passes its tensors through one. They keep their lengths.
            self.has_read |= func is not Tensor.view_as and func not in _SAME_ALONE
            return result
        self.has_written |= any(
            target in escaped for target in writes.targets_of(func, args, kwargs)
        )
        made = trees.tensors_in(result)
        self.has_read |= not made and func not in _SAME_ALONE
        is_sound = not self.has_read and not self.has_written
        call = trees.map_arguments(
            lambda arg: _Operand(escaped.get(arg)) if arg in escaped else arg, (args, kwargs)
        )

        @functools.cache
        def replay() -> list[Tensor]:
            if not is_sound:
                batch.diverge("it uses what a hook made from the padded batch", whole_model=True)
            own = trees.map_arguments(
                lambda arg: arg.make() if type(arg) is _Operand else arg, call
            )
            return trees.tensors_in(follow(func, *own[0], **own[1]))

        for place, tensor in enumerate(made):
            if tensor not in escaped:
                escaped[tensor] = lambda place=place: replay()[place]  # type: ignore[misc]
        return result


def invoke(batch: SequenceBatch, hook: Callable[..., Any], given: tuple[Any, ...]) -> Any:
    """Call a hook once with padded tensors, and return its result as followed ones."""
    shown: dict[int, Tensor] = {}

    def show(value: Any) -> Any:
        if type(value) in SIZE_TYPES:
            return value.plain()
        if type(value) is Sequences and value.batch is batch:
            if id(value) not in shown:
                shown[id(value)] = _padded(value)
            return shown[id(value)]
        return value

    recorder = _Recorder(batch)
    with watched_by(None):
        padded = trees.map_leaves(show, given)
    parts = [part for _, part in trees.walk(padded[-1])]
    with using(()), watched_by(recorder, call=None, batch=None):
        result = hook(*padded)
    is_edited = list(map(id, parts)) != [id(part) for _, part in trees.walk(padded[-1])]
    returned = trees.tensors_in(result)
    is_new = not set(map(id, returned)) <= set(map(id, shown.values()))
    if shown and (recorder.has_written or is_edited or (recorder.has_read and is_new)):
        return hook(*given)  # it is a part of the model, and only following it tells what it does
    replaced = dict(zip(map(id, returned), trees.tensors_in(padded[-1]), strict=False))

    def take_back(value: Any) -> Any:
        """A tensor from elsewhere has the lengths of the one whose place it takes."""
        old = replaced.get(id(value))
        layout = LAYOUTS.get(old)
        if old is None or layout is None or value in batch.escaped or value.shape != old.shape:
            return recovered(batch, value)
        held = Padded(from_user(value, layout))
        return Sequences.make(batch, held, layout.extents, layout.batch_axis)

    with watched_by(None):
        return trees.map_leaves(take_back, result)


def _padded(value: Sequences) -> Tensor:
    batch = value.batch
    tensor = combining.whole_or_none(value)
    if tensor is None:
        tensor, layout = to_user(value, None if batch.ran_old_layer else 0)
        tensor = tensor.clone()
        LAYOUTS[tensor] = layout
        if needs_gradient(value) and layout.batch_axis is not None:
            # The model goes on from the hook's tensor, so that a gradient hook on it fires.
            value.held = Padded(from_user(tensor, layout).clone())
    batch.escaped[tensor] = _Shown(value)
    return tensor


def for_observer(value: Sequences) -> Tensor:
    """What a hook would see. Looking does not count as the model's use of the tensor."""
    divergence = value.batch.divergence
    try:
        with watched_by(None), torch.no_grad():
            return to_user(value)[0]
    except Divergence:
        value.batch.divergence = divergence
        raise RuntimeError("the tensor has been changed through another view of it") from None
