"""Checks a followed call against what trials have shown of the model's call on a real batch."""

from typing import Any

import torch
from torch import Tensor, nn

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.boundary.choosing import short_row
from rfpad.torch.ragged.boundary.samples import Sampler
from rfpad.torch.ragged.boundary.splitting import Splitter
from rfpad.torch.ragged.dispatch import draws, loop
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.fallback.habits import Habits, habits_of
from rfpad.torch.ragged.fallback.trials import findings_about
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.padding import lift
from rfpad.torch.ragged.values.shapes import (
    STACKED,
    BatchAxis,
    lengths_along,
    ragged,
    ragged_axes,
    replaced,
    resized,
    size_of,
)
from rfpad.torch.ragged.values.storage import Padded
from rfpad.torch.ragged.values.tensor import Sequences


def checked(batch: SequenceBatch, splitter: Splitter, sampler: Sampler, outcome: Any) -> Any:
    """The outcome of a call that was followed to its end, or else a divergence."""
    tensors = {path: part for path, part in trees.walk(outcome) if isinstance(part, Tensor)}
    is_stacked = any(getattr(y, "batch_axis", None) == STACKED for y in tensors.values())
    if batch.count == 1 or not (batch.size_was_read or batch.has_guessed_layout or is_stacked):
        return outcome
    if batch.size_was_read:
        _check_buffers(batch, sampler.model)
    habits, row = habits_of(sampler.model, batch.purpose), short_row(splitter)

    def new_trial(copies: int) -> Any:
        return sampler.new_run(copies, row), [sampler.bound(splitter.alone([row] * copies))]

    unknown = (tensors.keys() - habits.shapes, batch.unsure_draws.keys() - habits.draws_once)
    if any(unknown) or not habits.is_surveyed:
        habits.survey(new_trial, {})
        habits.shapes = dict.fromkeys(tensors) | habits.shapes
    if batch.size_was_read:
        _check_draws(batch, habits)
        if habits.counts_rows:
            batch.diverge("it uses the batch size, and a count that it keeps depends on that")
    moved: dict[int, Tensor] = {}
    for path, tensor in tensors.items():
        if (shapes := habits.shapes[path]) is not None and len(shapes[0]) == tensor.dim():
            moved[id(tensor)] = _placed(batch, tensor, *shapes)
    return trees.replace_parts(outcome, moved)


def _check_draws(batch: SequenceBatch, habits: Habits) -> None:
    if batch.is_training():
        habits.refuse_fork(batch.place())
    for site, for_each_row in batch.unsure_draws.items():
        if habits.draws_once.get(site, for_each_row) == for_each_row:
            batch.diverge(draws.UNSURE)
    if habits.has_hidden_draws:
        batch.diverge("it uses the batch size, and a random generator of its own")


def _check_buffers(batch: SequenceBatch, model: nn.Module) -> None:
    """`x.sum(0) / len(x)` would be the sum of the whole batch, divided by 1."""
    for name, buffer in model.named_buffers():
        if type(buffer) is Sequences:
            if buffer.combine is not None:
                batch.diverge("it uses the batch size, and keeps a statistic of the batch")
        elif batch.shadows and loop.memory_of(buffer) in batch.shadows:
            raise LengthsError(
                f"the model writes a statistic of the batch into {name}, and makes a plain number "
                "of the batch size, as len(x) does. That number is 1 here. Use x.size(0) in its "
                "place, or update the buffer outside the model."
            )


def _placed(batch: SequenceBatch, tensor: Tensor, one: Any, two: Any) -> Tensor:
    """A result whose batch axis is where two copies of a sequence show it to be."""
    where = tensor.batch_axis if type(tensor) is Sequences else None
    grown = loop.grown_axes(one, two)
    if where == STACKED:
        assert type(tensor) is Sequences
        if len(one) == len(two) and len(grown) == 1:
            tensor.batch_axis = BatchAxis(grown[0])  # broadcasting or a reshape has brought it back
        elif one == two and tensor.combine is None:
            tensor.batch_axis = None  # the stock model has it once
        axes = [a for a, size in enumerate(two) if size == 2 and two[:a] + two[a + 1 :] == one]
        if len(axes) != 1 or not axes[0]:
            return tensor
        restored: Any = tensor.unsqueeze(axes[0])  # as after squeeze(), with time in front
        restored.batch_axis = BatchAxis(axes[0])
        return restored  # type: ignore[no-any-return]
    if (
        getattr(tensor, "combine", None) is None
        and grown
        and (not where or where.axis not in grown)
    ):
        batch.diverge("it returns a tensor whose batch axis only a run on each sequence can show")
    return tensor


def in_stock_form(batch: SequenceBatch, splitter: Splitter, sampler: Sampler, outcome: Any) -> Any:
    """The results with the stock model's types and padded sizes, where those may be lost.

    A rule may cast otherwise than autocast does. A part that runs alone never sees the padded size.
    """
    x = splitter.arguments.input
    is_cast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    if not is_cast and not batch.has_answered_unpadded:
        return outcome
    sizes = tuple(splitter.sizes) if batch.has_answered_unpadded else None
    types = x.dtype, is_cast and torch.get_autocast_dtype(x.device.type)
    key = "forms", batch.purpose, sampler.model.training, sizes, types
    findings = findings_about(sampler.model)
    if (forms := findings.get(key)) is None:
        with torch.no_grad():
            row = splitter.longest if sizes else short_row(splitter)
            call = splitter.padded([row]) if sizes else splitter.alone(row)
            parts = trees.walk(sampler.outcome(call))
            forms = {path: (y.shape, y.dtype) for path, y in parts if isinstance(y, Tensor)}
        findings[key] = forms
    changed: dict[int, Tensor] = {}
    for path, part in trees.walk(outcome):
        if isinstance(part, Tensor) and path in forms and part.layout == torch.strided:
            shape, dtype = forms[path]
            y = _widened(batch, part, shape) if sizes and len(shape) == part.dim() else part
            changed[id(part)] = y.to(dtype) if is_cast and y.is_floating_point() else y
    return trees.replace_parts(outcome, changed)


def _widened(batch: SequenceBatch, tensor: Tensor, shape: torch.Size) -> Tensor:
    value = lift(batch, tensor)
    longest = [max(lengths_along(extent, batch.count)) for extent in value.extents]
    sizes = list(map(max, shape, longest))
    short = [axis for axis, size in enumerate(sizes) if size_of(value.extents[axis]) != size]
    is_selected = any(getattr(extent, "is_selected", False) for extent in value.extents)
    if not short or is_selected or (value.combine is not None and not ragged_axes(value.extents)):
        return tensor
    padded, extents = value.padded(may_share=True), value.extents
    for axis in short:
        padded = resized(padded, axis, sizes[axis])
        lengths = lengths_along(extents[axis], batch.count)
        extents = replaced(extents, axis, ragged(lengths, sizes[axis]))
    result = Sequences.make(batch, Padded(padded), extents, value.batch_axis)
    result.role = value.role
    return result
