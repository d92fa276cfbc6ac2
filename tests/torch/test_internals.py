"""One test for each private part of torch that rfpad uses. A failure here means torch changed."""

import importlib
import inspect
import operator
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed, nn
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from rfpad_torch import internals, releases


@pytest.fixture
def one_rank():
    store = distributed.HashStore()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield distributed.group.WORLD
    distributed.destroy_process_group()


def test_a_recomputation_is_told_from_the_first_pass():
    seen = []

    def square(x):
        seen.append(internals.is_in_backward())
        return x * x

    checkpoint(square, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert seen == [False, True]


def test_transforms_and_dispatch_modes_are_noticed():
    seen = [internals.is_transformed()]
    torch.vmap(lambda x: seen.append(internals.is_transformed()) or x)(torch.ones(1))
    for mode in FlopCounterMode(display=False), forward_ad.dual_level():
        with mode:
            seen.append(internals.is_transformed())
    assert seen == [False, True, True, True]


def test_values_can_be_read_inside_grad_but_not_inside_vmap():
    seen = []

    def read(x):
        seen.append(internals.unwrapped_values(x))
        return x.sum()

    for transform in torch.func.grad, torch.vmap:
        transform(read)(torch.ones(2))
    assert seen == [[1, 1], None]


def test_a_tensor_inside_vmap_is_told_from_a_plain_one():
    seen = [internals.is_batched_by_vmap(torch.ones(1))]
    torch.vmap(lambda x: seen.append(internals.is_batched_by_vmap(x)) or x)(torch.ones(1))
    assert seen == [False, True]


def test_calls_can_be_hidden_from_function_modes_and_from_dispatch_modes():
    with torch.device("meta"), internals.no_torch_function():
        assert torch.ones(1).is_cpu
    with FlopCounterMode(display=False) as counter, internals.no_torch_dispatch():
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0


def test_compiled_code_can_call_a_function_outside_its_graph():
    def shift(x):
        return x + internals.call_outside_graph(torch.compiler.is_dynamo_compiling)

    with pytest.raises(Exception, match="rfpad needs torch"):
        torch.compile(shift, backend="eager", fullgraph=True)(torch.zeros(1))
    torch.compiler.reset()
    assert torch.compile(shift, backend="eager")(torch.zeros(1)).item() == 0


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_modules_hooks_are_found(register):
    module = nn.ReLU()
    assert not internals.has_forward_hooks(module)
    getattr(module, register)(print)
    assert internals.has_forward_hooks(module)


def test_the_loader_behind_set_model_state_dict_has_its_arguments():
    module, name = internals.MODEL_STATE_LOADER
    loader = operator.attrgetter(name)(importlib.import_module(module))
    assert list(inspect.signature(loader).parameters) == ["model", "state_dict", "info"]
    assert loader.__closure__ is None


def test_a_checkpoints_key_has_no_wrappers_in_it():
    model = torch.compile(nn.Sequential(nn.Linear(1, 1)), backend="eager")
    assert internals.checkpoint_key(model, "_orig_mod.0.weight") == "0.weight"


def test_a_process_group_has_a_store(one_rank):
    internals.store_of(one_rank).set("key", "value")
    assert internals.store_of(one_rank).get("key") == b"value"


@pytest.mark.parametrize("init_sync", [True, False])
def test_a_wrapper_can_be_watched_while_it_is_built(one_rank, init_sync):
    if "init_sync" not in inspect.signature(DistributedDataParallel).parameters and not init_sync:
        pytest.skip("this release of torch always syncs")
    seen = []

    def watch(wrapper, name, module):
        if isinstance(wrapper, DistributedDataParallel):
            seen.append(internals.waits_for_all_ranks(wrapper))
            internals.after_first_collective(wrapper, lambda: seen.append("met"))

    with nn.modules.module.register_module_module_registration_hook(watch):
        DistributedDataParallel(nn.Linear(1, 1), **({} if init_sync else {"init_sync": False}))
    assert seen == [init_sync, "met"]


def test_a_conv_pads_by_its_built_padding():
    conv = nn.Conv2d(1, 1, 1, padding=(1, 2), padding_mode="replicate")
    assert internals.built_padding(conv) == ((1, 1), (2, 2))
    internals.set_built_padding(conv, ((0, 1), (3, 0)))
    assert conv(torch.ones(1, 1, 1, 1)).shape == (1, 1, 2, 4)


def test_a_conv_keeps_its_weights_and_runs_where_our_layers_override_it():
    conv = nn.Conv1d(1, 1, 1)
    assert list(conv._parameters) == ["weight", "bias"]
    conv._conv_forward = lambda x, weight, bias: "overridden"
    assert conv(torch.ones(1, 1, 1)) == "overridden"


class Recording(internals.DispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return True if "contiguous" in str(op) else op(*args, **(kwargs or {}))


def test_a_dispatch_mode_can_see_an_op_before_it_is_split_up():
    x = torch.ones(2, 2, requires_grad=True)
    with internals.ops_kept_whole(), Recording() as mode:
        nn.functional.linear(x, x)
    assert mode.ops == [torch.ops.aten.linear.default]


def test_an_op_has_a_schema_and_may_have_a_decomposition():
    aten, x = torch.ops.aten, torch.ones(2, 2)
    assert internals.schema(aten.add_.Tensor).is_mutable
    assert internals.decomposition(aten.linear.default)(x, x, None).tolist() == [[2, 2], [2, 2]]
    assert internals.decomposition(aten.mm.default) is None


def test_a_tensor_without_data_passes_on_questions_about_its_layout():
    class Empty(torch.Tensor):
        __torch_function__ = internals.NO_TORCH_FUNCTION
        __torch_dispatch__ = classmethod(lambda *args: NotImplemented)

    x = internals.tensor_without_data(Empty, [2, 3], torch.float64, torch.device("cpu"))
    with Recording() as mode:
        assert (x.shape, x.dtype, x.is_contiguous()) == ((2, 3), torch.float64, True)
    assert len(mode.ops) == 1


def test_a_block_can_be_hidden_from_modes():
    with torch.device("meta"), Recording() as mode, internals.no_modes():
        assert torch.ones(1).is_cpu
    assert mode.ops == []


def test_a_block_can_pass_for_compilation_in_its_own_thread():
    with internals.as_if_compiling(), ThreadPoolExecutor() as other:
        assert torch.compiler.is_compiling()
        assert not other.submit(lambda: bool(torch.compiler.is_compiling())).result()
    assert not torch.compiler.is_compiling()


def test_an_export_is_noticed_and_keeps_an_assertion():
    class Checking(nn.Module):
        def forward(self, x):
            internals.assert_in_graph(x.all(), "a zero")
            return x + internals.is_exporting()

    exported = torch.export.export(Checking(), (torch.ones(2),), strict=False).module()
    assert exported(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="a zero"):
        exported(torch.zeros(2))


def test_nested_results_are_taken_apart_and_put_together():
    leaves, structure = internals.flatten({"a": (1, [2.0])})
    assert internals.unflatten(internals.map_only(int, str, leaves), structure) == {"a": ("1", [2])}


def test_a_modules_own_attributes_and_hooks_are_found():
    norm = nn.BatchNorm1d(2)
    assert {"eps", "weight", "running_mean"} <= internals.own_attributes(norm).keys()
    with nn.modules.module.register_module_forward_hook(print):
        assert [*internals.global_forward_hooks()[1].values()] == [print]
    gru = nn.GRU(1, 1)
    assert any(cache[0] is gru.weight_ih_l0 for cache in internals.weight_caches(gru))


def test_the_base_classes_cover_torchs_window_layers_and_norms():
    names = """Conv2d ConvTranspose1d MaxPool1d AvgPool3d LPPool1d AdaptiveMaxPool1d
        AdaptiveAvgPool2d CircularPad1d ZeroPad2d ReflectionPad1d ReplicationPad1d"""
    assert all(issubclass(getattr(nn, name), internals.WINDOW_LAYERS) for name in names.split())
    assert issubclass(nn.SyncBatchNorm, internals.BatchNorm)
    assert not issubclass(nn.InstanceNorm1d, internals.BatchNorm)
    assert issubclass(nn.InstanceNorm1d, internals.NormWithStatistics)


def test_an_aten_op_and_its_overloads_have_their_classes():
    assert isinstance(torch.ops.aten.add, internals.OpOverloadPacket)
    assert isinstance(torch.ops.aten.add.Tensor, internals.OpOverload)
    assert [*map(internals.is_machinery, (internals.OpOverload, nn.ReLU))] == [True, False]


class Calls(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_a_function_mode_can_be_taken_off_its_stack_and_put_back():
    with Calls() as mode:
        assert (internals.count_function_modes(), internals.has_function_mode()) == (1, True)
        assert internals.pop_function_mode() is mode
        is_on = internals.has_function_mode()
        internals.push_function_mode(mode)
    assert not is_on


def test_a_function_mode_sees_gradients_being_switched_off():
    with Calls() as mode, torch.no_grad():
        assert internals.set_grad_enabled in mode.seen


def test_a_function_mode_sees_the_calls_in_a_python_body():
    x = torch.tensor([[3.0, 4.0]])
    with Calls() as mode:
        y = internals.call_python_body(nn.functional.normalize, (x,), {})
    assert nn.functional.normalize not in mode.seen
    assert "clamp_min" in [each.__name__ for each in mode.seen]
    torch.testing.assert_close(y, x / 5)


def test_dispatch_modes_and_func_transforms_are_counted():
    def state():
        return internals.count_dispatch_modes(), internals.has_func_transform()

    seen = [state()]
    with FlopCounterMode(display=False):
        seen.append(state())
    torch.vmap(lambda x: seen.append(state()) or x)(torch.ones(1))
    assert seen == [(0, False), (1, False), (0, True)]


def test_a_custom_function_switches_forward_gradients_off():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            seen.append(internals.is_forward_grad_enabled())
            with internals.set_forward_grad_enabled(True):
                seen.append(internals.is_forward_grad_enabled())
            return x

    seen = []
    Probe.apply(torch.ones(1))
    assert seen == [False, True]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_jit_trace_is_noticed():
    seen = [internals.is_jit_tracing()]
    torch.jit.trace(
        lambda x: seen.append(internals.is_jit_tracing()) or x, torch.ones(1), check_trace=False
    )
    assert seen == [False, True]


def test_a_tensor_subclass_can_be_made_without_data():
    class Empty(torch.Tensor):
        __torch_dispatch__ = classmethod(print)

    assert internals.make_wrapper_subclass(Empty, (2, 3)).shape == (2, 3)


def test_the_leaves_of_nested_arguments_are_listed():
    assert internals.leaves(([1, 2], {"a": 3})) == [1, 2, 3]


def test_a_fake_tensor_is_told_from_a_real_one():
    assert not internals.is_fake(torch.ones(1))
    with torch._subclasses.FakeTensorMode():
        assert internals.is_fake(torch.ones(1))


def test_a_shared_storage_is_noticed():
    x, other = torch.ones(2), torch.ones(2)
    assert not internals.shares_storage(x) or torch.__version__ < "2.7"
    alias = x.detach()
    assert internals.shares_storage(x)
    assert internals.storage_id(x) == internals.storage_id(alias) != internals.storage_id(other)


@pytest.mark.parametrize("feature", releases.PROBES)
def test_a_feature_finds_all_that_it_relies_on(feature):
    assert internals.missing_names(feature) == []
    assert [fault for fault, holds in releases.PROBES[feature].items() if not holds()] == []


def test_fx_tracing_is_noticed():
    seen = [internals.is_fx_tracing()]
    torch.fx.symbolic_trace(lambda x: seen.append(internals.is_fx_tracing()) or x)
    assert seen == [False, True]


def test_data_parallel_asks_each_module_for_its_replica():
    assert f"module.{internals.REPLICATE}()" in inspect.getsource(nn.parallel.replicate)


def test_a_compiled_module_is_told_from_its_original():
    module = nn.ReLU()
    wrapper = torch.compile(module, backend="eager")
    assert internals.is_compiler_loaded()
    assert internals.compiled_original(wrapper) is module
    assert [*map(internals.is_compiled, (module, wrapper))] == [False, True]
    module.compile(backend="eager")
    assert internals.is_compiled(module)


@pytest.mark.parametrize("place", [internals.COMPILER_ENTRY, internals.JIT_TRACE])
def test_a_function_that_rfpad_watches_exists(place):
    assert inspect.isfunction(getattr(importlib.import_module(place[0]), place[1]))


def test_backward_hooks_and_the_hook_of_a_lazy_module_are_found():
    module = nn.LazyLinear(1)
    assert internals.initializes_lazily(internals.hooks_before(module)[0].function)
    module.register_full_backward_hook(print)
    module.register_full_backward_pre_hook(repr)
    assert internals.backward_hooks(module) == ([print], [], [repr])
    assert [*map(internals.has_hooks, (module, nn.ReLU()))] == [True, False]


def test_a_modules_own_tables_are_found():
    norm = nn.BatchNorm1d(1)
    assert internals.own_parameters(norm)["bias"] is norm.bias
    assert internals.own_buffers(norm)["running_var"] is norm.running_var
    assert internals.own_children(nn.Sequential(norm)) == {"0": norm}
    assert all(hasattr(nn.ConvTranspose1d, name) for name in internals.CONV_METHODS)


def test_a_checkpoint_can_be_given_another_function_to_repeat(monkeypatch):
    seen = []

    def steer(given):
        seen.append((len(given.args), given.kwargs))
        return given._replace(function=lambda x, power: seen.append("repeated") or x**power)

    name, wrap = internals.checkpoint_patch(steer)
    monkeypatch.setattr(torch.utils.checkpoint, name, wrap(getattr(torch.utils.checkpoint, name)))
    x = torch.ones((), requires_grad=True)
    checkpoint(lambda x, power: x**power, x, power=3, use_reentrant=False).backward()
    assert seen == [(1, {"power": 3}), "repeated"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change", [nn.utils.weight_norm, nn.utils.spectral_norm, lambda m: prune.identity(m, "weight")]
)
def test_a_hook_that_computes_a_weight_is_told_from_others(change):
    layer = change(nn.Linear(1, 1))
    layer.register_forward_pre_hook(print)
    hooks = [hook.function for hook in internals.hooks_before(layer)]
    assert list(map(internals.computes_weight, hooks[-2:])) == [True, False]


def test_a_checkpoint_ends_its_second_run_with_a_known_error():
    seen = []

    def square(x):
        try:
            return x * x
        except Exception as error:
            seen.append(isinstance(error, internals.CHECKPOINT_ERRORS))
            raise

    checkpoint(square, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert seen == [True]


def test_feigned_compiling_gives_an_answer_that_works_as_a_bool():
    with internals.as_if_compiling():
        answer = torch.compiler.is_compiling()
        assert [answer | False, False | answer, answer & True, answer == 1] == [True] * 4


def test_a_module_can_take_over_the_running_of_its_hooks():
    module = nn.Module()
    module.register_forward_pre_hook(lambda _, args: args[0] + 1)
    setattr(module, internals.CALL_WITH_HOOKS, lambda number: number)
    assert module(1) == 1
