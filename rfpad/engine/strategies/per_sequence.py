"""Runs each sequence by itself, at its own length. This is fastest for long sequences."""

import math
from collections.abc import Callable

from rfpad.engine.backend import Tensor
from rfpad.engine.batch import HostLengths, widened
from rfpad.engine.dense import run_dense
from rfpad.engine.strategies.ragged import RaggedBatch, regions
from rfpad.engine.strategies.shapes import ShapeInfo


def applies(info: ShapeInfo) -> bool:
    return True


def cost(info: ShapeInfo, rows: HostLengths) -> float:
    costs, fill = info.costs, sum(map(math.prod, rows)) / math.prod(info.extent)
    return fill * costs.kernel + costs.write + len(rows) * costs.call + costs.move


def run(ragged: RaggedBatch) -> Tensor:
    sources, targets = regions(ragged.rows), regions(ragged.out_rows)
    return ragged.host.copy_regions(
        ragged.x, sources, targets, ragged.info.out_extent, 0, through=_kernel(ragged)
    )


def _kernel(ragged: RaggedBatch) -> Callable[[Tensor], Tensor]:
    """Return the function that runs one sequence, and sums weight gradients in full precision."""
    backend, bound = ragged.backend, ragged.bound
    weights = [tensor for tensor in (bound.weight, bound.bias) if tensor is not None]
    if not any(map(ragged.host.needs_gradient, weights)):
        return ragged.run_dense
    if (dtype := backend.conv_dtype(ragged.x)) not in ("float16", "bfloat16"):
        return ragged.run_dense
    # A framework adds up the gradients of a shared tensor in that tensor's dtype. So the
    # sequences share float32 weights, and each one rounds them for itself.
    shared = [widened(backend, tensor) for tensor in weights]

    def run_one(x: Tensor) -> Tensor:
        weight, *bias = (backend.cast(tensor, dtype) for tensor in shared)
        return run_dense(backend, bound._replace(weight=weight, bias=bias[0] if bias else None), x)

    return run_one
