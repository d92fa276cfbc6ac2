"""A change of a Python value that the model reads is followed, wherever that value lives."""

import contextvars
import copy
import dataclasses
import gc
import os
import sys
import types
import weakref
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor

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
        self.one, offset = torch.ones(()), 1
        self.one.times = 1

        def move():
            nonlocal offset
            offset = 5

        self.move, self.offset = move, lambda x: x + offset

    def forward(self, x):
        x = self.act(x * self.config.scale) ** self.config.inner.power + self.shift
        x = x * sum(self.options["taps"]) * GAIN + getattr(self.config, "extra", 0)
        return self.offset(x) * float(self.table[0]) * self.one.times + self.one.requires_grad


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
    "on a tensor": lambda model, patch: setattr(model.one, "times", 2),
    "thawed": lambda model, patch: model.one.requires_grad_(),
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
    thresholds = gc.get_threshold()
    gc.set_threshold(700)  # Python's default, which the suite has raised
    try:
        torch.compiler.reset()
        model = Model()
        module = torch.compile(
            with_lengths(model, ROWS[0], axes=2), fullgraph=True, backend="eager"
        )
        assert_as_alone(model, module, ROWS)
    finally:
        gc.callbacks.remove(count)
        gc.set_threshold(*thresholds)
    assert COLLECTIONS > 0


def test_a_recurrent_layer_compiles():
    model = Recurrent().double()
    torch.compiler.reset()
    module = torch.compile(with_lengths(model, ROWS[0], axes=2), fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_as_alone(model, module, ROWS)


@dataclasses.dataclass(slots=True, weakref_slot=True)
class Slotted:
    gain: float = 2


class Holding(nn.Module):
    defaults = types.SimpleNamespace(gain=2)

    def __init__(self, read, state):
        super().__init__()
        self.read, self.state = read, state

    def forward(self, x):
        return x * self.read(self.state)


def default_gain(state, gain=2):
    return gain


PARENT = Slotted()
STATES = {
    "deque": (deque([2], 1), sum, lambda s: s.append(3)),
    "set": ({2}, sum, lambda s: s.add(3)),
    "key": ({2: None}, sum, lambda s: s.update({3: s.pop(2)})),
    "under a tuple": ({(0, int): [2]}, lambda s: s[0, int][0], lambda s: s[0, int].insert(0, 3)),
    "order": (
        OrderedDict(a=2, b=3),
        lambda s: next(iter(s.values())),
        lambda s: s.move_to_end("a"),
    ),
    "between lists": ([[2, 3], []], lambda s: sum(s[0]), lambda s: s[1].append(s[0].pop())),
    "bytes": (bytearray([2]), sum, lambda s: s.__setitem__(0, 3)),
    "slots": (Slotted(), lambda s: sum(dataclasses.astuple(s)), lambda s: setattr(s, "gain", 3)),
    "computed name": (
        types.SimpleNamespace(gain_1=2),
        lambda s: getattr(s, f"gain_{len(vars(s))}"),
        lambda s: setattr(s, "gain_1", 3),
    ),
    "in a class": (Holding, lambda s: s.defaults.gain, lambda s: setattr(s.defaults, "gain", 3)),
    "default": (default_gain, default_gain, lambda s: setattr(s, "__defaults__", (3,))),
    "weak proxy": (weakref.proxy(PARENT), lambda s: s.gain, lambda s: setattr(s, "gain", 3)),
    "context": (contextvars.ContextVar("gain"), lambda s: s.get(2), lambda s: s.set(3)),
    "listed tensor": ([torch.ones(())], lambda s: s[0], lambda s: s.__setitem__(0, -s[0])),
}


@pytest.mark.parametrize("name", STATES)
def test_a_change_in_any_kind_of_holder_is_followed(name):
    state, read, change = STATES[name]
    model = Holding(read, state)
    module, before = with_lengths(model, ROWS[0], axes=2), model(ROWS[0])
    change(state)
    assert not torch.equal(model(ROWS[0]), before)
    assert_as_alone(model, module, ROWS)


def test_a_patched_method_and_an_environment_variable_are_followed(monkeypatch):
    model = nn.Sequential(Holding(lambda name: int(os.getenv(name, 2)), "GAIN"), nn.Tanh())
    module = with_lengths(model, ROWS[0], axes=2)
    monkeypatch.setenv("GAIN", "3")
    assert_as_alone(model, module, ROWS)
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sin())
    assert_as_alone(model, module, ROWS)


def test_weights_that_are_no_longer_tied_are_followed():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1)).double()
    model[0].weight = model[1].weight
    module = with_lengths(model, ROWS[0], axes=2)
    model[0].weight = nn.Parameter(-model[1].weight)
    assert_as_alone(model, module, ROWS)


def test_training_and_equal_values_cause_no_trace(monkeypatch):
    model = nn.Sequential(Recurrent(), nn.BatchNorm1d(6), nn.Dropout()).double()
    module = with_lengths(model, ROWS[0], axes=2)
    module.eval()(*joined(ROWS))
    monkeypatch.setattr("rfpad.torch.export.module.build", None)
    for _ in range(2):
        module.train()(*joined(ROWS))[0].sum().backward()
        torch.optim.SGD(module.parameters()).step()
        module.eval()(*joined(ROWS))
        model(ROWS[0])
        model[2].p = float("0.5")
        model[1].bias = nn.Parameter(model[1].bias + 1)


def test_a_model_that_changes_before_each_call_gets_a_warning():
    model = nn.Tanh()
    module = with_lengths(model, ROWS[0], axes=2)
    with pytest.warns(UserWarning, match="traces the model again at each call"):
        [module(*joined(ROWS)) for model.step in range(8)]


def test_threads_may_trace_and_call_at_once():
    model = nn.Sequential(*(nn.Conv1d(4, 4, 3, padding=1) for _ in range(3))).double()
    module = with_lengths(model, ROWS[0], axes=2)
    expected, fresh = module(*joined(ROWS)), copy.deepcopy(module)
    modules = [fresh, fresh, copy.deepcopy(module), module]
    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(lambda one: one(*joined(ROWS)), modules):
            torch.testing.assert_close(found, expected)
    assert torch.compiler.is_compiling() is False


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
