import asyncio
import copy
import functools
import inspect
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.utils.checkpoint import checkpoint

import rfpad
import rfpad.torch as rt
from behavior_versions import Behavior, ConfigError, Setting, flag
from rfpad.torch import checkpoints


class Loud(Behavior, history="loud", versions=[1, 2, 3]):
    gain: float = flag(since=2, old=2.0, new=3.0, why="It is louder.")
    spare: bool = flag(since=3, off="No.", on="Yes.", why="Nothing reads it.")


SETTING = Setting(Loud, "LOUD_BEHAVIOR")
KEY = "bound_behavior_loud"
X = torch.ones(1)


def amplify(x):
    return x * SETTING.current().gain


class Amplifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return amplify(x * self.weight)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Amplifier(), nn.ReLU())

    def forward(self, x):
        return amplify(self.layers(x))

    def encode(self, x):
        return amplify(x)

    @staticmethod
    def prepare(x):
        return amplify(x)

    @classmethod
    def prepare_all(cls, *inputs):
        return [cls.prepare(x) for x in inputs]

    @property
    def gain(self):
        return SETTING.current().gain

    @functools.cached_property
    def cached_gain(self):
        return SETTING.current().gain

    encode_one = functools.partialmethod(encode, X)

    @torch.no_grad()
    def stream(self, x):
        yield amplify(x)
        yield amplify(x)

    async def serve(self, x):
        await asyncio.sleep(0)
        return amplify(x)

    async def serve_stream(self, x):
        await asyncio.sleep(0)
        yield amplify(x)


def bound(version, build=Net):
    with SETTING.scope(version):
        return rt.bind(build(), SETTING)


async def first_of(items):
    return [item async for item in items][0]  # noqa: RUF015


