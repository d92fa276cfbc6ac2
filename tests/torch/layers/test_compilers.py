import asyncio
import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import rfpad
import rfpad.torch as rt
from rfpad_torch.modes import HAS_OLD_COMPILER

NEGATIVE = torch.tensor([[[-1.0, -2.0]]])
ZEROS_WIN, PADDING_LOSES = [[[0, 0]]], [[[-1, -2]]]
# The first sizes differ from all others in sight, or the compiler would take them to be tied.
SHAPES = [(7, 40), (4, 41), (5, 53), (3, 66), (6, 35)]
DYNAMIC = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
whole_graphs = pytest.mark.skipif(HAS_OLD_COMPILER, reason="one graph needs torch 2.13")


class FrontEnd(nn.Module):
    """Every kind of layer, with paddings that are fixed, follow the batch, or follow a length."""

    def __init__(self, behavior):
        super().__init__()
        torch.manual_seed(0)
        with rfpad.behavior(behavior):
            self.layers = nn.ModuleList(
                [
                    rt.Conv1d(2, 4, 4, 2, "same", padding_mode="reflect"),
                    rt.MaxPool1d(3, 2, 1, ceil_mode=True),
                    rt.ConvTranspose1d(4, 2, 3, 2, "causal"),
                    rt.AvgPool1d(4, 3, "same_upper"),
                ]
            )
            self.pools = nn.ModuleList([rt.GlobalMaxPool(), rt.GlobalAvgPool()])

    def forward(self, x, lengths=None):
        if lengths is None:
            for layer in self.layers:
                x = layer(x)
            return x, *[pool(x) for pool in self.pools]
        for layer in self.layers:
            x, lengths = layer(x, lengths)
        return x, *[pool(x, lengths)[0] for pool in self.pools], lengths


def batch(count, size, ragged=True):
    generator = torch.Generator().manual_seed(size)
    x = torch.randn(count, 2, size, generator=generator)
    lengths = torch.randint(1, size + 1, (count,), generator=generator)
    return (x, lengths) if ragged else (x,)


def with_gradients(run, model, inputs):
    outputs = run(*inputs)
    loss = sum(y.square().sum() for y in outputs[:3])
    return outputs, torch.autograd.grad(loss, list(model.parameters()))


def compiled(function, graphs=None, **options):
    def backend(graph, _):
        if graphs is not None:
            graphs.append(graph)
        return graph

    return torch.compile(function, fullgraph=True, backend=backend, **options)


def padded_max(x, behavior=None):
    return rfpad.max_pool(x, 2, padding=1, behavior=behavior)


@pytest.fixture(autouse=True)
def _nothing_is_compiled():
    torch.compiler.reset()


@pytest.mark.parametrize(("version", "ragged"), [(1, False), (5, True)])
@whole_graphs
def test_compiled_layers_give_eager_results_and_gradients_from_one_graph(version, ragged):
    model = FrontEnd(version)
    run = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    run(*batch(*SHAPES[0], ragged))
    for shape in SHAPES:
        inputs = batch(*shape, ragged)
        with torch.compiler.set_stance("fail_on_recompile"):
            got = with_gradients(run, model, inputs)
        torch.testing.assert_close(got, with_gradients(model, model, inputs))


@whole_graphs
def test_inductor_gives_eager_results():
    conv = rt.Conv1d(2, 2, 4, 2, "same_upper", behavior=5).requires_grad_(False)
    run = torch.compile(conv, fullgraph=True, dynamic=True)
    for shape in SHAPES[:3]:
        torch.testing.assert_close(run(*batch(*shape)), conv(*batch(*shape)))


@whole_graphs
def test_a_compiled_layer_follows_a_checkpoint_and_its_attributes():
    with rfpad.behavior(5):
        pool = rt.MaxPool1d(2, padding=1)
    run = compiled(pool)
    assert run(NEGATIVE).tolist() == PADDING_LOSES
    with pytest.warns(rfpad.BehaviorWarning):
        pool.load_state_dict(rt.MaxPool1d(2, behavior=2).state_dict())
    assert run(NEGATIVE).tolist() == ZEROS_WIN
    pool.padding = 0
    assert run(NEGATIVE).tolist() == [[[-1]]]


