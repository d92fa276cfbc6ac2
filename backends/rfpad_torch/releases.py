"""Checks, at a feature's first use, that this release of torch still does what it relies on."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rfpad_torch import internals


def require(feature: str) -> None:
    """Raise a `ChangedTorchError` unless `internals.LENGTHS` or `WITH_LENGTHS` can work."""
    if (fault := _fault(feature)) is not None:
        raise internals.changed(feature, fault)


@functools.cache
def _fault(feature: str) -> str | None:
    if missing := internals.missing_names(feature):
        return f"{missing[0]} is gone"
    if ".".join(torch.__version__.split(".")[:2]) in internals.TESTED_RELEASES:
        return None
    # A new thread has none of the caller's modes, transforms or gradient settings.
    with ThreadPoolExecutor(1) as thread:
        for fault, holds in PROBES[feature].items():
            outcome = thread.submit(holds)
            if (error := outcome.exception()) is not None:
                return f"{fault} ({type(error).__name__}: {error})"
            if not outcome.result():
                return fault
    return None


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def _modes_can_be_hidden() -> bool:
    with _Calls() as mode:
        with internals.no_modes():
            torch.zeros(1)
        torch.ones(1)
    return bool(mode.seen == [torch.ones])


def _modes_see_no_grad() -> bool:
    with _Calls() as mode, torch.no_grad():
        return internals.set_grad_enabled in mode.seen


def _modes_see_into_python_functions() -> bool:
    x = torch.ones(1, 1)
    with _Calls() as mode:
        internals.call_python_body(torch.nn.functional.normalize, (x,), {})
    return bool(mode.seen) and torch.nn.functional.normalize not in mode.seen


def _custom_functions_show() -> bool:
    seen = [internals.is_in_custom_function()]

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
            seen.append(internals.is_in_custom_function())
            return x

    Probe.apply(torch.ones(1))  # type: ignore[no-untyped-call]
    return seen == [False, True]


def _views_and_writes_show() -> bool:
    x = torch.ones(2)
    view, version = x[:1], internals.version_of(x)
    view.zero_()
    is_view = internals.base_of(view) is x and internals.storage_id(view) == internals.storage_id(x)
    return is_view and internals.shares_storage(x) and internals.version_of(x) > version


def _hooks_are_found() -> bool:
    module = torch.nn.Module()
    module.register_forward_pre_hook(print, with_kwargs=True)
    module.register_forward_hook(print, always_call=True)
    found = internals.hooks_before(module)[-1], internals.hooks_after(module)[-1]
    return found == ((print, True, False), (print, False, True))


def _ops_stay_whole() -> bool:
    seen, linear = [], torch.ops.aten.linear.default

    class Ops(internals.DispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
            seen.append(op)
            return op(*args, **(kwargs or {}))

    x = torch.ones(1, 1, requires_grad=True)
    with internals.ops_kept_whole(), Ops():
        torch.nn.functional.linear(x, x)
    parts = internals.decomposition(linear)
    is_declared = not internals.schema(linear).is_mutable
    return seen == [linear] and is_declared and parts is not None and bool(parts(x, x, None) == 1)


def _compiling_can_be_feigned() -> bool:
    with internals.as_if_compiling():
        return bool(torch.compiler.is_compiling())


_OF_BOTH = {
    "function modes cannot be set aside": _modes_can_be_hidden,
    "a custom autograd function cannot be told from other code": _custom_functions_show,
}
PROBES: dict[str, dict[str, Callable[[], bool]]] = {
    internals.LENGTHS: {
        **_OF_BOTH,
        "function modes do not see torch.no_grad": _modes_see_no_grad,
        "function modes cannot look into torch.nn.functional": _modes_see_into_python_functions,
        "views and writes to a tensor cannot be noticed": _views_and_writes_show,
        "a module's hooks cannot be listed": _hooks_are_found,
    },
    internals.WITH_LENGTHS: {
        **_OF_BOTH,
        "dispatch modes do not see whole ops": _ops_stay_whole,
        "torch.compiler.is_compiling cannot be made true": _compiling_can_be_feigned,
    },
}
"""For each feature, what may have changed, and a function that is true if it has not."""
