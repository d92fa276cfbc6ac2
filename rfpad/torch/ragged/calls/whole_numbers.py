"""Lets `int(lengths.max())` stand for all sequences, as `lengths.max().item()` does.

Python's `int` can only return one number. So the function that calls it runs again, with a copy of
its code in which those calls go to `_whole_number`. Every other use of the name stays as it is.
"""

import contextlib
import dis
import functools
import gc
import itertools
import traceback
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from rfpad.core.patches import Shared
from rfpad.core.stack import columns_of, package_of
from rfpad.torch.ragged import places
from rfpad.torch.ragged.errors import Divergence
from rfpad.torch.ragged.values.batch import THREAD, is_followed
from rfpad.torch.ragged.values.sizes import DIFFERENT_DATA, SIZE_TYPES, derive
from rfpad.torch.ragged.values.tensor import Sequences

_NAME = "__rfpad_int__"
_MOST_NAMES = 128
"""An instruction has one byte for a name's number and a flag."""


def behind(error: BaseException | None) -> FunctionType | None:
    """The function whose `int()` got different values from the data, if that was the cause."""
    if not isinstance(error, Divergence) or error.reason != DIFFERENT_DATA:
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    frame = next((f for f in reversed(frames) if package_of(f) not in ("rfpad", "torch")), None)
    if frame is None or "int" in frame.f_globals or len(frame.f_code.co_names) >= _MOST_NAMES:
        return None
    if columns_of(frame)[::2] not in _calls_of_int(frame.f_code).values():
        return None
    # A frame that has ended holds its function, but has no attribute for it.
    functions = [held for held in gc.get_referents(frame) if type(held) is FunctionType]
    return next((own for own in functions if _is_running(own, frame.f_code)), None)


def _is_running(function: FunctionType, code: CodeType) -> bool:
    """Another thread may have swapped the code since."""
    return _with_own_int(function.__code__) == _with_own_int(code)


@functools.lru_cache(maxsize=256)
def _calls_of_int(code: CodeType) -> dict[int, tuple[int | None, ...]]:
    """Each instruction that loads `int` only to call it, with the line and column of that call."""
    steps = list(dis.get_instructions(code))
    starts = {step.offset: tuple(step.positions or ())[::2] for step in steps}
    calls = {starts[step.offset] for step in steps if step.opname == "CALL"}
    return {
        step.offset: starts[step.offset]
        for step, after in itertools.pairwise(steps)
        if step.opname == "LOAD_GLOBAL" and step.argval in ("int", _NAME)
        if after.opname not in ("LOAD_ATTR", "LOAD_METHOD")
        if starts[step.offset] in calls and None not in starts[step.offset]
    }


@functools.lru_cache(maxsize=256)
def _with_own_int(code: CodeType) -> CodeType:
    if _NAME in code.co_names or len(code.co_names) >= _MOST_NAMES:
        return code
    steps = bytearray(code.co_code)
    for offset in _calls_of_int(code):
        steps[offset + 1] = 2 * len(code.co_names) + steps[offset + 1] % 2
    return code.replace(co_code=bytes(steps), co_names=(*code.co_names, _NAME))


@functools.lru_cache(maxsize=256)
def _swapping(function: FunctionType) -> Shared:
    def swap(undo: contextlib.ExitStack) -> None:
        # The name stays, because another thread may still be running the copy afterwards.
        function.__globals__[_NAME] = _whole_number
        undo.callback(setattr, function, "__code__", function.__code__)
        function.__code__ = _with_own_int(function.__code__)

    return Shared(swap)


@contextlib.contextmanager
def followed_in(function: FunctionType, call: Any) -> Iterator[None]:
    """While the running module calls this function, its `int()` may give a `Size`."""
    before, call.int_depth = call.int_depth, len(call.stack)
    try:
        with _swapping(function)():
            yield
    finally:
        call.int_depth = before


def _whole_number(*args: Any, **kwargs: Any) -> Any:
    call, value = THREAD.call, args[0] if len(args) == 1 and not kwargs else None
    is_asked = call is not None and call.int_depth == len(call.stack)
    if not is_asked or type(value) not in (Sequences, *SIZE_TYPES):
        return int(*args, **kwargs)
    assert value is not None
    # A checkpoint repeats its function in the backward pass, when the code is swapped back.
    if not is_followed(value.batch) or places.is_in_checkpoint(call.attempt):
        return int(value)
    number = value.item() if type(value) is Sequences else value
    whole: Any = number if type(number) is bool else derive(int, number)
    return whole if type(whole) in SIZE_TYPES and not whole.is_uniform else int(whole)
