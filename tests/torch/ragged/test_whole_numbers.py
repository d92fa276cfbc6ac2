"""`int()` of a value from the data needs no fallback."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.counts import Counts, simulated_device
from rfpad.torch import lengths
from tests.support.batches import Function, gradients, joined, padded, sequences

N = [7, 4, 5]
X = padded((3, 2, 7), N)


def padding_mask(n):
    """As torchaudio's Conformer makes it."""
    longest = int(torch.max(n).item())
    return torch.arange(longest, device=n.device).expand(n.shape[0], longest) >= n.unsqueeze(1)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.attention = nn.MultiheadAttention(2, 1).double()

    def forward(self, x, n):
        x, mask = x.permute(2, 0, 1), padding_mask(n)
        y = self.attention(x, x, x, key_padding_mask=mask, need_weights=False)[0]
        return y.permute(1, 2, 0), n


def test_a_mask_as_long_as_the_longest_length_stays_on_the_batch(strategy):
    model, n, code = Encoder(), torch.tensor(N), padding_mask.__code__
    with lengths(model, N, axes=2, fallback=False):
        y, out = model(X, n)
    alone = [model(x, own)[0] for x, own in zip(sequences(X, N), n.split(1), strict=True)]
    torch.testing.assert_close((sequences(y, N), out), (alone, n))
    losses = y.square().sum(), sum(own.square().sum() for own in alone)
    torch.testing.assert_close(*(gradients(loss, model) for loss in losses))
    assert padding_mask.__code__ is code


def test_its_kernels_do_not_grow_with_the_batch():
    counts = []
    with simulated_device(), torch.no_grad():
        model = Encoder().to("meta")
        for rows in 3, 9:
            n = torch.arange(12, 12 - rows, -1)
            x, given = torch.ones(rows, 2, 12).double().to("meta"), n.to("meta")
            for _ in range(2):
                with Counts() as seen, lengths(model, n, axes=2, fallback=False):
                    model(x, given)
            counts.append((seen.kernels, seen.reads))
    assert counts[0] == counts[1]


def with_other_uses(x, n):
    half = int(n.max() / 2)
    assert isinstance(half, int)
    assert (int("11", 2), int.from_bytes(b"\1"), {int: abs}[int](-1)) == (3, 1, 1)
    return x[..., :half].sum(2) + torch.ones(1, dtype=int).int()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[..., : int(n.max()) - 1].sum(2),
        lambda x, n: x.sum(2) / int(n.float().mean().item() * -0.7),
        lambda x, n: x.sum(2) * int(n[0]) + x[..., : int(n.min() // 2)].amax(2),
        with_other_uses,
    ],
)
def test_each_sequence_gets_its_own_number(function):
    model, n = Function(function), torch.tensor(N)
    with lengths(model, N, axes=2, fallback=False):
        y = model(X, n)
    torch.testing.assert_close(y, joined(model, X, N, n))


def looked_up(key):
    try:
        return {4: 1}[key]
    except (KeyError, TypeError):
        return 2


@pytest.mark.parametrize(
    "use",
    [lambda t: len(range(t)), lambda t: {4: 1}.get(t, 2), lambda t: type(t) is int, looked_up],
)
def test_code_that_needs_a_true_int_still_gets_one(use):
    model, n = Function(lambda x, n: x.sum(2) * use(int(n.max()))), torch.tensor(N)
    with lengths(model, N, axes=2):
        y = model(X, n)
    torch.testing.assert_close(y, joined(model, X, N, n))


@pytest.mark.parametrize("is_module", [True, False])
def test_a_checkpoint_repeats_it(is_module):
    def head(x, n, conv):
        return conv(x)[..., : int(n.max()) - 2].square().sum(2)

    def function(x, n, conv, inner):
        repeated = inner if is_module else lambda x, n: head(x, n, conv)
        return head(x, n, conv) + checkpoint(repeated, x, n, use_reentrant=False)

    conv, n = nn.Conv1d(2, 2, 1).double(), torch.tensor(N)
    model = Function(function, conv=conv, inner=Function(head, conv=conv))
    with lengths(model, N, axes=2, fallback=not is_module):
        y = model(X, n)
    slopes = [gradients(own.sum(), model) for own in (y, joined(model, X, N, n))]
    torch.testing.assert_close(*slopes)
