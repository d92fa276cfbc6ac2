"""Lays out a result whose batch shares an axis with other cells, as after `view(-1, classes)`.

One sequence cannot show in which order a batch lists those cells, or whether it leaves its padding
out, as the data of a `PackedSequence` does. Trials on two rows show both.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import rnn

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.boundary.samples import Call, Sampler
from rfpad.torch.ragged.boundary.splitting import Splitter
from rfpad.torch.ragged.dispatch import loop
from rfpad.torch.ragged.fallback.trials import findings_about, is_close
from rfpad.torch.ragged.values.padding import LAYOUTS, Layout
from rfpad.torch.ragged.values.shapes import (
    STACKED,
    BatchAxis,
    Ragged,
    has_values,
    ragged_axes,
    size_of,
)
from rfpad.torch.ragged.values.tensor import Sequences


class _Order(NamedTuple):
    """How the stock model lists the cells of its rows on one axis."""

    axis: int
    turns: int
    """How often the axis goes through the rows, for the sequence that was tried."""
    block: int
    """How many cells a row has in each turn."""
    has_no_padding: bool = False
    is_longest_first: bool = False


def in_stock_order(splitter: Splitter, sampler: Sampler, outcome: Any) -> Any:
    """The outcome, with each merged axis in the order that the stock model gives it."""
    changed: dict[int, Tensor] = {}
    findings, parts = findings_about(sampler.model), dict(trees.walk(outcome))
    for path, value in parts.items() if splitter.count > 1 else ():
        if not _is_merged(value) or type(parts[path[:-1]]) is rnn.PackedSequence:
            continue
        key = "order", splitter.outline(), sampler.model.training, path, *map(_form, value.extents)
        if (orders := findings.get(key)) is None:
            orders = _Trials(splitter, sampler, path).orders(value)
        if len(orders) < 2:  # or else equal cells have hidden the order this time
            findings[key] = orders
        if orders:
            changed[id(value)] = _ordered(value, orders[0])
    return trees.replace_parts(outcome, changed)


def _is_merged(value: Any) -> bool:
    where = value.batch_axis if type(value) is Sequences else None
    if where is None or where == STACKED or value.extents[where.axis] == 1:
        return False
    is_score = value.combine is not None and not ragged_axes(value.extents)
    return not is_score and has_values(value.held.tensor)


def _form(extent: Ragged | int) -> Any:
    """What a batch must have for trials to show all of an order."""
    return (extent.is_padded, len(set(extent.lengths)) > 1) if type(extent) is Ragged else extent


class _Trials:
    """Runs the model on a short and a long sequence, and looks at one of its results."""

    def __init__(self, splitter: Splitter, sampler: Sampler, path: trees.Path) -> None:
        self._splitter, self._sampler, self._path = splitter, sampler, path
        cells = splitter.ragged.lengths.prod(1)
        self._short = int(np.where(cells, cells, np.inf).argmin())
        self._long = max(set(range(splitter.count)) - {self._short}, key=cells.__getitem__)

    def _result(self, call: Call, *, is_stock: bool = False) -> Tensor | None:
        y = dict(trees.walk(self._sampler.outcome(call, is_stock=is_stock))).get(self._path)
        return y if isinstance(y, Tensor) else None

    def _stock(self, *rows: int) -> Tensor | None:
        return self._result(self._splitter.padded(rows), is_stock=True)

    def orders(self, value: Sequences) -> list[_Order]:
        """Each order that puts a sequence's result where a batch of two has it."""
        alone, long = self._splitter.alone, self._long
        one, two = self._result(alone(long)), self._result(alone([long, long]))
        if one is None or two is None or not one.dim() == two.dim() == len(value.extents):
            return []
        if len(grown := loop.grown_axes(one.shape, two.shape)) != 1:
            return []
        axis, size = grown[0], one.shape[grown[0]]
        turns = [n for n in range(1, size + 1) if size % n == 0 and _is_first(one, two, axis, n)]
        if len(turns) > 1:  # Its cells repeat, so only another sequence can tell.
            one, two = self._stock(long), self._stock(long, self._short)
            turns = [n for n in turns if _is_first(one, two, axis, n)] or turns
        packing = self._packing(value.extents[axis], axis)
        return [_Order(axis, n, size // n, *packing) for n in turns]

    def _packing(self, extent: Ragged | int, axis: int) -> tuple[bool, bool]:
        """Whether the stock model leaves the padding out, and whether it sorts the rows."""
        if type(extent) is not Ragged or not extent.is_padded:
            return False, False
        stock = self._stock(self._long, self._short)
        real = extent.lengths[self._long] + extent.lengths[self._short]
        if stock is None or not stock.shape[axis] == real < 2 * extent.size:
            return False, False
        return True, is_close(stock, self._stock(self._short, self._long))


def _is_first(one: Tensor | None, two: Tensor | None, axis: int, turns: int) -> bool:
    """Whether the first of two rows has this result, if the axis goes through them so often."""
    if one is None or two is None or two.shape[axis] % (2 * turns):
        return False
    first = two.unflatten(axis, (turns, 2, -1)).select(axis + 1, 0)
    return is_close(one, first.flatten(axis, axis + 1))


def _ordered(value: Sequences, order: _Order) -> Tensor:
    extent = value.extents[order.axis]
    if order.has_no_padding and ragged_axes(value.extents) == [order.axis]:
        return _without_padding(value, order)
    is_by_frame = type(extent) is Ragged and order.turns > 1
    turns = size_of(extent) // order.block if is_by_frame else order.turns
    result = value.frozen()
    result.batch_axis = BatchAxis(order.axis, max(turns, 1))
    return result


def _without_padding(value: Sequences, order: _Order) -> Tensor:
    batch, rows = value.batch, [row.movedim(order.axis, 0) for row in value.rows()]
    if order.is_longest_first:
        ranks = torch.tensor(list(map(len, rows)), device="cpu").sort(descending=True).indices
        rows = [rows[rank] for rank in ranks.tolist()]
    cells = torch.cat(rows)
    if order.turns > 1:
        turns = np.concatenate([np.arange(len(row)) // order.block for row in rows])
        cells = cells[torch.from_numpy(turns.argsort(kind="stable"))]
    tensor, where = cells.movedim(0, order.axis).contiguous(), BatchAxis(order.axis)
    LAYOUTS[tensor] = Layout(value.extents, where, batch.count, batch.left, is_packed=True)
    return tensor
