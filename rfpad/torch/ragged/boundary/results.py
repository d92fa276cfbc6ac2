"""The last step of a call: the results, and what the model has written into its arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rfpad.torch.ragged import hooks, trees
from rfpad.torch.ragged.boundary import edits, stock_padding
from rfpad.torch.ragged.boundary.samples import Sampler
from rfpad.torch.ragged.boundary.splitting import Splitter
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.values.padding import LAYOUTS, to_user
from rfpad.torch.ragged.values.shapes import has_padding, has_values
from rfpad.torch.ragged.values.tensor import Sequences


class Results(NamedTuple):
    outcome: tuple[Any, edits.Edits]
    written: dict[int, Tensor]
    """By its place among the leaves, the new values of each tensor that the model wrote into."""
    one_by_one: dict[str, str]


def written_leaves(splitter: Splitter, values: list[Any]) -> dict[int, Tensor]:
    written = {}
    for place, (leaf, value) in enumerate(zip(splitter.arguments.leaves, values, strict=True)):
        if type(value) is Sequences and value.aliases.writes:
            tensor, layout = to_user(value)
            if tensor.shape != leaf.value.shape:
                raise LengthsError(
                    f"the model writes other values into {leaf.name} for each sequence, but all "
                    f"of them share it. Pass a {leaf.name} that has a row for each sequence."
                )
            written[place] = torch.where(layout.mask(tensor.device), tensor, leaf.value.detach())
            LAYOUTS[written[place]] = layout
    return written


def with_stock_padding(
    results: Results, splitter: Splitter, sampler: Sampler, *, has_fill: bool
) -> Results:
    """Masks and written arguments get their padded cells from one call of the stock model."""
    parts = () if has_fill else trees.walk(results.outcome)
    masks = {path: y for path, y in parts if isinstance(y, Tensor) and stock_padding.may_differ(y)}
    if not masks and not any(map(_has_padded_values, results.written.values())):
        return results
    values = splitter.values_of(range(splitter.count), splitter.chosen)
    call = splitter.arguments.replaced(values)

    def stock_call() -> Any:
        return sampler.bound(call)(), [values[i].clone() for i in results.written]

    if (stock := sampler.outcome_of(stock_call, is_stock=True)) is None:
        if masks and any(map(hooks.has_hooks, sampler.model.modules())):
            raise LengthsError(
                "the model returns a mask or masked scores, and rfpad cannot find out what their "
                "padded cells hold, because the model does not run without its hooks. Pass fill=0 "
                "to rfpad, and mask the results with rfpad.torch.mask_of."
            )
        return results  # there is no stock call to look like
    found = dict(trees.walk(stock[0]))
    new = {id(y): stock_padding.restored(y, found.get(path)) for path, y in masks.items()}
    written = {
        place: stock_padding.restored(tensor, values, everywhere=True)
        for (place, tensor), values in zip(results.written.items(), stock[1], strict=True)
    }
    outcome = trees.replace_parts(results.outcome, new)
    return Results(outcome, written, results.one_by_one)


def _has_padded_values(tensor: Tensor) -> bool:
    layout = LAYOUTS.get(tensor)
    return layout is not None and has_padding(layout.extents) and has_values(tensor)


def delivered(results: Results, splitter: Splitter) -> Any:
    """Write into the caller's arguments, and return the model's result."""
    arguments = splitter.arguments
    for place, tensor in results.written.items():
        target = arguments.leaves[place].value
        # A leaf of autograd can only have been written with gradients off.
        (target.detach() if target.is_leaf and target.requires_grad else target).copy_(tensor)
    return edits.apply(results.outcome, arguments.args, arguments.kwargs)
