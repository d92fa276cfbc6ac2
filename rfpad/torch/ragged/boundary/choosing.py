"""Where shapes allow several ways to take the arguments apart, the model itself decides."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.alone.trials import TrialError, findings_about
from rfpad.torch.ragged.boundary.splitting import Reading, Splitter
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.values.shapes import has_values

Attempt = Callable[[tuple[Any, dict[str, Any]]], Any]
"""Runs the model on one sequence's arguments in a trial."""

_MOST_TRIALS = 64


def choose_axes(
    options: list[Splitter], misreads: Callable[[Splitter], bool | None], attempt: Attempt
) -> Splitter:
    """`misreads` says whether the first layer would get a ragged axis as its features."""
    if len(options) > 1 and any(each.has_padding for each in options):
        options = _with_bad_padding(options) or options
    if len(options) > 1:
        verdicts = [misreads(each) for each in options]
        options = [each for each, bad in zip(options, verdicts, strict=True) if not bad] or options
        if len(options) > 1 and None in verdicts and any(each.has_padding for each in options):
            options = [each for each in options if _runs(each, attempt)] or options
    filled = [each for each in options if each.ragged.lengths.max(0).tolist() == each.sizes]
    shape = list(options[0].arguments.input.shape)
    is_even = any(not each.has_padding for each in options)
    if len(options) > 1 and len(filled) != 1 and len(shape) == 3 and not is_even:
        raise LengthsError(
            f"n may belong to axis 1 or axis 2 of the input, of shape {shape}. "
            "Say which, with axes=1 or axes=2."
        )
    return (filled or options)[0]


def _with_bad_padding(options: list[Splitter]) -> list[Splitter]:
    """Where exactly the padding is NaN or infinite, that shows the axes."""
    x = options[0].arguments.input
    if not x.is_cpu or not has_values(x) or (finite := x.isfinite()).all():
        return []

    def marks_padding(option: Splitter) -> bool:
        real = torch.from_numpy(option.ragged.real_cells(option.sizes, left=option.left))
        shape = [n if a == 0 or a in option.ragged.axes else 1 for a, n in enumerate(x.shape)]
        return bool((finite == real.view(shape)).all())

    return list(filter(marks_padding, options))


def _runs(splitter: Splitter, attempt: Attempt) -> bool:
    row, lengths = _telling_sequence(splitter)
    try:
        attempt(splitter.alone(row, lengths=lengths))
    except TrialError:
        return False
    return True


def _telling_sequence(splitter: Splitter) -> tuple[int, list[int]]:
    """A short sequence with padding on each axis. A length of 1 would broadcast."""
    rows = splitter.ragged.lengths.tolist()

    def rank(row: int) -> tuple[Any, ...]:
        cropped = sum(1 < n < size for n, size in zip(rows[row], splitter.sizes, strict=True))
        return -cropped, rows[row] == splitter.sizes, -len(set(rows[row])), sum(rows[row])

    row = min(range(len(rows)), key=rank)
    return row, [max(n, min(2, size)) for n, size in zip(rows[row], splitter.sizes, strict=True)]


def choose_readings(model: nn.Module, splitter: Splitter, attempt: Attempt) -> None:
    """Crop no more than the model needs. What shows the padding is cropped if it can be."""
    options, leaves = splitter.options, splitter.arguments.leaves
    if not any(_is_open(each, is_square=splitter.count in splitter.sizes) for each in options):
        return
    key = "readings", *((leaf.name, *each) for leaf, each in zip(leaves, options, strict=True))
    findings = findings_about(model)
    found = findings.get(key) or _search(splitter, attempt)
    if found is not None:  # or else the call itself will show what is wrong
        splitter.chosen = findings[key] = list(found)


def _is_open(readings: list[Reading], *, is_square: bool) -> bool:
    """Whether there is a real doubt. Rows are rows, with no trial."""
    first, *others = readings
    if first.batch_axis == 0 and not is_square:
        return any(each.batch_axis is not None or not each.cost for each in others)
    return bool(others)


def _search(splitter: Splitter, attempt: Attempt) -> Sequence[Reading] | None:
    row, lengths = _telling_sequence(splitter)
    every = itertools.islice(itertools.product(*splitter.options), 1 << 14)
    best, expected = None, None
    for readings in sorted(every, key=lambda each: sum(e.cost for e in each))[:_MOST_TRIALS]:
        if best is not None and not _is_rival(readings, best):
            continue
        try:
            result = attempt(splitter.alone(row, readings, lengths))
        except TrialError:
            continue
        if best is None:
            best, expected = readings, result
        elif _disagrees(result, expected):
            pairs = zip(splitter.arguments.leaves, readings, best, strict=True)
            raise _doubt(*next(leaf for leaf, one, other in pairs if one != other))
    return best


def _is_rival(readings: Sequence[Reading], best: Sequence[Reading]) -> bool:
    """Whether another reading is as likely, as for `[time, time]` in a batch of that size."""
    changed = [(one, other) for one, other in zip(readings, best, strict=True) if one != other]
    if len(changed) != 1:
        return False
    one, other = changed[0]
    return one.cost == other.cost or (len(one.crops) > 1 and other.batch_axis in dict(one.crops))


def _disagrees(result: Any, expected: Any) -> bool:
    found, wanted = trees.tensors_in(result), trees.tensors_in(expected)
    pairs = list(zip(found, wanted, strict=False))
    if any(b.shape[:1] == (1,) and a.shape[:1] != (1,) for a, b in pairs):
        return False  # it has only broadcast the one sequence
    return len(found) != len(wanted) or not all(
        a.shape == b.shape and a.isclose(b, equal_nan=True).all() for a, b in pairs
    )


def _doubt(name: str, value: Any) -> LengthsError:
    if isinstance(value, list):
        return LengthsError(
            f"{name} is a list with as many items as there are sequences, so it may hold one for "
            "each. If it does, pass a tensor. If all sequences share it, pass a tuple."
        )
    return LengthsError(
        f"{name} has the shape {list(value.shape)}, so rfpad cannot tell which of its axes hold "
        "the batch and the padding. Pad the batch to a size that none of its other axes has."
    )
