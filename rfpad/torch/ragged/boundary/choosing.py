"""Where shapes leave open which axes are ragged, the model itself decides."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged.boundary.arguments import Leaf
from rfpad.torch.ragged.boundary.rows import agrees
from rfpad.torch.ragged.boundary.samples import Sampler
from rfpad.torch.ragged.boundary.splitting import Reading, Splitter
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.fallback.trials import findings_about
from rfpad.torch.ragged.values.shapes import has_values

_MOST_TRIALS = 64


def choose_axes(
    options: list[Splitter], misreads: Callable[[Splitter], bool | None], sampler: Sampler
) -> Splitter:
    """Pick the input's ragged axes: by its NaNs, its first layer, a trial, or its longest sequence.

    `misreads` says whether the first layer would get a ragged axis as its features.
    """
    if len(options) > 1 and any(option.has_padding for option in options):
        options = _with_bad_padding(options) or options
    if len(options) > 1:
        verdicts = [misreads(option) for option in options]
        options = [
            option for option, bad in zip(options, verdicts, strict=True) if not bad
        ] or options
        if len(options) > 1 and None in verdicts and any(option.has_padding for option in options):
            options = [option for option in options if _runs(option, sampler)] or options
    filled = [option for option in options if option.ragged.lengths.max(0).tolist() == option.sizes]
    shape = list(options[0].arguments.input.shape)
    is_even = any(not option.has_padding for option in options)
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


def _runs(splitter: Splitter, sampler: Sampler) -> bool:
    row, lengths = telling_sequence(splitter)
    return sampler.outcome(splitter.alone(row, lengths=lengths)) is not None


def telling_sequence(splitter: Splitter) -> tuple[int, list[int]]:
    """A short sequence with padding on each axis. A length of 1 would broadcast."""
    rows = splitter.ragged.lengths.tolist()

    def rank(row: int) -> tuple[Any, ...]:
        cropped = sum(1 < n < size for n, size in zip(rows[row], splitter.sizes, strict=True))
        return -cropped, rows[row] == splitter.sizes, -len(set(rows[row])), sum(rows[row])

    row = min(range(len(rows)), key=rank)
    return row, [max(n, min(2, size)) for n, size in zip(rows[row], splitter.sizes, strict=True)]


def short_row(splitter: Splitter) -> int:
    """A sequence that is cheap to try, and is not empty."""
    row, _ = telling_sequence(splitter)
    return row if splitter.ragged.lengths[row].all() else splitter.longest


def choose_crops(splitter: Splitter, sampler: Sampler) -> None:
    """Crop no more than the model needs. What shows the padding is cropped if it can be."""
    if all(len(readings) == 1 for readings in splitter.options):
        return
    declared = map(splitter.arguments.is_per_row, splitter.arguments.leaves)
    key = "crops", splitter.outline(), *map(tuple, splitter.options), *declared
    findings = findings_about(sampler.model)
    found = findings.get(key) or _search(splitter, sampler)
    if found is not None:  # or else the call itself will show what is wrong
        splitter.chosen = findings[key] = list(found)


def _search(splitter: Splitter, sampler: Sampler) -> Sequence[Reading] | None:
    """The cheapest crops with which one sequence runs. Raise if a rival gives another result."""
    row, lengths = telling_sequence(splitter)
    every = itertools.islice(itertools.product(*splitter.options), 1 << 14)
    best: Sequence[Reading] | None = None
    expected = None
    for readings in sorted(every, key=lambda found: sum(r.cost for r in found))[:_MOST_TRIALS]:
        rival = None if best is None else _rival_leaf(splitter, readings, best)
        if best is not None and rival is None:
            continue
        if (outcome := sampler.outcome(splitter.alone(row, readings, lengths))) is None:
            is_shown = best is None and not any(reading.cost for reading in readings)
            is_shown = is_shown and any(reading.crops for reading in readings[1:])
            if is_shown and sampler.outcome(splitter.alone(row, readings)) is not None:
                return readings  # Only the length that was made up for the trial has failed.
            continue
        if rival is None:
            best, expected = readings, outcome
        elif not agrees(outcome, expected):
            raise _doubt(rival)
    return best


def _rival_leaf(
    splitter: Splitter, readings: Sequence[Reading], best: Sequence[Reading]
) -> Leaf | None:
    """The one leaf that these readings crop otherwise than the best, if that is as likely."""
    triples = zip(splitter.arguments.leaves, readings, best, strict=True)
    changed = [(leaf, one, other) for leaf, one, other in triples if one != other]
    if len(changed) != 1:
        return None
    leaf, one, other = changed[0]
    # Features with noise in their padding look like features that are just that long.
    is_features = isinstance(leaf.value, Tensor) and leaf.value.is_floating_point()
    is_unmarked = is_features and other.batch_axis is not None and not other.crops
    is_open = is_unmarked and not splitter.arguments.is_per_row(leaf)
    is_alike = [column for _, column in one.crops] == list(range(len(splitter.sizes)))
    return leaf if one.cost == other.cost or (is_open and is_alike) else None


def _doubt(leaf: Leaf) -> LengthsError:
    return LengthsError(
        f"{leaf.name} has the shape {list(leaf.value.shape)}, so it may be padded like the input, "
        "and the model's result depends on whether and where rfpad crops it. If it is padded, "
        f'put zeros in its padding. If it is not, pass per_row=("{leaf.name}",) to rfpad. Or pad '
        "the batch to a size that none of its other axes has."
    )
