import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import rfpad.upgrade.readers.onnx
from behavior_versions import ConfigError
from rfpad.core.layer import describe
from rfpad.core.source import Inputs, Unreadable
from rfpad.upgrade.readers.onnx import read
from tests.support.onnx_models import POOL, function, model, save, source_of

WITH_WEIGHT = "float[1, 1, 8] x, float[1, 1, 3] w"
WITH_SWITCH = "float[1, 1, 8] x, bool c"


@pytest.fixture
def layers(tmp_path):
    return lambda *args, **kwargs: source_of(tmp_path, *args, **kwargs).layers


@pytest.mark.parametrize(
    ("node", "op", "arguments"),
    [
        ("MaxPool<kernel_shape=[3]>(x)", "max_pool", {}),
        ("MaxPool<kernel_shape=[3], ceil_mode=1>(x)", "max_pool", {"ceil_mode": True}),
        ("AveragePool<kernel_shape=[3]>(x)", "avg_pool", {"count_include_pad": None}),
        (
            "AveragePool<kernel_shape=[3], count_include_pad=0>(x)",
            "avg_pool",
            {"count_include_pad": False},
        ),
        (
            "AveragePool<kernel_shape=[3], count_include_pad=1>(x)",
            "avg_pool",
            {"count_include_pad": True},
        ),
        ('Conv<auto_pad="SAME_UPPER">(x, w)', "conv", {"padding": "same_upper"}),
        ('Conv<auto_pad="SAME_LOWER">(x, w)', "conv", {"padding": "same_lower"}),
        ('Conv<auto_pad="VALID", dilations=[2]>(x, w)', "conv", {"dilation": 2}),
        ("ConvInteger<strides=[2]>(x, w)", "conv", {"stride": 2}),
        ("QLinearConv(x, x, x, w, x, x, x, x)", "conv", {}),
        (
            "ConvTranspose<strides=[2], output_padding=[1]>(x, w)",
            "conv_transpose",
            {"stride": 2, "output_padding": 1},
        ),
        ("GlobalMaxPool(x)", "global_max_pool", {}),
        ("GlobalAveragePool(x)", "global_avg_pool", {}),
    ],
)
def test_absent_attributes_take_onnxs_defaults(layers, node, op, arguments):
    (found,) = layers(f"y = {node}", WITH_WEIGHT)
    assert found.layer._replace(onnx=None) == describe(
        op, 1, **{"kernel": 3, "stride": 1, **arguments}
    )
    assert found.inputs == Inputs((8,))


def test_pads_list_all_beginnings_and_then_all_ends(layers):
    (found,) = layers("y = MaxPool<kernel_shape=[5, 5], pads=[1, 2, 3, 4]>(x)", "float[1,1,T,9] x")
    assert found.layer.padding == ((1, 3), (2, 4))
    assert found.inputs.sizes == (None, 9)


@pytest.mark.parametrize(
    "attributes",
    [
        "output_shape=[16]",
        'output_shape=[14], auto_pad="SAME_UPPER"',
        'auto_pad="SAME_LOWER", output_padding=[1]',
        'auto_pad="SAME_UPPER", output_padding=[1]',
    ],
)
def test_a_transposed_conv_is_cropped_as_onnxruntime_crops_it(tmp_path, attributes):
    proto = model(f"y = ConvTranspose<strides=[2], {attributes}>(x, w)", WITH_WEIGHT)
    (found,) = read(save(tmp_path, proto)).layers
    x, w = np.arange(1, 9, dtype=np.float32), np.float32([1, 10, 100])
    spread = np.zeros(15 + found.layer.output_padding[0])
    spread[::2] = x
    full = np.convolve(spread, w)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (y,) = session.run(None, {"x": x[None, None], "w": w[None, None]})
    ((before, after),) = found.layer.padding
    assert y.ravel().tolist() == full[before : len(full) - after].tolist()


def test_names_are_the_nodes_or_their_outputs_and_never_repeat(layers):
    found = layers(f"[pool] a = {POOL}(x) [pool] b = {POOL}(a) y = {POOL}(b)")
    assert [each.name for each in found] == ["pool", "pool#2", "y"]


def test_a_stale_shape_in_the_file_is_not_believed(layers):
    (found,) = layers(f"a = Relu(x) y = {POOL}(a)", "float[1, 1, T] x", weights="float[1, 1, 8] a")
    assert found.inputs.sizes == (None,)


def test_a_node_whose_inference_fails_gives_any_size(layers):
    (found,) = layers(f"a = Add(x, w) y = {POOL}(a)", WITH_WEIGHT)
    assert found.inputs.sizes == (None,)


