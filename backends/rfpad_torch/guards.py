"""Checks of values inside a graph."""

from typing import Any

import torch
from torch import Tensor

from rfpad_torch import internals


def checked_lengths(lengths: Tensor, size: Any, message: str) -> Tensor:
    is_bad = (lengths < 0) | (lengths > size)
    if torch.compiler.is_compiling():
        internals.assert_in_graph(~is_bad.any(), message)
        if not internals.is_exporting():
            return lengths
    # ONNX and TorchScript drop the assertion, but refuse an index that is out of range.
    return lengths + lengths.new_zeros(1).index_select(0, is_bad.to(torch.int64))


def guarded(y: Tensor, lengths: Any, sizes: Any, message: str) -> Tensor:
    return y  # every graph can raise in `checked_lengths`
