"""How torch is running the current code."""

from collections.abc import Callable
from typing import Any

import torch

from rfpad_torch import internals

HAS_OLD_COMPILER = torch.__version__ < "2.13"
"""Older releases of `torch.compile` cannot trace the named tuples that plans are made of."""

_WITHOUT_FLOAT64 = ("mps",)


def is_tracing() -> bool:
    return torch.compiler.is_compiling() or bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def is_compiling() -> bool:
    return is_tracing()


def graph_escape() -> Callable[..., Any] | None:
    if HAS_OLD_COMPILER and torch.compiler.is_dynamo_compiling():
        return internals.call_outside_graph
    return None


def is_recomputing() -> bool:
    return internals.is_in_backward()


def autocasts(x: torch.Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def conv_dtype(x: torch.Tensor) -> str:
    is_cast = autocasts(x) and x.dtype != torch.float64
    dtype = torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
    return str(dtype).removeprefix("torch.")


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in _WITHOUT_FLOAT64 else torch.float64


def is_checked_on_device(lengths: torch.Tensor) -> bool:
    return not lengths.is_cpu


def is_plain_cpu_tensor(x: torch.Tensor) -> bool:
    """Whether eager code may read `x` and write into results, at no cost and unobserved."""
    # Transforms, subclasses and dispatch modes expect plain ops, and none of them in place.
    return (
        not is_tracing() and type(x) is torch.Tensor and x.is_cpu and not internals.is_transformed()
    )


def is_certain(condition: bool) -> bool:
    """Whether a condition on sizes holds, without tying a traced graph to the sizes seen."""
    if not torch.compiler.is_compiling():
        return condition is True  # under torch.jit.trace, sizes are tensors
    if torch.compiler.is_dynamo_compiling() and HAS_OLD_COMPILER:
        return condition is True  # it cannot trace the function below
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)
