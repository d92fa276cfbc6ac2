"""Holds `with_lengths` to what a function gives for each input alone."""

import torch
from torch import nn

from rfpad.torch import with_lengths
from tests.survey.comparison import differences, tensors


class Calling(nn.Module):
    """A function as a model. The gain in front shows whether padding reaches a gradient."""

    def __init__(self, function, dtype=torch.float64):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.tensor(1.25))
        self.to(dtype)

    def forward(self, x):
        return self.function(x * self.gain + self.gain / 8)


def rows_of(lengths, channels=4, dtype=torch.float64, seed=0):
    """An input `[1, channels, *sizes]` for each entry of `lengths`."""
    random = torch.Generator().manual_seed(seed)
    sizes = torch.tensor(lengths).reshape(len(lengths), -1).tolist()
    return [torch.randn(1, channels, *each, generator=random, dtype=dtype) for each in sizes]


def joined(rows, spare=0):
    """The rows as a batch that is padded with NaN, and its lengths."""
    n = torch.tensor([row.shape[2:] for row in rows])
    x = rows[0].new_full((len(rows), rows[0].shape[1], *(n.amax(0) + spare)), torch.nan)
    for i, row in enumerate(rows):
        x[(i, slice(None), *map(slice, row.shape[2:]))] = row[0]
    return x, n.squeeze(1)


def assert_as_alone(model, module, rows, tolerance=1e-9, spare=0):
    """Compare values, lengths and the gradients of the weights."""
    y, lengths = module(*joined(rows, spare))
    alone = [model(row) for row in rows]
    assert differences(y, alone, tolerance, lengths=tensors(lengths)) == []
    if _score(y).requires_grad or _score(alone).requires_grad:
        weights = list(model.parameters())
        ours, theirs = (
            torch.autograd.grad(_score(each), weights, materialize_grads=True)
            for each in (y, alone)
        )
        torch.testing.assert_close(ours, theirs, rtol=tolerance * 1e3, atol=tolerance * 1e3)


def _score(output):
    """Zeros add nothing to it, so padding that is not zero shows too."""
    floats = [each for each in tensors(output).values() if each.is_floating_point()]
    return sum((each.sin().sum() for each in floats), torch.zeros(()))


def assert_followed(function, lengths, dtype=torch.float64, tolerance=1e-9):
    model, rows = Calling(function, dtype), rows_of(lengths, dtype=dtype)
    module = with_lengths(model, rows[0], axes=tuple(range(2, rows[0].dim())))
    assert_as_alone(model, module, rows, tolerance)
    assert_as_alone(model, module, rows[1:], tolerance, spare=3)
