"""The layers that are timed, and the batches that they run on."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Workload(NamedTuple):
    """A conv, or without `outputs` a max pool. Each axis is padded with `(kernel - 1) // 2`."""

    name: str
    shape: tuple[int, ...]
    """`[batch, channels, *spatial]`."""
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    outputs: int = 0
    groups: int = 1
    ragged: int = 1
    """How many spatial axes have lengths."""

    @property
    def padding(self) -> tuple[int, ...]:
        return tuple((cells - 1) // 2 for cells in self.kernel)

    def out_lengths(self, lengths: Any, axis: int) -> Any:
        room = lengths + 2 * self.padding[axis] - self.kernel[axis]
        return room // self.stride[axis] + 1

    def arrays(self) -> list[Array]:
        """The input, with noise in its padding too; and a conv's weight and bias."""
        rng = np.random.default_rng(0)
        x = rng.standard_normal(self.shape, np.float32)
        if not self.outputs:
            return [np.abs(x)]  # as after a ReLU; RETURNN on TensorFlow lets padding win a max
        shape = (self.outputs, self.shape[1] // self.groups, *self.kernel)
        weight = rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
        return [x, weight, rng.standard_normal(self.outputs, np.float32)]

    def lengths(self, fill: float, seed: int = 0) -> Array:
        """`[batch, ragged]`: one full sequence, and the rest spread evenly to make the `fill`."""
        rng, (batch, _, *sizes) = np.random.default_rng(seed), self.shape
        shares = np.linspace(1, 2 * fill - 1, batch)
        if seed:
            shares[1:] = (shares[1:] * rng.uniform(0.85, 1.15, batch - 1)).clip(max=1)
        sides = rng.permutation(shares)[:, None] ** (1 / self.ragged)
        return np.asarray(np.rint(sides * sizes[: self.ragged]).clip(1), np.int64)

    def resized(self, batch: int, length: int) -> "Workload":
        return self._replace(shape=(batch, self.shape[1], length, *self.shape[3:]))


TINY = Workload("streaming step", (4, 32, 16), (3,), (1,), 32)
TINY_LAYERS = (
    TINY,
    Workload("tiny 2-D conv", (2, 4, 10, 10), (3, 3), (1, 1), 4),
    Workload("tiny 2-D pool", (2, 4, 10, 10), (3, 3), (2, 2)),
)
"""They show what a call costs in Python, and are left out of the means."""
WHISPER = Workload("Whisper conv", (8, 384, 1000), (3,), (2,), 384)
LAYERS = (
    Workload("Conformer conv 1", (8, 1, 500, 80), (3, 3), (1, 1), 32),
    Workload("Conformer pool", (8, 32, 500, 80), (1, 2), (1, 2)),
    Workload("Conformer conv 2", (8, 32, 500, 40), (3, 3), (3, 1), 64),
    WHISPER,
    Workload("depthwise 31", (16, 256, 500), (31,), (1,), 256, groups=256),
    Workload("ResNet stem", (8, 3, 224, 224), (7, 7), (2, 2), 64, ragged=2),
    Workload("ResNet pool", (8, 64, 112, 112), (3, 3), (2, 2), ragged=2),
    *TINY_LAYERS,
)
RESNET = Workload("ResNet-50", (4, 3, 224, 224), (), (), ragged=2)
"""Only its input is described here."""