def test_sizes_pass_through_computed_shapes(layers):
    body = f"s = Shape(x) t = Mul(s, k) a = Resize(x, , , t) y = {POOL}(a)"
    (found,) = layers(body, weights="int64[3] k = {1, 1, 2}")
    assert found.inputs.sizes == (16,)


def test_an_unknown_batch_size_does_not_hide_the_other_sizes(layers):
    body = f"""s = Shape(x) n = Gather(s, first) t = Gather(s, last) u = Mul(t, last)
               m = Mul(n, last) target = Concat<axis=0>(n, m, u) a = Reshape(x, target)
               y = {POOL}(a)"""
    weights = "int64[1] first = {0}, int64[1] last = {2}"
    assert layers(body, "float[N, C, 8] x", weights=weights)[0].inputs.sizes == (16,)
    assert layers(body, "float[N, C, T] x", weights=weights)[0].inputs.sizes == (None,)


@pytest.mark.parametrize(("axis", "size"), [(1, 8), (2, None), (-1, None)])
def test_a_slice_with_unknown_bounds_hides_the_size_of_its_own_axis(layers, axis, size):
    body, inputs = f"a = Slice(x, n, n, axes) y = {POOL}(a)", "float[1, 4, 8] x, int64[1] n"
    assert layers(body, inputs, weights=f"int64[1] axes = {{{axis}}}")[0].inputs.sizes == (size,)


def test_a_size_on_which_toolkits_disagree_is_any_size(layers):
    # On 5 cells a fourth window would start in the padding: Aidge keeps it, and ONNX does not.
    body = "a = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(x)"
    body += f" y = {POOL}(a)"
    assert layers(body, "float[1, 1, 5] x")[1].inputs.sizes == (None,)
    assert layers(body, "float[1, 1, 6] x")[1].inputs.sizes == (4,)


def test_a_model_is_read_without_its_external_weights(tmp_path):
    proto = model(f"a = Conv(x, w) y = {POOL}(a)")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, 1, 3), "f"), "w"))
    path = tmp_path / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "weights").unlink()
    conv, pool = read(path).layers
    assert (conv.layer.kernel, pool.inputs.sizes) == ((3,), (6,))


def test_branches_see_outer_values_and_hand_on_what_both_give(layers):
    then = f"t () => (a) {{ a = {POOL}(r) }}"
    body = "r = Relu(x) i = If(c) <then_branch = {}, else_branch = e () => (b) {{ b = {} }}>"
    for other, expected in [
        ("Abs(x)", Inputs((8,), nonnegative=True)),
        ("Concat<axis=2>(r, x)", Inputs((None,))),
    ]:
        inner, outer = layers(f"{body.format(then, other)} y = {POOL}(i)", WITH_SWITCH)
        assert (inner.inputs, outer.inputs) == (Inputs((8,), nonnegative=True), expected)


def test_what_a_loop_carries_has_no_known_sign_or_size(layers):
    # The carried value shadows the outer one of the same name.
    step = f"step (int64 i, bool k, float[1, 1, 8] r) => (k, n) {{ p = {POOL}(r) n = Neg(p) }}"
    found = layers(f"r = Relu(x) l = Loop(, c, r) <body = {step}> y = {POOL}(l)", WITH_SWITCH)
    assert [each.inputs for each in found] == [Inputs((None,))] * 2


def test_each_call_of_a_function_has_its_own_attributes_and_inputs(layers):
    inner = function(
        "Inner <k: ints = [3], p> (a) => (b)",
        "[pool] b = MaxPool<kernel_shape: ints = @k, pads: ints = @p>(a)",
    )
    outer = function("Outer <q> (a) => (b)", "[inner] b = local.Inner<p: ints = @q>(a)")
    body = """[one] a = local.Inner<k=[2]>(x) r = Relu(a)
              [two] b = local.Outer<q=[1, 1]>(r) [three] y = local.Outer(b)"""
    found = layers(body, functions=inner + outer)
    assert [(each.name, each.layer.kernel, each.layer.padding, each.inputs) for each in found] == [
        ("one/pool", (2,), ((0, 0),), Inputs((8,))),
        ("two/inner/pool", (3,), ((1, 1),), Inputs((7,), nonnegative=True)),
        ("three/inner/pool", (3,), ((0, 0),), Inputs((7,), nonnegative=True)),
    ]


def test_a_function_that_calls_itself_is_refused(layers):
    with pytest.raises(ConfigError, match="calls itself"):
        layers("y = local.F(x)", functions=function("F (a) => (b)", "b = local.F(a)"))


