"""A change of a Python value that the model reads is followed, wherever that value lives."""

import gc
import sys
import types

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

from rfpad.torch import with_lengths
from tests.support.exporting import assert_as_alone, joined, rows_of

ROWS = rows_of([7, 4, 2])
COLLECTIONS = 0
GAIN = 2


class Model(nn.Module):
    shift = 1

    def __init__(self):
        super().__init__()
        self.config = hf.PretrainedConfig(scale=2, inner=types.SimpleNamespace(power=1, steps=0))
        self.options, self.act, self.table = {"taps": [1, 2]}, torch.tanh, np.ones(2)
        offset = 1

        def move():
            nonlocal offset
            offset = 5

        self.move, self.offset = move, lambda x: x + offset

    def forward(self, x):
        x = self.act(x * self.config.scale) ** self.config.inner.power + self.shift
        x = x * sum(self.options["taps"]) * GAIN + getattr(self.config, "extra", 0)
        return self.offset(x) * float(self.table[0])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 3, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.gru(x.mT)[0].mT


CHANGES = {
    "array": lambda model, patch: model.table.fill(3),
    "config": lambda model, patch: setattr(model.config, "scale", 3),
    "nested": lambda model, patch: setattr(model.config.inner, "power", 2),
    "new attribute": lambda model, patch: setattr(model.config, "extra", 2),
    "list": lambda model, patch: model.options["taps"].append(4),
    "function": lambda model, patch: setattr(model, "act", torch.sin),
    "class": lambda model, patch: patch.setattr(Model, "shift", 3),
    "over the class": lambda model, patch: setattr(model, "shift", 4),
    "global": lambda model, patch: patch.setitem(globals(), "GAIN", 7),
    "closure": lambda model, patch: model.move(),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_change_is_followed(name, is_compiled, monkeypatch):
    model = Model()
    module = with_lengths(model, ROWS[0], axes=2)
    if is_compiled:
        torch.compiler.reset()
        module = torch.compile(module, fullgraph=True, backend="eager")
    assert_as_alone(model, module, ROWS)
    CHANGES[name](model, monkeypatch)
    assert_as_alone(model, module, ROWS)


def test_a_callback_of_the_garbage_collector_is_no_part_of_the_model(monkeypatch):
    def count(phase, info):
        globals()["COLLECTIONS"] = COLLECTIONS + 1

    monkeypatch.setattr(sys.modules[__name__], "COLLECTIONS", 0)
    gc.callbacks.append(count)
    try:
        torch.compiler.reset()
        model = Model()
        module = torch.compile(
            with_lengths(model, ROWS[0], axes=2), fullgraph=True, backend="eager"
        )
        assert_as_alone(model, module, ROWS)
    finally:
        gc.callbacks.remove(count)
    assert COLLECTIONS > 0


def test_a_recurrent_layer_compiles():
    model = Recurrent().double()
    torch.compiler.reset()
    module = torch.compile(with_lengths(model, ROWS[0], axes=2), fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_as_alone(model, module, ROWS)


def test_a_value_that_the_model_does_not_read_causes_no_trace():
    model, calls = Model(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    module = with_lengths(model, ROWS[0], axes=2)
    before = len(calls)
    model.config.inner.steps = 1
    module(*joined(ROWS))
    assert len(calls) == before


class HookedOnce(nn.Module):
    """Installs a hook at its first call, as transformers does to collect hidden states."""

    def __init__(self):
        super().__init__()
        self.act = nn.Tanh()

    def forward(self, x):
        if not hasattr(self, "is_hooked"):
            self.act.register_forward_hook(lambda layer, args, y: y * 2)
            self.is_hooked = True
        return self.act(x)


def test_a_trace_leaves_no_hook_behind():
    model = HookedOnce()
    module = with_lengths(model, ROWS[0], axes=2)
    assert_as_alone(HookedOnce(), module, ROWS)
    torch.testing.assert_close(model(ROWS[0]), ROWS[0].tanh() * 2)
