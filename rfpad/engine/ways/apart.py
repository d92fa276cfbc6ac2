"""Run each sequence by itself, at its own length. It pays for long sequences."""

import math
from collections.abc import Callable

from rfpad.engine.backend import Tensor
from rfpad.engine.batch import Rows, widened
from rfpad.engine.dense import run_dense
from rfpad.engine.ways.outline import Outline
from rfpad.engine.ways.ragged import Ragged, boxes


def suits(outline: Outline) -> bool:
    return True


def cost(outline: Outline, rows: Rows) -> float:
    work, fill = outline.work, sum(map(math.prod, rows)) / math.prod(outline.extent)
    return fill * work.kernel + work.write + len(rows) * work.call + work.move


def run(ragged: Ragged) -> Tensor:
    sources, targets = boxes(ragged.rows), boxes(ragged.out_rows)
    return ragged.cutter.rearrange(
        ragged.x, sources, targets, ragged.outline.out_extent, 0, through=_kernel(ragged)
    )


def _kernel(ragged: Ragged) -> Callable[[Tensor], Tensor]:
    """The function that runs one sequence. Its weights' gradients add up in full precision."""
    backend, job = ragged.backend, ragged.job
    weights = [each for each in (job.weight, job.bias) if each is not None]
    if not any(map(ragged.cutter.is_recorded, weights)):
        return ragged.run_dense
    if (dtype := backend.conv_dtype(ragged.x)) not in ("float16", "bfloat16"):
        return ragged.run_dense
    # A framework adds up the gradients of a shared tensor in that tensor's dtype. So the
    # sequences share float32 weights, and each one rounds them for itself.
    shared = [widened(backend, each) for each in weights]

    def run_one(x: Tensor) -> Tensor:
        weight, *bias = (backend.cast(each, dtype) for each in shared)
        return run_dense(backend, job._replace(weight=weight, bias=bias[0] if bias else None), x)

    return run_one
