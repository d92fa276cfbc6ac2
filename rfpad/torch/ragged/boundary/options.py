"""The keywords that `lengths` and `attach` share."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rfpad.given_lengths import Axes
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.values.padding import Fill

Names = str | Iterable[str]


class Options(NamedTuple):
    axes: Axes = None
    side: str = "right"
    fill: Fill | None = None
    """`None` if the user gave none. Masks then keep their stock values, and the rest get 0."""
    fallback: bool = True
    shared: tuple[str, ...] = ()
    """The arguments that every sequence gets whole."""
    per_row: tuple[str, ...] = ()
    """The arguments that have a row for each sequence."""

    @classmethod
    def stored(cls, keywords: Mapping[str, Any]) -> "Options":
        """The options of a pickled attachment. Release 0.2 stored 0 where no fill was given."""
        options = cls(**keywords)
        has_no_fill = "shared" not in keywords and options.fill == 0
        return options._replace(fill=None) if has_no_fill else options


def checked_options(
    axes: Axes = None,
    side: str = "right",
    fill: Fill | None = None,
    fallback: bool = True,
    shared: Names = (),
    per_row: Names = (),
) -> Options:
    if side not in ("right", "left"):
        raise LengthsError(f'side is {side!r}. Use "right" or "left".')
    if fill is not None:
        numbers = np.array(fill.tolist() if isinstance(fill, Tensor) else fill)
        if numbers.ndim > 1 or numbers.dtype.kind not in "biuf":
            raise LengthsError("fill must be a number, or a vector with a number for each feature.")
        fill = numbers.tolist()
    shared, per_row = _names("shared", shared), _names("per_row", per_row)
    if both := set(shared) & set(per_row):
        raise LengthsError(f"{min(both)} is in both shared and per_row. Name it in one of them.")
    return Options(axes, side, fill, fallback, shared, per_row)


def _names(keyword: str, given: Names) -> tuple[str, ...]:
    is_one = isinstance(given, str | Tensor) or not isinstance(given, Iterable)
    names: tuple[Any, ...] = (given,) if is_one else tuple(given)
    if not all(isinstance(name, str) for name in names):
        raise LengthsError(
            f'{keyword} takes the names of the model\'s arguments, as in {keyword}=("mean",).'
        )
    return names
