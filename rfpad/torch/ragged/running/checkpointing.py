"""Activation checkpointing repeats a function in the backward pass, when its scope may be gone."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import checkpoint as torch_checkpoint

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.following.dispatch import FollowingMode
from rfpad.torch.ragged.running.thread import watched_by
from rfpad.torch.ragged.values.batch import THREAD
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad.torch.scopes import SCOPES, using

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


def _generator(patches: Patches, original: Any) -> Any:
    count = original.__code__.co_argcount - 1  # the settings, which differ between releases

    def start(function: Any, /, *rest: Any, **kwargs: Any) -> Any:
        if THREAD.run is not None:
            # The statistics of a batch norm could not be repeated for one sequence.
            is_off = THREAD.run.is_in_lockstep
            return (None for _ in "_") if is_off else original(function, *rest, **kwargs)
        if THREAD.call is None:
            return original(_in_same_scopes(patches, function), *rest, **kwargs)
        with watched_by(None):
            repeat, tensors = _followed_again(function, rest[count:], kwargs)
        return original(_in_same_scopes(patches, repeat), *rest[:count], *tensors)

    return start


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


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "_checkpoint_without_reentrant_generator": _generator,
    "CheckpointFunction": _reentrant,
}
"""What replaces two names in `torch.utils.checkpoint`, given rfpad's patches and the original."""


def _followed_again(function: Any, args: Any, kwargs: Any) -> tuple[Any, list[torch.Tensor]]:
    """A function that follows the same steps again, and tensors that tell torch the devices."""
    call = THREAD.call
    stack, scopes = list(call.stack), list(call.scopes)

    def frozen(arguments: Any) -> Any:
        copies = {id(e): e.frozen() for e in trees.tensors_in(arguments) if type(e) is Sequences}
        return trees.map_leaves(lambda each: copies.get(id(each), each), arguments)

    kept = frozen((args, kwargs))

    def repeat(*_: Any) -> None:
        with watched_by(None, call=call, batch=call.batch), _revived(call, stack, scopes):
            own = frozen(kept)
            with watched_by(FollowingMode()):
                function(*own[0], **own[1])

    given = trees.tensors_in(kept)
    return repeat, [each.held.tensor if type(each) is Sequences else each for each in given]


@contextlib.contextmanager
def _revived(call: Any, stack: list[Any], scopes: list[Any]) -> Iterator[None]:
    batch = call.batch
    before = batch.is_live, call.stack, call.scopes, call.one_by_one
    mark = len(batch.journal.changes)
    batch.is_live, call.stack, call.scopes, call.one_by_one = True, list(stack), list(scopes), {}
    try:
        yield
    finally:
        batch.journal.undo_since(mark)  # the first run has left its attributes and statistics
        batch.escaped.clear()
        batch.is_live, call.stack, call.scopes, call.one_by_one = before