def test_functions_that_double_at_each_level_are_refused(layers):
    functions = "".join(
        function(f"F{n} (a) => (c)", f"b = local.F{n + 1}(a) c = local.F{n + 1}(b)")
        for n in range(50)
    )
    with pytest.raises(ConfigError, match="limit of 250000 nodes"):
        layers("y = local.F0(x)", functions=functions)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = LpPool<kernel_shape=[3], pads=[1, 1]>(x)", "LpPool"),
        ("y = com.microsoft.FusedConv(x, x)", "com.microsoft.FusedConv"),
        ("y = com.microsoft.NhwcMaxPool(x)", "NhwcMaxPool"),
        ("y = custom.MaxPool<kernel_shape=[3]>(x)", "custom.MaxPool"),
        ("y = custom.Shrink<kernel_size=[3]>(x)", "may be a conv or a pool"),
        ("y = com.microsoft.Snpe(x)", "may be a conv or a pool"),
        ("y = ATen(x)", "may be a conv or a pool"),
        ("y = DeformConv(x, x, x)", "DeformConv"),
        (f"a, y = {POOL}(x)", "indices"),
        ("y = Conv(x, x)", "kernel_shape"),
        ("y = MaxPool<kernel_shape=[1, 1, 1, 1]>(x)", "4 spatial axes"),
        ("y = MaxPool<kernel_shape=[3], padding=[1, 1]>(x)", '"padding"'),
        ('y = MaxPool<kernel_shape=[3], pads=[1, 1], auto_pad="VALID">(x)', "both"),
        ("y = ConvTranspose<kernel_shape=[3], output_shape=[9]>(x, x)", "unknown size"),
    ],
)
def test_what_cannot_be_understood_is_listed_with_the_reason(layers, body, reason):
    (found,) = layers(body, "float[1, 1, T] x")
    assert isinstance(found.layer, Unreadable)
    assert reason in found.layer.reason


def test_indices_that_nothing_reads_do_not_matter(layers):
    assert layers(f"y, i = {POOL}(x)")[0].layer.padding == ((1, 1),)


@pytest.mark.parametrize("op", ["UnfoldTensor", "CompiledByANewProvider"])
def test_an_op_of_the_runtime_is_trusted_only_if_it_is_known_to_be_harmless(tmp_path, op):
    (doubt,) = source_of(tmp_path, f"y = com.microsoft.{op}(x)").doubts
    assert f'"com.microsoft.{op}"' in doubt


def test_an_unknown_op_is_a_doubt_and_a_documented_one_is_not(tmp_path):
    (doubt,) = source_of(tmp_path, "y = custom.Block(x)").doubts
    assert '"custom.Block"' in doubt
    assert source_of(tmp_path, "y = com.microsoft.FastGelu(x)").doubts == ()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("kernel_shape=[0]", "kernel_shape is 0"),
        ("kernel_shape=[-3]", "kernel_shape is -3"),
        ("kernel_shape=[3], strides=[0]", "strides is 0"),
        ("kernel_shape=[3], strides=[1, 1]", "strides has 2 values"),
        ("kernel_shape=[3], dilations=[-1]", "dilations is -1"),
        ("kernel_shape=[3], pads=[-1, 0]", "pads is -1"),
        ("kernel_shape=[3], pads=[1]", "pads has 1 values"),
        ("kernel_shape=[3], ceil_mode=2", "ceil_mode is 2"),
        ('kernel_shape=[3], auto_pad="SAME"', 'auto_pad is "SAME"'),
        ("kernel_shape=[3.0]", "kernel_shape has the type FLOATS"),
        ("kernel_shape=[99999]", "kernel_shape is past the checker's limit"),
        ("kernel_shape=[3], kernel_shape=[2]", '"kernel_shape" is given twice'),
        ("strides=[1]", "kernel_shape is missing"),
    ],
)
def test_a_bad_attribute_is_named_with_its_file_and_node(layers, attributes, message):
    with pytest.raises(ConfigError, match=f'model.onnx: node "pool": {message}'):
        layers(f"[pool] y = MaxPool<{attributes}>(x)")


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    proto = model(f"y = {POOL}(x)")
    del proto.opset_import[1:]
    path = save(tmp_path, proto)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ConfigError, match=r"model\.onnx: is (empty|not a whole ONNX model)"):
            read(path)


def test_a_file_that_is_no_model_is_refused(tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(ConfigError, match="No such file"):
        read(path)
    with pytest.raises(ConfigError, match="not a regular file"):
        read(tmp_path)
    path.write_text("behavior_version = 1\n")
    with pytest.raises(ConfigError, match="another format"):
        read(path)


def test_without_onnx_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ConfigError, match=r"rfpad\[onnx\]"):
        rfpad.upgrade.readers.onnx.read(tmp_path / "model.onnx")


def test_importing_the_reader_does_not_import_onnx():
    code = "import sys, rfpad.upgrade.readers.onnx; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
