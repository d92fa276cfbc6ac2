"""What rfpad changes in torch while a scope is open. The last scope to close undoes it.

Nothing is put on the model, so a copy or a pickle of it has no trace of a scope. Each replacement
looks at the state of its own thread, and otherwise does what torch does.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import nn

from rfpad import engine
from rfpad.core.patches import Shared, Wrap, wrapped
from rfpad.torch.ragged import hooks
from rfpad.torch.ragged.calls import checkpointing
from rfpad.torch.ragged.dispatch import draws
from rfpad.torch.ragged.rules.windows import rfpad_op
from rfpad.torch.ragged.thread import INTERCEPTION, intercepting_modules
from rfpad.torch.ragged.values.batch import THREAD
from rfpad.torch.scopes import SCOPES, scope_of
from rfpad_torch import internals, releases

_CHANGERS = """
    __setattr__ __delattr__ register_buffer register_parameter add_module register_forward_hook
    register_forward_pre_hook
"""


@Shared
def installed(undo: contextlib.ExitStack) -> None:
    releases.require(internals.LENGTHS)
    replacements: tuple[tuple[Any, str, Wrap], ...] = (
        (nn.Module, "__call__", _calling),
        *((nn.Module, name, _changing) for name in _CHANGERS.split()),
        *checkpointing.replacements(installed),
        *draws.replacements(),
    )
    for owner, name, wrap in replacements:
        undo.enter_context(wrapped(owner, name, wrap))
    undo.enter_context(nn.modules.module.register_module_forward_pre_hook(hooks.guard))
    engine.interceptors.append(rfpad_op)
    undo.callback(engine.interceptors.remove, rfpad_op)


@Shared
def without_compiler(undo: contextlib.ExitStack) -> None:
    """A compiled part of the model runs as it is written, so that it can be followed."""
    if internals.is_compiler_loaded():
        undo.enter_context(torch.compiler.set_stance("force_eager"))


@functools.cache
def _calling(original: Any) -> Any:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        if (running := THREAD.run or THREAD.call) is not None:
            return running.call_module(module, args, kwargs)
        if (interceptor := INTERCEPTION.interceptor) is not None:
            with intercepting_modules(None):
                return interceptor(module, (args, kwargs), lambda: call(module, *args, **kwargs))
        if (scope := scope_of(module)) is not None:
            return scope.call(args, kwargs)
        for outer in SCOPES.get():
            outer.check_outside_call(module)
        return original(module, *args, **kwargs)

    return call


@functools.cache
def _changing(original: Any) -> Any:
    @functools.wraps(original)
    def change(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (running := THREAD.run or THREAD.call) is not None:
            running.save_module(module, is_changing=True)
        return original(module, *args, **kwargs)

    return change
