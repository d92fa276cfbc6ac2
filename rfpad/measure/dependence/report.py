"""The result of `batch_dependence`, as text and as a plot."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from behavior_versions.errors import printable
from rfpad.measure.frameworks.base import Array
from rfpad.measure.wording import figure_by_layer, share, title

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT_COLUMNS = 400
_PLOT_RANGE = (1e-7, 1.0)


class Cause(enum.StrEnum):
    """Why a layer's result depends on its batch.

    Example:
        >>> Cause.PADDING == "padding"
        True
    """

    PADDING = "padding"
    """A conv or a pool reads cells past a sequence's end."""
    NORMALIZATION = "normalization"
    """Statistics are taken over cells past a sequence's end, or over other sequences."""
    OTHER = "other"
    """Any other cause, such as attention without a mask, a recurrent layer or random noise."""


class LayerError(NamedTuple):
    """How far one call of one layer is from its result alone, in the sequence that moves most.

    Attributes:
        module: The layer's name in its model. The model itself is `""`.
        kind: The layer's class.
        error: The largest difference on a real cell, as a share of that cell's size alone, or of
            the result's typical size if that is larger.
        sequence: The row of that sequence in the batch.
        by_position: The error at each real position of the first ragged axis. It has one value if
            the result has no such axis.
        differs: Whether the error is more than rounding.

    Example:
        >>> import torch, rfpad.torch
        >>> pool = torch.nn.AvgPool1d(2, ceil_mode=True)
        >>> x = torch.tensor([[[1.0, 1, 1, 1, 1]], [[1, 1, 1, 0, 0]]])
        >>> layer = rfpad.torch.batch_dependence(pool, x, [5, 3]).first
        >>> layer.sequence, layer.by_position
        (1, (0.0, 0.5))
    """

    module: str
    kind: str
    error: float
    sequence: int
    by_position: tuple[float, ...]
    differs: bool


@dataclass(frozen=True, repr=False)
class DependenceReport:
    """What `batch_dependence` found. Print it, or read its attributes.

    A model may discard a difference later, so `layers[-1]` shows whether its own result differs.

    Rounding is judged cell by cell, with the tolerances of `rfpad.compare`, for the type of each
    result or of its inputs if that is coarser. A layer may also move 8 times as far as the rounding
    errors measured in its inputs or inside it, or as a change of the input's last bit moves it.
    Nothing is excused past 1,000 times the tolerance. `tolerance=` sets one fixed limit instead.

    Attributes:
        layers: Each call of a layer that was compared, in the order in which they returned.
        cause: The likely cause of the first difference, or None if nothing differs.
        reason: That cause, in a sentence.
        fix: What to do about it.
        skipped: The layers whose result in the batch could not be lined up with their result
            alone, such as a loss.

    Example:
        >>> import torch, rfpad.torch
        >>> x = torch.tensor([[[1.0, 1]], [[1, 0]]])
        >>> report = rfpad.torch.batch_dependence(torch.nn.AdaptiveAvgPool1d(1), x, [2, 1])
        >>> report.module, report.error, report.cause.value
        ('', 0.5, 'padding')
    """

    layers: tuple[LayerError, ...]
    cause: Cause | None = None
    reason: str | None = None
    fix: str | None = None
    skipped: tuple[str, ...] = ()

    @property
    def first(self) -> LayerError | None:
        """The first layer that differs, or None."""
        return next((layer for layer in self.layers if layer.differs), None)

    @property
    def module(self) -> str | None:
        """The name of the first module that differs on real cells, or None."""
        return self.first.module if self.first else None

    @property
    def error(self) -> float:
        """The error of the first module that differs. If none does, the largest rounding error."""
        if self.first:
            return self.first.error
        return max((layer.error for layer in self.layers), default=0.0)

    def __str__(self) -> str:
        if first := self.first:
            last = self.layers[-1]
            lines = [
                f"{title(first.module, first.kind)} is the first to depend on the batch",
                f"  sequence {first.sequence} differs from its result alone by "
                f"{_share(first.error)}; at the end, {title(last.module, last.kind)} differs by "
                f"{_share(last.error)}",
                f"  Likely cause ({self.cause}): {self.reason}",
                f"  Fix: {self.fix}",
            ]
        else:
            lines = [
                f"No layer depends on this batch: {len(self.layers)} compared, "
                f"and the largest relative error is {self.error:.1e}"
            ]
        if self.skipped:
            names = ", ".join(printable(name) or "the model" for name in self.skipped)
            lines.append(f"  Not compared, as batched and alone do not line up: {names}")
        return "\n".join(lines)

    __repr__ = __str__

    def plot(self) -> "Figure":
        """Draw the error by layer and position.

        Returns:
            A matplotlib figure. Keep it with its `savefig`.

        Raises:
            ImportError: If matplotlib is not installed.
        """
        names = [layer.module for layer in self.layers]
        figure, axes = figure_by_layer(names, str(self).splitlines()[0])
        rows = np.array([_resampled(layer.by_position) for layer in self.layers])
        image = axes.imshow(
            rows.clip(*_PLOT_RANGE),
            norm="log",
            vmin=_PLOT_RANGE[0],
            vmax=_PLOT_RANGE[1],
            aspect="auto",
            interpolation="nearest",
            extent=(0, 100, len(rows) - 0.5, -0.5),
        )
        axes.set_xlabel("position in the sequence (% of its length)")
        figure.colorbar(image, label="relative error, batched against alone")
        return figure


def _resampled(errors: Sequence[float]) -> Array:
    # The largest of each stretch, so that one bad cell at the end stays in sight.
    starts = np.arange(_PLOT_COLUMNS) * len(errors) // _PLOT_COLUMNS
    return np.asarray(np.maximum.reduceat(np.array(errors), starts))


def _share(error: float) -> str:
    return "a value that is not finite" if math.isinf(error) else share(error)
