"""Runs the kernel on the padded batch and overwrites the tails. This suits nearly full batches."""

from rfpad.engine.backend import Tensor
from rfpad.engine.batch import HostLengths
from rfpad.engine.strategies.ragged import RaggedBatch, regions
from rfpad.engine.strategies.shapes import ShapeInfo


def applies(info: ShapeInfo) -> bool:
    return info.has_uniform_padding


def cost(info: ShapeInfo, rows: HostLengths) -> float:
    costs = info.costs
    read = costs.read + costs.move if info.reads_tails else 0
    return read + costs.kernel + costs.cache_misses + costs.zero_tails + costs.move


def run(ragged: RaggedBatch) -> Tensor:
    return ragged.host.zero_tails(ragged.run_dense(_neutralized(ragged)), regions(ragged.out_rows))


def _neutralized(ragged: RaggedBatch) -> Tensor:
    if not ragged.tails_matter:
        return ragged.x
    info, real = ragged.info, regions(ragged.rows)
    return ragged.host.copy_regions(ragged.x, real, real, info.extent, info.neutral)
