"""Padded torch batches, and each of their sequences alone."""

import torch
from torch import nn

from rfpad.torch import lengths


class Function(nn.Module):
    """A model whose `forward` is `function(x, **layers)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.names = function, list(layers)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x, *more):
        return self.function(x, *more, **{name: getattr(self, name) for name in self.names})


def sequences(x, n, axes=None):
    """Each sequence as a batch of one, cut to its lengths."""
    found = []
    for row, own in zip(x.split(1), torch.as_tensor(n).view(len(x), -1).tolist(), strict=True):
        for axis, length in zip(axes or range(2, 5), own, strict=False):
            row = row.narrow(axis, 0, length)
        found.append(row)
    return found


def padded(shape, n, axes=None, fill=100.0, dtype=torch.float64):
    """Seeded noise on the real cells, and `fill` past them."""
    x = torch.full(shape, fill, dtype=dtype)
    noise = torch.Generator().manual_seed(0)
    for row in sequences(x, n, axes):
        row.copy_(torch.randn(row.shape, generator=noise))
    return x


def real_cells(batched, row, alone):
    """The cells of one row that correspond to its result alone."""
    return batched[(slice(row, row + 1), *map(slice, alone.shape[1:]))]


def assert_same_as_alone(model, x, n, axes=None, scope=None, **tolerances):
    with lengths(model, n, **(scope or {})):
        y = model(x.clone())
    for row, each in enumerate(sequences(x, n, axes)):
        alone = model(each.clone())
        torch.testing.assert_close(real_cells(y, row, alone), alone, **tolerances)
    return y


def joined(model, x, n, *more):
    """The results alone of a model that returns one row for each sequence."""
    rows = enumerate(sequences(x, n))
    return torch.cat([model(each.clone(), *(m[i : i + 1] for m in more)) for i, each in rows])


def gradients(loss, model, *inputs):
    tensors = [*inputs, *model.parameters()]
    return torch.autograd.grad(loss, tensors, allow_unused=True, materialize_grads=True)


def three_and_two(args, kwargs):
    """The lengths of the attached model in `tests/fixtures`, which names this function."""
    return [3, 2]
