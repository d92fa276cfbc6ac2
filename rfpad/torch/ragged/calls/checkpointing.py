"""Activation checkpointing repeats a function in the backward pass, when its scope may be gone."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import checkpoint as torch_checkpoint

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch.dispatcher import FollowingMode
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.thread import watched_by
from rfpad.torch.ragged.values.batch import THREAD
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad.torch.scopes import SCOPES, using
from rfpad_torch import internals
from rfpad_torch.internals import Checkpoint

Patches = Callable[[], contextlib.AbstractContextManager[None]]


def _in_same_scopes(patches: Patches, function: Any, *, is_reentrant: bool = False) -> Any:
    scopes = SCOPES.get()

    def repeat(*args: Any, **kwargs: Any) -> Any:
        before, THREAD.is_in_checkpoint = THREAD.is_in_checkpoint, is_reentrant
        try:
            with patches(), using(scopes):
                return function(*args, **kwargs)
        finally:
            THREAD.is_in_checkpoint = before

    return repeat


def _steered(patches: Patches, given: Checkpoint) -> Checkpoint | None:
    """What torch is to repeat in the backward pass. `None` switches the checkpoint off."""
    if THREAD.run is not None:
        return None if THREAD.run.skips_checkpoints else given
    if THREAD.call is None:
        return given._replace(function=_in_same_scopes(patches, given.function))
    if THREAD.call.skips_checkpoints:
        return None
    with watched_by(None):
        repeat, tensors = _followed_again(*given)
    return Checkpoint(_in_same_scopes(patches, repeat), tuple(tensors), {})


def _refusing(original: Any) -> Any:
    """Where rfpad cannot steer a checkpoint, the hooks that torch enters for it still show it."""

    def enter(hooks: Any) -> Any:
        if type(hooks).__module__ == torch_checkpoint.__name__ and SCOPES.get():
            feature = "Activation checkpointing inside rfpad.torch.lengths"
            raise LengthsError(str(internals.changed(feature, "checkpoint() works in a new way")))
        return original(hooks)

    return enter


@functools.cache
def _reentrant(patches: Patches, original: Any) -> Any:
    def apply(function: Any, preserve: bool, *args: Any) -> Any:
        if THREAD.call is None and THREAD.run is None:
            repeat = _in_same_scopes(patches, function, is_reentrant=True)
            return original.apply(repeat, preserve, *args)
        return torch_checkpoint.checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserve
        )

    return type(original.__name__, (original,), {"apply": staticmethod(apply)})


def replacements(patches: Patches) -> list[tuple[Any, str, Callable[[Any], Any]]]:
    """What to replace in torch: an owner, a name, and what makes the new value from the old."""
    reentrant = torch_checkpoint, "CheckpointFunction", functools.partial(_reentrant, patches)
    if patch := internals.checkpoint_patch(functools.partial(_steered, patches)):
        return [reentrant, (torch_checkpoint, *patch)]
    hooks = torch.autograd.graph.saved_tensors_hooks
    return [reentrant, (hooks, "__enter__", _refusing)]


def _followed_again(function: Any, args: Any, kwargs: Any) -> tuple[Any, list[torch.Tensor]]:
    """A function that follows the same steps again, and tensors that tell torch the devices."""
    call = THREAD.call
    stack, scopes = list(call.stack), list(call.scopes)

    def frozen(arguments: Any) -> Any:
        copies = {id(x): x.frozen() for x in trees.tensors_in(arguments) if type(x) is Sequences}
        return trees.replace_parts(arguments, copies)

    kept = frozen((args, kwargs))

    def repeat(*_: Any) -> None:
        with watched_by(None, call=call, batch=call.batch), _revived(call, stack, scopes):
            own = frozen(kept)
            with watched_by(FollowingMode()):
                function(*own[0], **own[1])

    given = trees.tensors_in(kept)
    return repeat, [tensor.held.tensor if type(tensor) is Sequences else tensor for tensor in given]


@contextlib.contextmanager
def _revived(call: Any, stack: list[Any], scopes: list[Any]) -> Iterator[None]:
    """A block in which a call that has ended is running again, in the module where it was."""
    batch = call.batch
    before = batch.is_live, call.stack, call.scopes, call.one_by_one
    mark = len(batch.journal.changes)
    batch.is_live, call.stack, call.scopes, call.one_by_one = True, list(stack), list(scopes), {}
    try:
        yield
    finally:
        batch.journal.undo_since(mark)  # the first run has left its attributes and statistics
        batch.escaped.clear()
        batch.tables.clear()
        batch.is_live, call.stack, call.scopes, call.one_by_one = before
