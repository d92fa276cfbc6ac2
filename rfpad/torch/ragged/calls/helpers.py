"""Finds the function that keeps a module's `forward` from running on the batch.

Only that function then runs once per sequence, as SpecAugment does in wav2vec 2.0.
"""

import contextlib
import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from rfpad.core import patches
from rfpad.core.stack import first_outside, package_of
from rfpad.torch.ragged.values.batch import THREAD


class Helper(NamedTuple):
    """A method of the module, or a global function, that `forward` calls by its name."""

    owner: Any
    name: str
    caller: CodeType


def behind(error: BaseException | None, module: nn.Module) -> Helper | None:
    """The helper that `forward` was waiting for when this was raised, if there is one."""
    caller = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    frames = [frame for frame, _ in traceback.walk_tb(getattr(error, "__traceback__", None))]
    pair = next((pair for pair in itertools.pairwise(frames) if pair[0].f_code is caller), None)
    if pair is None or package_of(pair[1]) in ("rfpad", "torch", "numpy"):
        return None
    home, code = sys.modules.get(pair[0].f_globals["__name__"]), pair[1].f_code
    is_lazy = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
    if is_lazy or code.co_freevars not in ((), ("__class__",)):
        return None
    for owner, name in itertools.product((*type(module).__mro__, home), pair[0].f_code.co_names):
        function = getattr(owner, "__dict__", {}).get(name)
        own = getattr(function, "helper", function) if type(function) is FunctionType else None
        if own is not None and own.__code__ is code:
            return Helper(owner, name, pair[0].f_code)
    return None


def _caller() -> CodeType:
    """The code that has called a helper. Other threads may have wrapped that helper too."""
    return first_outside(sys._getframe(1), (__name__,)).f_code


def as_part(helper: Helper, call: Any) -> contextlib.AbstractContextManager[None]:
    """Let this call by the running module count as a part of the model, as a submodule does."""
    depth = len(call.stack)

    def wrap(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def part(*args: Any, **kwargs: Any) -> Any:
            is_followed = THREAD.call is call and THREAD.run is None and len(call.stack) == depth
            if is_followed and _caller() is helper.caller:
                return call.call_helper(function, args, kwargs)
            return function(*args, **kwargs)

        vars(part).setdefault("helper", function)
        return part

    return patches.wrapped(helper.owner, helper.name, wrap)