@whole_graphs
def test_the_options_of_torch_nn_compile():
    stock = nn.ModuleList(
        [
            nn.MaxPool2d(2, return_indices=True),
            nn.AvgPool2d(2, divisor_override=1),
            nn.ConvTranspose2d(2, 2, 3, 2, 1),
        ]
    )

    def run(layers, x):
        return layers[2](layers[0](x)[0] + layers[1](x), x.shape)

    ours, traced = rt.convert(copy.deepcopy(stock)), compiled(run, dynamic=True)
    for size in (8, 10):
        x = torch.randn(3, 2, size, size + 4)
        torch.testing.assert_close(traced(ours, x), run(stock, x))


@pytest.mark.parametrize("ragged", [False, True])
@whole_graphs
def test_every_bare_op_compiles_to_one_graph(ragged):
    weight = torch.randn(2, 2, 3)

    def ops(x, lengths=None):
        return [
            rfpad.conv(x, weight, stride=2, padding="same", lengths=lengths),
            rfpad.conv_transpose(x, weight, stride=2, padding=[(1, 0)], lengths=lengths),
            rfpad.max_pool(x, 3, padding="SAME_lower", dilation=2, lengths=lengths),
            rfpad.avg_pool(x, 3, stride=2, padding=1, dilation=2, lengths=lengths),
            rfpad.global_max_pool(x, lengths=lengths),
            rfpad.global_avg_pool(x, lengths=lengths),
        ]

    graphs = []
    run = compiled(ops, graphs, dynamic=True)
    rfpad.set_behavior_version(4)
    for shape in SHAPES:
        torch.testing.assert_close(run(*batch(*shape, ragged)), ops(*batch(*shape, ragged)))
    assert len(graphs) == 1


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (2, 3),
        ("rfpad:5,pool_ignore_pad=false", "3"),
        ("aidge:0.7", "aidge:0.8"),
        (rfpad.current_behavior().at(2), rfpad.current_behavior().at(3)),
    ],
)
@whole_graphs
def test_a_compiled_op_takes_a_behavior_in_any_spelling(old, new, dynamic):
    run = compiled(padded_max, dynamic=dynamic)
    got = [run(NEGATIVE, each).tolist() for each in (old, new, old)]
    assert got == [ZEROS_WIN, PADDING_LOSES, ZEROS_WIN]


@whole_graphs
def test_a_compiled_op_follows_the_environment_the_process_and_the_scope(monkeypatch):
    run = compiled(padded_max)
    assert run(NEGATIVE).tolist() == ZEROS_WIN
    monkeypatch.setenv("RFPAD_BEHAVIOR", "3")
    assert run(NEGATIVE).tolist() == PADDING_LOSES
    monkeypatch.setenv("RFPAD_BEHAVIOR", "2")
    assert run(NEGATIVE).tolist() == ZEROS_WIN
    monkeypatch.setenv("RFPAD_BEHAVIOR", "4")
    assert run(NEGATIVE).tolist() == PADDING_LOSES
    monkeypatch.delenv("RFPAD_BEHAVIOR")
    assert run(NEGATIVE).tolist() == ZEROS_WIN
    rfpad.set_behavior_version(5)
    assert run(NEGATIVE).tolist() == PADDING_LOSES
    with rfpad.behavior(pool_ignore_pad=False):
        assert run(NEGATIVE).tolist() == ZEROS_WIN
    assert run(NEGATIVE).tolist() == PADDING_LOSES


@whole_graphs
def test_entering_the_same_scope_again_compiles_nothing():
    graphs = []
    run = compiled(padded_max, graphs)
    for version in (2, 3) * 3:
        with rfpad.behavior(version):
            run(NEGATIVE)
    assert len(graphs) == 2


@whole_graphs
def test_a_compiled_op_keeps_the_scopes_of_tasks_apart():
    run = compiled(padded_max)

    async def task(version):
        with rfpad.behavior(version):
            await asyncio.sleep(0)
            return run(NEGATIVE).tolist()

    async def both():
        return await asyncio.gather(task(2), task(3))

    assert asyncio.run(both()) == [ZEROS_WIN, PADDING_LOSES]


@whole_graphs
def test_a_scope_inside_compiled_code_holds_but_breaks_the_graph():
    def scoped(x):
        with rfpad.behavior(2):
            inner = padded_max(x)
            with rfpad.behavior(pool_ignore_pad=True):
                innermost = padded_max(x)
        return inner, innermost, padded_max(x)

    rfpad.set_behavior_version(5)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="ContextVar"):
        compiled(scoped)(NEGATIVE)
    run = torch.compile(scoped, backend="eager")
    for _ in range(2):
        assert [y.tolist() for y in run(NEGATIVE)] == [ZEROS_WIN, PADDING_LOSES, PADDING_LOSES]
    assert rfpad.current_behavior().version == 5


