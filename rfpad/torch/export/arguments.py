"""The ways in which a model's arguments may be split among the inputs of a batch."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Argument(NamedTuple):
    """One reading of a tensor that the model takes. The first argument is the input."""

    name: str
    shape: tuple[int, ...]
    is_per_row: bool
    columns: tuple[int | None, ...]
    """For each axis, the column of `n` that holds its lengths, or None."""

    @classmethod
    def of_input(cls, shape: Sequence[int], axes: Sequence[int]) -> "Argument":
        columns = (axes.index(axis) if axis in axes else None for axis in range(len(shape)))
        return cls("x", tuple(shape), True, tuple(columns))

    @property
    def is_cropped(self) -> bool:
        return any(column is not None for column in self.columns)

    def describe(self) -> str:
        cropped = [axis for axis, column in enumerate(self.columns) if column is not None]
        split = "have a row for each input" if self.is_per_row else "be shared by all inputs"
        return split + (f", with padding on axes {cropped}" if cropped else "")

    def check(self, given: Tensor, x: Tensor, axes: Sequence[int]) -> None:
        """Raise unless a tensor has the shape that goes with the batch `x`."""
        sizes = [
            size if column is None else x.shape[axes[column]]
            for size, column in zip(self.shape, self.columns, strict=True)
        ]
        sizes = [x.shape[0], *sizes[1:]] if self.is_per_row else sizes
        if not isinstance(given, Tensor):
            raise TypeError(f"{self.name} is a {type(given).__name__}. Give a tensor.")
        if given.dim() != len(sizes) or any(a != b for a, b in zip(given.shape, sizes)):  # noqa: B905
            raise ValueError(
                f"{self.name} has the shape {list(given.shape)}, but this call needs {sizes}. To "
                "let another axis vary, name it in axes=."
            )


class Declared(NamedTuple):
    """The names of the arguments about which the user has said something."""

    shared: tuple[str, ...]
    per_row: tuple[str, ...]
    ragged: tuple[str, ...]

    def check(self, names: Sequence[str]) -> None:
        for keyword, given in zip(self._fields, self, strict=True):
            if unknown := [name for name in given if name not in names]:
                raise ValueError(
                    f"{keyword} names {unknown[0]!r}, but the example's arguments after the input "
                    f"are {list(names)}. Give example as a tuple with a tensor for each argument."
                )


def readings(name: str, shape: Sequence[int], x: Argument, declared: Declared) -> list[Argument]:
    """Each reading of an argument that its shape and the user's words allow."""
    padded = {column: x.shape[axis] for axis, column in enumerate(x.columns) if column is not None}
    found = []
    for is_per_row in (True, False):
        if name in (declared.shared if is_per_row else declared.per_row):
            continue
        if is_per_row and tuple(shape[:1]) != x.shape[:1]:
            continue
        options = [[None, *(c for c in padded if padded[c] == size)] for size in shape]
        options = [[None], *options[1:]] if is_per_row else options
        for columns in itertools.product(*options):
            reading = Argument(name, tuple(shape), is_per_row, columns)
            if reading.is_cropped or name not in declared.ragged:
                found.append(reading)
    if not found:
        raise ValueError(
            f"{name} has the shape {list(shape)}, and the input has {list(x.shape)}. An argument "
            "in per_row needs the input's batch on axis 0, and one in ragged needs its padded size."
        )
    return found


def ambiguity(first: Sequence[Argument], second: Sequence[Argument]) -> ValueError:
    """The error for two readings with which the model runs."""
    one, other = next(pair for pair in zip(first, second, strict=True) if pair[0] != pair[1])
    names = f'("{one.name}",)'
    if one.is_per_row != other.is_per_row:
        advice = f"Say which, with per_row={names} or shared={names}."
    elif one.is_cropped != other.is_cropped:
        split = "per_row" if one.is_per_row else "shared"
        advice = (
            f"If it is padded like the input, pass ragged={names}, {split}={names}. If its size "
            "matches by chance, give an example that is padded to another size."
        )
    else:
        advice = "Give an example whose padded sizes differ from each other and from other sizes."
    return ValueError(f"{one.name} may {one.describe()}, or {other.describe()}. {advice}")


class Signature(NamedTuple):
    """What a program is traced for."""

    arguments: tuple[Argument, ...]
    dtypes: tuple[torch.dtype, ...]
    devices: tuple[torch.device, ...]
    axes: tuple[int, ...]
    fill: float | list[float] | None
