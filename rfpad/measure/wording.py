"""What the reports share: how they name a module and an error, and the frame of their plots."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from behavior_versions.errors import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_LABELS = 40


def figure_by_layer(modules: Sequence[str], heading: str) -> "tuple[Figure, Axes]":
    """A figure with one row for each module, from the top down."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError('Plots need matplotlib: pip install "rfpad[plot]"') from error

    rows = range(0, len(modules), math.ceil(len(modules) / _MOST_LABELS) or 1)
    figure, axes = pyplot.subplots(figsize=(10, max(4, 2 + 0.2 * len(rows))), layout="constrained")
    names = [modules[row] or "the model" for row in rows]
    axes.set_yticks(rows, names, fontsize="small", parse_math=False)
    axes.set_ylim(max(len(modules), 1) - 0.5, -0.5)
    figure.suptitle(heading, fontsize="medium", parse_math=False)
    return figure, axes


def title(module: str, kind: str) -> str:
    """A module's name and class, as a report words them."""
    return printable(f"{module or 'the model'} ({kind})")


def share(error: float) -> str:
    """A relative error, as a report words it."""
    return f"{error:.1%}" if error >= 1e-3 else f"{error:.1e}"


def moves(error: float) -> str:
    """The end of a sentence about a result with this relative change."""
    if math.isfinite(error):
        return f"moves by {share(error)}"
    return "changes its shape, its text, or its NaN or infinities"