@whole_graphs
@pytest.mark.parametrize("version", [1, 5])
@pytest.mark.parametrize("tracer", ["compile", "export", "onnx"])
def test_traced_code_refuses_a_length_that_does_not_fit(tracer, version):
    layer, x, good = (
        rt.MaxPool1d(1, behavior=version).eval(),
        torch.ones(2, 1, 2),
        torch.tensor([0, 2]),
    )
    if tracer == "onnx":
        run = torch.onnx.export(layer, (x, good), dynamo=True, verbose=False)
    else:
        run = (
            compiled(layer)
            if tracer == "compile"
            else torch.export.export(layer, (x, good)).module()
        )
    assert run(x, good)[1].tolist() == [0, 2]
    for bad in (-1, 3):
        with pytest.raises(Exception, match=r"above the size|out of data bounds"):
            run(x, torch.tensor([bad, 2]))


@whole_graphs
def test_compiled_code_refuses_lengths_while_no_version_is_chosen():
    for run in (rt.MaxPool1d(1), lambda x, n: rfpad.max_pool(x, 1, lengths=n)):
        with pytest.raises(Exception, match="no behavior version is set"):
            compiled(run)(torch.ones(2, 1, 2), torch.tensor([1, 2]))


def test_a_converted_model_compiles_to_one_graph_on_any_release():
    stock = nn.Sequential(
        nn.Conv1d(2, 2, 3, 2, 1),
        nn.MaxPool1d(3, 2, 1),
        nn.ConvTranspose1d(2, 2, 3, 2),
        nn.AvgPool1d(2, ceil_mode=True),
    )
    run = compiled(rt.convert(copy.deepcopy(stock)))
    for shape in SHAPES[:2]:
        torch.testing.assert_close(run(*batch(*shape, False)), stock(*batch(*shape, False)))


@pytest.fixture
def old_compiler(monkeypatch):
    monkeypatch.setattr("rfpad_torch.modes.HAS_OLD_COMPILER", True)


@pytest.mark.parametrize("ragged", [False, True])
def test_an_old_compiler_runs_the_engine_outside_the_graph(old_compiler, ragged):
    model = FrontEnd(5)
    run = torch.compile(model, backend="eager")
    for shape in SHAPES[:2]:
        inputs = batch(*shape, ragged)
        got = with_gradients(run, model, inputs)
        torch.testing.assert_close(got, with_gradients(model, model, inputs))


def test_under_an_old_compiler_an_op_follows_the_scope(old_compiler):
    run = torch.compile(padded_max, backend="eager")
    for version, expected in [(2, ZEROS_WIN), (3, PADDING_LOSES)] * 6:
        with rfpad.behavior(version):
            assert run(NEGATIVE).tolist() == expected


def test_an_old_compiler_says_which_release_makes_one_graph(old_compiler):
    for function in padded_max, rt.Conv1d(1, 1, 3, 2, "same_upper", behavior=5):
        with pytest.raises(Exception, match=r"rfpad needs torch 2\.13"):
            compiled(function)(NEGATIVE)


@pytest.mark.parametrize(
    ("version", "ragged", "strict"),
    [pytest.param(1, False, True, marks=whole_graphs), (5, True, False)],
)
def test_an_exported_model_runs_at_other_sizes(version, ragged, strict):
    model, example = FrontEnd(version), batch(*SHAPES[0], ragged)
    program = torch.export.export(
        model, example, dynamic_shapes=DYNAMIC[: len(example)], strict=strict
    )
    for shape in SHAPES:
        inputs = batch(*shape, ragged)
        torch.testing.assert_close(program.module()(*inputs), model(*inputs))


@pytest.mark.parametrize("count_include_pad", [False, True])
def test_an_exported_mean_with_ceil_mode_runs_at_every_remainder(count_include_pad):
    stock = nn.AvgPool1d(2, 3, 1, True, count_include_pad)
    ours = rt.convert(copy.deepcopy(stock))
    program = torch.export.export(
        ours, batch(7, 40, False), dynamic_shapes=DYNAMIC[:1], strict=False
    )
    for size in (20, 21, 22):
        inputs = batch(3, size, False)
        torch.testing.assert_close(program.module()(*inputs), stock(*inputs))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning:torch")
