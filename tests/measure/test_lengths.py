import contextlib

import pytest
import torch
from torch import nn

import rfpad.torch
from tests.support.batches import Function, padded
from tests.support.snapshots import compare_runs

N = [5, 8, 3]
X = padded((3, 2, 8), N)


def model_with(eps):
    torch.manual_seed(0)
    branch = Function(lambda x, a: a(x) if x.shape[2] % 2 else -a(x), a=nn.Tanh())
    layers = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), branch, nn.GroupNorm(1, 2, eps))
    return Function(lambda x, n, layers: layers(x), layers=layers).double()


def in_lengths(model):
    with rfpad.torch.lengths(model, N):
        return model(X, N)


def attached(model):
    with contextlib.ExitStack() as undo:
        undo.callback(rfpad.torch.attach(model, lambda args, kwargs: args[1]).remove)
        return model(X, N)


@pytest.mark.parametrize("call", [in_lengths, attached])
def test_a_model_that_has_its_lengths_is_seen_and_keeps_its_result(tmp_path, call):
    expected, before = call(model_with(1e-5)), nn.Module.__call__

    def old():
        assert torch.equal(call(model_with(1e-5)), expected)

    assert compare_runs(tmp_path, old, old).verdict == "same"
    report = compare_runs(tmp_path, old, lambda: call(model_with(1e-2)))
    assert (report.verdict, report.module) == ("changes", "layers.2")
    assert nn.Module.__call__ is before
