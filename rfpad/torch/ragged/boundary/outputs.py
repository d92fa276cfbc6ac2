"""Gives the user padded tensors, and remembers where their real cells are."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import rnn

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import combining
from rfpad.torch.ragged.dispatch.dispatcher import recovered
from rfpad.torch.ragged.errors import LengthsError, UnjoinableError
from rfpad.torch.ragged.values.batch import THREAD, SequenceBatch
from rfpad.torch.ragged.values.padding import LAYOUTS, Fill, Layout, fits, to_user
from rfpad.torch.ragged.values.shapes import STACKED, has_values, ragged, ragged_axes, sizes_of
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.storage import Apart, Padded
from rfpad.torch.ragged.values.tensor import Sequences


def lengths_of(y: Tensor) -> Tensor | None:
    """Give each sequence's length in a result.

    Args:
        y: A tensor that a model returned inside `lengths`, or while it was attached.

    Returns:
        The lengths on the CPU: `[batch]` for one ragged axis, and `[batch, k]` for k of them, in
        the order of the axes. `None` if `y` has no ragged axis.

    Raises:
        ValueError: If `y` is another tensor, such as one that was computed from a result.

    Example:
        >>> model = torch.nn.MaxPool1d(2)
        >>> with rfpad.torch.lengths(model, [8, 5]):
        ...     y = model(torch.ones(2, 1, 8))
        >>> rfpad.torch.lengths_of(y).tolist()
        [4, 2]
    """
    return _layout_of(y).lengths()


def mask_of(y: Tensor) -> Tensor:
    """Mark the real cells of a result.

    Args:
        y: A tensor that a model returned inside `lengths`, or while it was attached.

    Returns:
        A boolean tensor that broadcasts to `y`, and is `True` on real cells.

    Raises:
        ValueError: If `y` is another tensor, such as one that was computed from a result.

    Example:
        >>> model = torch.nn.MaxPool1d(2)
        >>> with rfpad.torch.lengths(model, [6, 3]):
        ...     y = model(torch.ones(2, 1, 6))
        >>> rfpad.torch.mask_of(y).tolist()
        [[[True, True, True]], [[True, False, False]]]
    """
    return _layout_of(y).mask(y.device)


def _layout_of(y: Tensor) -> Layout:
    layout = LAYOUTS.get(y)
    if layout is None and (THREAD.call or THREAD.run):
        raise LengthsError(
            "lengths_of and mask_of cannot be used in a part of the model, and a hook that changes "
            "a result is one. It sees each sequence without padding, so leave the masking out."
        )
    if layout is None:
        raise LengthsError(
            f"this {type(y).__name__} is not a tensor that a model returned inside "
            "rfpad.torch.lengths, or while it was attached. Pass the very tensor that it returned."
        )
    return layout


def for_user(batch: SequenceBatch, result: Any, fill: Fill | None, *, ran_alone: bool) -> Any:
    """A model's result, with plain tensors and numbers."""
    if batch.escaped:
        result = trees.map_leaves(lambda leaf: recovered(batch, leaf), result)
    result = trees.map_leaves(_repacked, result, lambda part: type(part) is rnn.PackedSequence)
    followed = {
        id(tensor): tensor for tensor in trees.tensors_in(result) if type(tensor) is Sequences
    }
    has_read = batch.size_was_read and not ran_alone and batch.count > 1
    if has_read and any(_may_use_batch_size(part) for _, part in trees.walk(result)):
        batch.diverge("its Python code uses the batch size, and its result may depend on that")
    is_mixed = batch.answers_for_batch and batch.before_layer is not None
    if is_mixed and any(
        tensor.combine is None or tensor.extents not in ((), (1,)) for tensor in followed.values()
    ):
        batch.diverge("it returns more than its loss")
    shapes = [tensor.extents for tensor in followed.values() if ragged_axes(tensor.extents)]
    if fill is not None and shapes and not any(fits(fill, shape) for shape in shapes):
        raise LengthsError(
            f"fill has {np.shape(fill)[0]} numbers, but no ragged result has an axis of that size."
        )
    tensors = {key: _tensor(tensor, fill) for key, tensor in followed.items()}

    def plain(value: Any) -> Any:
        if type(value) is torch.Size:
            return torch.Size(map(_padded_size, value))
        if _is_list_of_sizes(value):
            return list(value[0].values)
        if type(value) in SIZE_TYPES:
            return _number(value)
        if isinstance(value, Tensor) and id(value) not in tensors and value not in LAYOUTS:
            LAYOUTS[value] = Layout(tuple(value.shape), None, batch.count, batch.left)
        return tensors.get(id(value), value)

    return trees.map_leaves(
        plain, result, lambda part: type(part) is torch.Size or _is_list_of_sizes(part)
    )


