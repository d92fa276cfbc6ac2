"""Gives masks and masked scores the values that the stock model has in their padded cells."""

import torch
from torch import Tensor

from rfpad.torch.ragged.values.padding import LAYOUTS, Layout
from rfpad.torch.ragged.values.roles import Role
from rfpad.torch.ragged.values.shapes import Ragged, has_padding, has_values, ragged_axes


def may_differ(tensor: Tensor) -> bool:
    """Whether a result's padded cells may have to hold something else than 0."""
    layout = LAYOUTS.get(tensor)
    if layout is None or layout.role not in (Role.MASK, Role.MASKED) or layout.is_packed:
        return False
    if not has_padding(layout.extents) or not has_values(tensor):
        return False
    # A mask that marks the real cells is complete.
    return layout.role is Role.MASKED or bool(((tensor != 1) & layout.mask(tensor.device)).any())


def restored(tensor: Tensor, stock: Tensor | None, *, everywhere: bool = False) -> Tensor:
    """The result with the stock model's padding. Unless `everywhere`, only a constant counts."""
    layout = LAYOUTS.get(tensor)
    if layout is None or not isinstance(stock, Tensor) or stock.shape != tensor.shape:
        return tensor
    stock, taken = stock.detach().to(tensor), ~layout.mask(tensor.device)
    if not everywhere and tensor.dtype != torch.bool:
        taken = taken & _constant_cells(stock, layout)
    result = torch.where(taken, stock, tensor).contiguous()
    LAYOUTS[result] = layout
    return result


def _constant_cells(stock: Tensor, layout: Layout) -> Tensor:
    """The cells that hold a value which fills all the padding of one axis."""
    found = torch.zeros_like(stock, dtype=torch.bool)
    for axis in ragged_axes(layout.extents):
        extents = tuple(
            extent._replace(lengths=(extent.size,) * layout.sequences)
            if isinstance(extent, Ragged) and other != axis
            else extent
            for other, extent in enumerate(layout.extents)
        )
        is_padding = ~layout._replace(extents=extents).mask(stock.device)
        cells = stock[is_padding.expand_as(stock)]
        if len(cells) and (cells == cells[0]).all():
            found |= stock == cells[0]
    return found
