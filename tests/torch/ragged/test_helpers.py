"""A function that cannot run on the batch falls back by itself, and its caller stays batched."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.counts import simulated_device
from rfpad.torch import lengths
from tests.support.alone import compare_with_alone
from tests.support.batches import Function


def padding_mask(n):
    return torch.tensor([*range(n.max())]).expand(n.shape[0], -1) >= n[:, None]


def numbered(x):
    return {f"cell {place}": place for place in range(x.shape[-1])}


class Net(nn.Module):
    def __init__(self, uses_dict=False):
        super().__init__()
        self.first, self.last = nn.Conv1d(2, 2, 3, padding=1), nn.Conv1d(2, 2, 3, padding=1)
        self.uses_dict, self.calls = uses_dict, []
        self.double()

    def _shift_odd_lengths(self, x):
        if x.shape[-1] % 2:
            x += self.first.bias.sum()
        return x

    def forward(self, x):
        self.calls.append("forward")
        n = torch.ones_like(x[:, 0], dtype=torch.long).sum(1)
        x = self._shift_odd_lengths(self.first(x)).masked_fill(padding_mask(n)[:, None], 0)
        return self.last(x) * (len(numbered(x)) if self.uses_dict else 1)


ROWS = [
    torch.randn(1, 2, n, generator=torch.Generator().manual_seed(n)).double() for n in (7, 4, 5)
]


def test_only_the_helpers_run_once_per_sequence(strategy):
    model = Net()
    one_by_one = compare_with_alone(model, ROWS, [2], list(model.parameters()), extra=2)
    assert set(one_by_one) == {"layers._shift_odd_lengths", "layers.padding_mask"}
    assert not hasattr(padding_mask, "helper")  # its wrapper is gone


def test_the_whole_module_falls_back_if_a_helpers_results_cannot_be_joined():
    model = Net(uses_dict=True)
    assert set(compare_with_alone(model, ROWS, [2], list(model.parameters()))) == {"layers"}


def test_a_further_attempt_leaves_no_trace_and_repeats_in_a_checkpoint():
    model, x = Net(), torch.randn(3, 2, 7).double()
    gradients = []
    for outer in model, Function(lambda x, net: checkpoint(net, x, use_reentrant=False), net=model):
        model.calls.clear()
        with lengths(outer, [7, 4, 5], axes=2):
            loss = outer(x).square().sum()
        assert model.calls == ["forward"]
        gradients.append(torch.autograd.grad(loss, [*model.parameters()]))
    torch.testing.assert_close(*gradients)


def test_spec_augment_leaves_the_backbone_of_wav2vec2_on_the_batch(wav2vec2):
    model, n = wav2vec2().train(), [900 - 50 * row for row in range(8)]
    with simulated_device():
        model, x = model.to("meta"), torch.randn(8, 900).to("meta")
        mask = (torch.arange(900) < torch.tensor(n)[:, None]).long().to("meta")
        with lengths(model, n) as scope:
            model(x, attention_mask=mask)
    assert list(scope.one_by_one) == ["_mask_hidden_states"]


def test_a_whole_model_that_runs_once_per_sequence_on_an_accelerator_warns_once():
    model = Function(lambda x: x[..., :-1] if x.shape[-1] % 2 else x)
    with lengths(model, [4, 3], axes=2):
        model(torch.ones(2, 1, 4))
        with pytest.warns(UserWarning, match=r"once per sequence.*test_helpers.py:\d+") as seen:
            [model(torch.ones(2, 1, 4, device="meta")) for _ in range(2)]
    assert len(seen) == 1