def _repacked(value: Any) -> Any:
    """The `PackedSequence` of the whole batch. That of a sequence alone holds just its frames."""
    if type(value) is not rnn.PackedSequence or type(value.data) is not Sequences:
        return value
    rows = list(value.data.rows())
    sizes = [len(row) for row in rows]
    is_sorted = value.sorted_indices is None and sizes == sorted(sizes, reverse=True)
    return rnn.pack_sequence(rows, enforce_sorted=is_sorted)


def _may_use_batch_size(value: Any) -> bool:
    """Whether a part of a result could be a loss, a count, or a list with an item for each row."""
    if type(value) is Sequences:
        is_combined = value.combine is not None and not ragged_axes(value.extents)
        return is_combined or value.batch_axis == STACKED
    if isinstance(value, Tensor):
        return value.numel() == 1
    return type(value) in (int, float) or (type(value) in (list, tuple) and len(value) == 1)


def _is_list_of_sizes(value: Any) -> bool:
    return type(value) is list and len(value) == 1 and type(value[0]) in SIZE_TYPES


def _tensor(value: Sequences, fill: Fill | None) -> Tensor:
    batch = value.batch
    try:
        tensor = combining.for_whole_batch(value)
    except combining.CannotCombineError as error:
        raise _unjoinable(f"a tensor of shape {list(value.extents)}", str(error)) from error
    is_selected = any(getattr(extent, "is_selected", False) for extent in value.extents)
    if is_selected and combining.has_whole(value) and value.combine is None:
        tensor = combining.combined(value)
        layout = Layout(value.extents, value.batch_axis, batch.count, batch.left, is_packed=True)
    elif tensor is None:
        tensor, layout = to_user(_shared_if_equal(value), fill)
        tensor, layout = tensor.contiguous(), layout._replace(role=value.role)
    else:
        layout = Layout(tuple(tensor.shape), None, batch.count, batch.left)
    LAYOUTS[tensor] = layout
    return tensor


def _shared_if_equal(value: Sequences) -> Sequences:
    """A tensor without a batch axis is one tensor if each sequence has the first cells of it."""
    if value.batch_axis is not None or len(value.padded(may_share=True)) == 1:
        return value
    rows, sizes = value.rows(), sizes_of(value.extents)
    longest = max(rows, key=torch.numel)
    if not has_values(longest) or any(row.requires_grad for row in rows) or not value.extents:
        return value
    if not all(row.equal(longest[tuple(map(slice, row.shape))]) for row in rows):
        return value
    held = Padded(Apart([longest]).padded(tuple(ragged([0], size) for size in sizes), 1))
    return Sequences.make(value.batch, held, value.extents, None)


def _padded_size(size: Any) -> int:
    if type(size) not in SIZE_TYPES:
        return int(size)
    if size.padded is None and size.together is None and not size.is_uniform:
        raise _unjoinable("a shape", "it differs between the sequences")
    return int(size.plain())


def _number(size: Any) -> Any:
    if size.together is not None and not np.isnan(size.combined):
        return size.combined
    if size.is_uniform and size.together is None:
        return size.values[0]
    if size.padded is None:
        raise _unjoinable("a Python number", "it differs between the sequences")
    return torch.tensor(size.values)


def _unjoinable(what: str, why: str) -> LengthsError:
    return UnjoinableError(
        f"the model returns {what} that has no known value for the whole batch: {why}. Return a "
        "tensor with a row for each sequence, and combine the rows outside the model.",
        f"it returns {what} that has no known value for the whole batch, since {why}",
    )