ENTRIES = {
    "method": lambda model: model.encode(X),
    "static method": lambda model: model.prepare(X),
    "class method": lambda model: model.prepare_all(X)[0],
    "property": lambda model: model.gain,
    "cached property": lambda model: model.cached_gain,
    "partial method": lambda model: model.encode_one(),
    "generator": lambda model: list(model.stream(X))[1],
    "coroutine": lambda model: asyncio.run(model.serve(X)),
    "async generator": lambda model: asyncio.run(first_of(model.serve_stream(X))),
    "submodule": lambda model: model.layers(X),
    "submodule's forward": lambda model: model.layers[0].forward(X),
    "slice": lambda model: model.layers[:1](X),
    "thread": lambda model: ThreadPoolExecutor(1).submit(model.layers, X).result(),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_two_models_run_side_by_side_through_any_entry(entry):
    old, new = bound(1), bound(2)
    with SETTING.scope(1, gain=7.0):
        assert (ENTRIES[entry](old), ENTRIES[entry](new), amplify(1)) == (2, 3, 7)


def test_the_behavior_does_not_leak_between_steps_or_after_an_error():
    model = bound(2)
    assert [amplify(1) for _ in model.stream(X)] == [2, 2]
    with pytest.raises(TypeError):
        model(None)
    assert amplify(1) == 2


def test_a_scope_in_the_models_own_code_reaches_its_submodules():
    class Quiet(Net):
        def forward(self, x):
            with SETTING.scope(gain=0.5):
                return self.layers(x)

    assert bound(2, Quiet)(X) == 0.5


def test_a_model_may_bind_itself_before_it_has_parts():
    class Early(nn.Module):
        def __init__(self):
            super().__init__()
            rt.bind(self, SETTING)
            self.layers = nn.ModuleList()
            self.layers.append(Amplifier())

    with SETTING.scope(2):
        model = Early()
    assert model.layers[0](X) == 3
    assert list(model.state_dict()) == [KEY, "layers.0.weight"]
    model.layers.insert(0, Amplifier())
    assert model.layers[0](X) == 3


def test_binding_leaves_the_class_its_other_instances_and_its_table_of_subclasses():
    found = []

    class Base(Net):
        def __init_subclass__(cls):
            found.append(cls)

    class Child(Base): ...

    model = bound(2, Child)
    assert (Child()(X), found, repr(model)) == (4, [Child], repr(Child()))
    assert isinstance(model, Child)


class Amplify(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return amplify(x)

    @staticmethod
    def backward(ctx, gradient):
        return amplify(gradient)


@pytest.mark.parametrize(
    ("run", "gradient"),
    [
        (lambda x: checkpoint(lambda x: amplify(x) ** 2, x, use_reentrant=False), 18),
        (lambda x: checkpoint(lambda x: amplify(x) ** 2, x, use_reentrant=True), 18),
        (Amplify.apply, 3),
    ],
)
def test_the_backward_pass_has_the_models_behavior(run, gradient):
    class Model(nn.Module):
        def forward(self, x):
            return run(x)

    x = torch.ones(1, requires_grad=True)
    bound(2, Model)(x).backward()
    assert x.grad == gradient


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_of_a_model_or_of_a_part_keeps_the_behavior(clone):
    model = bound(2)
    assert (clone(model)(X), clone(model.layers)(X)) == (9, 3)
    assert clone(model).state_dict().keys() == model.state_dict().keys()


def through_torch_save(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "route", [through_torch_save, lambda s: safetensors.torch.load(safetensors.torch.save(s))]
)
def test_a_checkpoints_behavior_is_adopted_with_one_warning(route):
    model = bound(1)
    twin = copy.deepcopy(model)
    with pytest.warns(rfpad.BehaviorWarning, match='"loud:2".*"loud:1"') as caught:
        model.load_state_dict(route(bound(2).state_dict()))
    assert [warning.filename for warning in caught] == [__file__]
    assert (model(X), model.layers(X), twin(X)) == (9, 3, 4)


def test_a_checkpoint_without_a_record_or_with_equal_flags_loads_silently():
    model = bound("3,gain=2.0,spare=false")
    model.load_state_dict(Net().state_dict())
    model.load_state_dict(bound(1).state_dict())
    assert model(X) == 4


def test_a_retired_behavior_is_adopted_as_pins_of_the_models_own_version():
    class Later(Behavior, history="loud", versions=[1, 2], retired=[1]):
        gain: float = flag(since=2, old=2.0, new=3.0, why="It is louder.")

    setting = Setting(Later, "LATER_BEHAVIOR")
    with setting.scope(2):
        model = rt.bind(Net(), setting)
    with pytest.warns(rfpad.BehaviorWarning, match='"loud:1", which is retired'):
        model.load_state_dict(bound(1).state_dict())
    assert checkpoints.decode(model.state_dict()[KEY], str) == "loud:2,gain=2.0"
    model.load_state_dict(bound(1).state_dict())  # silent, as under a migrated config


def test_a_checkpoint_of_another_toolkit_is_refused():
    with pytest.raises(ConfigError, match=f"{KEY}: unknown history"):
        bound(1).load_state_dict(Net().state_dict() | {KEY: checkpoints.encode("soft:1")})


def test_a_part_with_its_own_behavior_keeps_it_also_through_a_checkpoint():
    model = bound(1)
    with pytest.warns(rfpad.BehaviorWarning):
        model.layers.load_state_dict(bound(2).layers.state_dict())
    fresh = bound(1)
    with pytest.warns(rfpad.BehaviorWarning, match=f"layers.{KEY}"):
        fresh.load_state_dict(model.state_dict())
    assert model(X) == fresh(X) == 6
    nested = bound(1, lambda: nn.Sequential(Amplifier(), bound(2)))
    nested.load_state_dict(nested.state_dict())
    assert nested(X) == 18


def test_a_part_of_another_model_is_not_moved_in_silence():
    part = bound(2).layers
    with pytest.raises(ConfigError, match="Bind that part by itself"):
        bound(1, lambda: nn.Sequential(Amplifier(), part))
    assert bound(1, lambda: nn.Sequential(Amplifier(), bound(2, lambda: part)))(X) == 6


def test_an_averaged_model_follows_a_bound_one():
    averaged = torch.optim.swa_utils.AveragedModel(bound(1))
    with pytest.warns(rfpad.BehaviorWarning) as caught:
        averaged.update_parameters(bound(2))
    assert (averaged(X), len(caught)) == (9, 1)


def test_binding_again_moves_a_model():
    model = bound(1)
    assert bound(2, lambda: model)(X) == 9


def test_compiled_models_keep_their_own_behavior_and_follow_a_checkpoint():
    old, new = bound(1), bound(2)
    compile_whole = functools.partial(torch.compile, backend="eager", fullgraph=True)
    compiled = compile_whole(old)
    assert (compiled(X), compile_whole(new)(X)) == (4, 9)
    assert compile_whole(lambda x: old(x) + new.encode(x) + amplify(x))(X) == 4 + 3 + 2
    with pytest.warns(rfpad.BehaviorWarning):
        old.load_state_dict(new.state_dict())
    assert (compiled(X), amplify(1)) == (9, 2)


def test_a_graph_break_and_an_export_keep_the_behavior():
    class Broken(Net):
        def forward(self, x):
            return super().forward(torch.compiler.disable(amplify)(amplify(x)))

    assert (torch.compile(bound(2, Broken), backend="eager")(X), amplify(1)) == (81, 2)
    assert torch.export.export(bound(2), (X,)).module()(X) == 9


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("sets_it", [False, True])
def test_a_distributed_checkpoint_brings_the_behavior(tmp_path, sets_it):
    dcp.save(get_model_state_dict(bound(2)), checkpoint_id=tmp_path)
    model = bound(1)
    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=tmp_path)
    with pytest.warns(rfpad.BehaviorWarning):
        set_model_state_dict(model, state) if sets_it else model.layers(X)
    assert model(X) == 9


def test_from_pretrained_adopts_the_behavior(tmp_path):
    pytest.importorskip("transformers", minversion="5")
    from transformers import PretrainedConfig, PreTrainedModel

    class Model(PreTrainedModel):
        config_class = PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.net = Net()
            self.post_init()
            rt.bind(self, SETTING)

    with SETTING.scope(2):
        Model(PretrainedConfig()).save_pretrained(tmp_path)
    with pytest.warns(rfpad.BehaviorWarning):
        assert Model.from_pretrained(tmp_path).net(X) == 9


def test_a_bound_model_takes_bare_ops_conversion_parametrization_and_lengths():
    class Wide(nn.Conv1d): ...

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = Wide(1, 1, 1, bias=False)
            nn.init.ones_(self.conv.weight)

        def forward(self, x):
            return rfpad.avg_pool(self.conv(x), 2, padding=1).sum(2)

    with rfpad.behavior(5):
        model = rt.convert(rt.bind(Model()))
    nn.utils.parametrizations.weight_norm(model.conv)
    x = torch.tensor([[[1.0, 2.0]], [[4.0, 9.0]]])
    assert isinstance(model.conv, rt.Conv1d)
    with rt.lengths(model, [2, 1]):
        assert model(x).tolist() == [[3], [4]]


@pytest.mark.parametrize("imports", ["rfpad, torch", "torch, rfpad"])
def test_a_behavior_beside_the_weights_loads_with_weights_only(tmp_path, imports):
    with rfpad.behavior(2, rf_use_mask=True) as behavior:
        torch.save({"behavior": behavior}, tmp_path / "a.pt")
    code = f"import {imports}; print(repr(torch.load('a.pt', weights_only=True)['behavior']))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.strip() == "<Behavior rfpad:2,rf_use_mask=true>"


def test_stored_bound_models_and_checkpoints_still_open():
    folder = Path(__file__).parents[1] / "fixtures" / "torch"
    model = torch.load(folder / "bound-format-1.pt", weights_only=False)
    saved = torch.load(folder / "bound-state-format-1.pt", weights_only=True)
    with rfpad.behavior(5):
        fresh = rt.bind(nn.Sequential(nn.ReLU()))
    with pytest.warns(rfpad.BehaviorWarning):
        fresh.load_state_dict(saved["model"])
    assert str(saved["behavior"]) == "rfpad:2,rf_use_mask=true"
    for loaded in (model, fresh):
        loaded.register_forward_hook(lambda *_: rfpad.current_behavior())
        assert loaded(X) == saved["behavior"]


class Preparing(Net):
    def __init__(self):
        super().__init__()
        rt.bind(self, SETTING)
        self.activation = self.prepare

    def forward(self, x):
        return self.prepare(x) + self.prepare_all(x)[0] + self.activation(x)


def test_static_and_class_methods_still_compile_pickle_and_show_their_arguments():
    with SETTING.scope(2):
        model = Preparing()
    assert torch.compile(model, backend="eager", fullgraph=True)(X) == 9
    assert pickle.loads(pickle.dumps(model)).activation(X) == 3
    assert type(model).prepare(X) == 2
    assert str(inspect.signature(model.prepare)) == "(x)"
    assert str(inspect.signature(model.prepare_all)) == "(*inputs)"