def test_onnxruntime_runs_an_output_padding_as_wide_as_the_stride():
    import onnxruntime

    layer = rt.ConvTranspose1d(2, 2, 3, 1, 1, output_padding=1, dilation=2, behavior=5).eval()
    (x,) = batch(3, 9, False)
    exported = torch.onnx.export(layer, (x,), dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    (y,) = session.run(None, {"input": x.numpy()})
    np.testing.assert_allclose(y, layer(x).detach().numpy(), atol=1e-5)


def test_an_exported_output_size_follows_the_input():
    class Restore(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.ConvTranspose1d(2, 2, 3, 2, 1)

        def forward(self, x):
            return self.up(x[..., ::2], output_size=x.size())

    stock = Restore()
    ours = rt.convert(copy.deepcopy(stock))
    program = torch.export.export(
        ours, batch(7, 40, False), dynamic_shapes=DYNAMIC[:1], strict=False
    )
    for size in (20, 21):
        inputs = batch(3, size, False)
        torch.testing.assert_close(program.module()(*inputs), stock(*inputs))


def test_an_exported_op_keeps_the_behavior_that_it_traced():
    class Pool(nn.Module):
        def forward(self, x):
            return padded_max(x)

    with rfpad.behavior(2):
        program = torch.export.export(Pool(), (NEGATIVE,), strict=False)
    with rfpad.behavior(5):
        assert program.module()(NEGATIVE).tolist() == ZEROS_WIN


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning:torch")
@pytest.mark.parametrize(("version", "ragged"), [(1, False), (5, True)])
def test_onnxruntime_gives_the_same_results_at_other_sizes(version, ragged):
    import onnxruntime

    model, example = FrontEnd(version).eval(), batch(*SHAPES[0], ragged)
    exported = torch.onnx.export(
        model, example, dynamic_shapes=DYNAMIC[: len(example)], dynamo=True, verbose=False
    )
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    for shape in [*SHAPES, (1, 17)]:
        inputs = batch(*shape, ragged)
        feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
        for got, expected in zip(session.run(None, feed), model(*inputs), strict=True):
            np.testing.assert_allclose(got, expected.detach().numpy(), atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript_traces_a_model_and_refuses_to_script_it():
    model = FrontEnd(5)
    traced = torch.jit.trace(model, batch(*SHAPES[0]))
    for shape in SHAPES:
        torch.testing.assert_close(traced(*batch(*shape)), model(*batch(*shape)))
    with pytest.raises(TypeError, match="cannot compile rfpad's layers"):
        torch.jit.script(model)


def test_fx_keeps_a_layer_whole():
    model = FrontEnd(5)
    traced = torch.fx.symbolic_trace(model)
    assert sum(node.op == "call_module" for node in traced.graph.nodes) == 6
    torch.testing.assert_close(traced(*batch(3, 20)), model(*batch(3, 20)))


def test_fx_refuses_a_layer_whose_hook_would_run_twice():
    model = FrontEnd(5)
    model.pools[0].register_forward_hook(lambda module, inputs, y: (2 * y[0], y[1]))
    with pytest.raises(torch.fx.proxy.TraceError, match="is_leaf_module"):
        torch.fx.symbolic_trace(model)


@pytest.mark.parametrize("ragged", [False, True])
def test_autocast_computes_in_its_dtype_and_trains_in_the_weights(ragged):
    model, inputs = FrontEnd(5), batch(3, 40, ragged)
    expected, expected_gradients = with_gradients(model, model, inputs)
    run = torch.autocast("cpu", torch.bfloat16)(model)
    got, gradients = with_gradients(run, model, inputs)
    assert [y.dtype for y in got[:3]] == [torch.bfloat16] * 3
    # bfloat16 has 8 bits, and four layers round.
    torch.testing.assert_close(got, expected, check_dtype=False, rtol=0, atol=0.02)
    for gradient, exact in zip(gradients, expected_gradients, strict=True):
        assert gradient.dtype == torch.float32
        assert (gradient - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_layer_keeps_its_behavior(reentrant):
    x = NEGATIVE.clone().requires_grad_()
    with rfpad.behavior(3):
        y = checkpoint(rt.MaxPool1d(2, padding=1), x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.tolist() == [[[1, 1]]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_bare_op_is_recomputed_under_the_behavior_of_its_forward_pass(reentrant):
    def squared_mean(x):
        return rfpad.avg_pool(x, 2, padding=1) ** 2

    x = torch.tensor([[[1.0, 2.0]]], requires_grad=True)
    rfpad.set_behavior_version(2)
    with rfpad.behavior(3):
        y = checkpoint(squared_mean, x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.tolist() == [[[2, 4]]]  # version 2 halves each mean, and gives 0.5 and 1
