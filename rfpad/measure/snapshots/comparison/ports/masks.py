"""Leaving out the padded cells of a result whose mask only one framework carries."""

import numpy as np

from rfpad.measure.snapshots.comparison.ports.layouts import is_whole
from rfpad.measure.snapshots.records import TensorRecord
from rfpad.measure.snapshots.summary import ACTIVATION_BUCKETS, summarize


def with_mask_of(
    masked: TensorRecord, mask: TensorRecord | None, bare: TensorRecord
) -> TensorRecord:
    """`bare` as if it had the mask too. Where its real cells are not stored, all cells count."""
    real = next(
        (cells for digest, cells in bare.by_argument.values() if digest == masked.mask), None
    )
    is_readable = mask and is_whole(mask) and is_whole(bare) and bare.shape == masked.shape
    if real is None and mask and is_readable and len(mask.shape) == len(bare.shape):
        cells = np.where(
            mask.whole.sample.reshape(mask.shape), bare.whole.sample.reshape(bare.shape), 0
        )
        real = summarize(cells, ACTIVATION_BUCKETS)
    return bare.model_copy(update={"mask": masked.mask, "real": real or bare.whole})
