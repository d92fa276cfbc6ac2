"""Compares a batched result with the results alone, over all tensors of the output."""

from collections.abc import Mapping

import torch

from tests.survey.architecture import crop


def tensors(output, path="output"):
    """Each tensor in nested mappings, lists and tuples, by its path."""
    if isinstance(output, torch.Tensor):
        return {path: output}
    if isinstance(output, Mapping):
        items = output.items()
    else:
        items = enumerate(output) if isinstance(output, list | tuple) else ()
    return {k: v for key, each in items for k, v in tensors(each, f"{path}.{key}").items()}


def differences(batched, alone, tolerance, side="right", lengths=None):
    """A sentence for each tensor that is not what the inputs get alone. Empty means right.

    `lengths` maps the path of each ragged tensor to its claimed lengths, which are checked too.
    """
    found, alone = tensors(batched), [tensors(each) for each in alone]
    if found.keys() != alone[0].keys():
        return [f"the output has {sorted(found)}, but alone it has {sorted(alone[0])}"]
    faults = []
    for path, y in found.items():
        rows = [each[path] for each in alone]
        error, axis = min(_errors(y, rows, side), key=lambda pair: pair[0])
        if error > tolerance:
            faults.append(f"{path} is off by {error:.2g}")
        elif lengths is not None and not are_lengths(lengths.get(path), y, rows, axis):
            shapes = [tuple(row.shape) for row in rows]
            faults.append(f"{path} has the lengths {lengths.get(path)}, but alone is {shapes}")
    return faults


def _errors(y, rows, side):
    """The error for each axis that could be the batch axis, and for a tensor that has none."""
    yield max(_error(y, row) for row in rows), None
    for axis, size in enumerate(y.shape):
        if all(row.dim() == y.dim() and row.shape[axis] * len(rows) == size for row in rows):
            parts = zip(y.chunk(len(rows), axis), rows, strict=True)
            yield max(_error(_cropped(part, row, side), row) for part, row in parts), axis


def _cropped(y, like, side):
    for axis, size in enumerate(like.shape):
        y = crop(y, axis, min(size, y.shape[axis]), side)
    return y


def _error(y, expected):
    if y.shape != expected.shape or y.dtype != expected.dtype:
        return float("inf")
    if torch.equal(y, expected):
        return 0.0
    y, expected = y.detach().double(), expected.detach().double()
    error = (y - expected).abs().max() / expected.abs().max()
    return error.nan_to_num(float("inf"), float("inf")).item()


def are_lengths(claimed, y, rows, batch_axis):
    """Whether the claimed lengths are, in order, the sizes of axes that include all padded ones."""
    columns = [] if claimed is None else claimed.reshape(len(rows), -1).T.tolist()
    sizes = [[row.shape[a] for row in rows] for a in range(y.dim()) if a != batch_axis]
    full = [[y.shape[a]] * len(rows) for a in range(y.dim()) if a != batch_axis]

    def fits(columns, axis):
        if axis == len(sizes):
            return not columns
        if columns[:1] == [sizes[axis]] and fits(columns[1:], axis + 1):
            return True
        return sizes[axis] == full[axis] and fits(columns, axis + 1)

    return fits(columns, 0)
