import json

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import helper

import rfpad
from rfpad import engine
from rfpad.histories import NotModelledError, history_named
from rfpad.upgrade.readers.onnx import read
from tests.support import onnx_models
from tests.support.shared import shared

HISTORY = history_named("onnxruntime")
COUNTING = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
SKIPPING = {"kernel_shape": [2], "strides": [3], "auto_pad": "SAME_UPPER"}


def save(folder, node, opset, attributes, shape, weight=None, dtype=onnx.TensorProto.FLOAT):
    weights = [] if weight is None else [onnx.numpy_helper.from_array(np.float32(weight), "w")]
    graph = helper.make_graph(
        [helper.make_node(node, ["x", "w"][: 1 + len(weights)], ["y"], **attributes)],
        "one node",
        [helper.make_tensor_value_info("x", dtype, shape)],
        [helper.make_tensor_value_info("y", dtype, None)],
        weights,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def check(path, old, new):
    return rfpad.check(path, f"onnxruntime:{old}", f"onnxruntime:{new}")


def in_the_runtime(path, x):
    """The installed runtime's output, or None if it raises."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return onnxruntime.InferenceSession(path, options).run(None, {"x": np.float32(x)})[0]
    except Exception:
        return None


def in_the_history(path, release, x, weight):
    """What the history says that a release returns, or None if it says that it raises."""
    behavior, layer = HISTORY.at(release), read(path).layers[0].layer
    if behavior.refusal(layer):
        return None
    weight = None if weight is None else np.float32(weight)
    return engine.compute(behavior.imported(layer, "onnx"), behavior, np.float32(x), weight)[0]


@pytest.fixture
def installed():
    release = onnxruntime.__version__.rpartition(".")[0]
    return release if release in HISTORY.versions else HISTORY.versions[-1]


@pytest.fixture
def recordings(tmp_path):
    def each_saved():
        for line in shared("cases/onnxruntime.jsonl").read_text().splitlines():
            case = json.loads(line)
            arguments = [case[key] for key in ("node", "opset", "attributes")]
            yield case, save(tmp_path, *arguments, np.shape(case["x"]), case.get("weight"))

    return each_saved()


def recorded_at(case, release):
    return case["y"][max(key for key in case["y"] if key <= release)]


def test_the_verdict_on_each_recorded_case_is_right_or_rarely_unknown(recordings):
    verdicts = {True: [], False: []}
    for case, path in recordings:
        for old, new in [("1.16", "1.32"), ("1.20", "1.21"), ("1.24", "1.25"), ("1.28", "1.30")]:
            has_changed = str(recorded_at(case, old)) != str(recorded_at(case, new))
            verdicts[has_changed].append(check(path, old, new).verdict)
    assert set(verdicts[False]) == {"unchanged"}
    assert "unchanged" not in verdicts[True]
    assert verdicts[True].count("changes") >= 0.99 * len(verdicts[True]) > 300


def test_each_recorded_output_is_reproduced_outside_its_empty_windows(recordings):
    unmodelled = 0
    for case, path in recordings:
        for release, recorded in case["y"].items():
            try:
                y = in_the_history(path, release, case["x"], case.get("weight"))
            except NotModelledError:
                unmodelled += 1
                continue
            if recorded is None:
                assert y is None or y.size == 0, case["id"]
                continue
            expected = np.array(recorded, np.float32)
            assert y.shape == expected.shape, case["id"]
            # The windows that the last recording lacks were empty.
            sizes = np.shape(recorded_at(case, "1.29"))
            kept = tuple(slice(size) for size in sizes)
            np.testing.assert_allclose(y[kept], expected[kept], 1e-5, 1e-5, err_msg=case["id"])
    assert unmodelled <= 1


@st.composite
def nodes(draw):
    node = draw(st.sampled_from(["MaxPool", "AveragePool", "Conv", "ConvTranspose"]))
    rank, opset = draw(st.integers(1, 3)), draw(st.sampled_from([13, 19]))

    def per_axis(least, most):
        return draw(st.lists(st.integers(least, most), min_size=rank, max_size=rank))

    kernel = per_axis(1, 4)
    attributes = {"kernel_shape": kernel, "strides": per_axis(1, 7)}
    if auto_pad := draw(st.sampled_from(["", "SAME_UPPER", "SAME_LOWER"])):
        attributes["auto_pad"] = auto_pad
    else:
        attributes["pads"] = [draw(st.integers(0, size - 1)) for size in kernel * 2]
        if opset == 19:
            attributes["dilations"] = per_axis(1, 2)
    if node.endswith("Pool"):
        attributes["ceil_mode"] = draw(st.integers(0, 1))
    if node == "AveragePool":
        attributes["count_include_pad"] = draw(st.integers(0, 1))
    random = np.random.default_rng(0)
    weight = None if node.endswith("Pool") else random.integers(1, 9, (1, 1, *kernel))
    return node, opset, attributes, random.integers(-99, 99, (1, 1, *per_axis(3, 12))), weight


def test_the_history_computes_what_the_installed_runtime_does(tmp_path, installed):
    @settings(max_examples=300, deadline=None, derandomize=True)
    @given(nodes())
    def compare(drawn):
        node, opset, attributes, x, weight = drawn
        path = save(tmp_path, node, opset, attributes, x.shape, weight)
        y = in_the_history(path, installed, x, weight)
        assume(y is None or y.size)
        expected = in_the_runtime(path, x)
        assert (y is None) == (expected is None)
        if y is not None:
            np.testing.assert_allclose(y, expected, 1e-5, 1e-5, strict=True)

    compare()


@pytest.mark.parametrize(("opset", "last_safe"), [(17, "1.28"), (19, "1.20")])
def test_the_opset_decides_which_release_stops_counting_the_overhang(tmp_path, opset, last_safe):
    path = save(tmp_path, "AveragePool", opset, COUNTING, [1, 1, 3])
    assert check(path, "1.16", last_safe).verdict == "unchanged"
    report = check(path, "1.16", "1.32")
    (layer,) = report.layers
    assert (layer.witness["from"], layer.witness["to"]) == ([[[1.5, 1.5]]], [[[1.5, 3]]])
    assert layer.advice.startswith(f"go no further than onnxruntime:{last_safe}, or ")
    assert report.pins == layer.pins == {}
    assert "rfpad snapshot" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("node", "attributes", "size", "pads", "old_output"),
    [("AveragePool", COUNTING, 3, [0, 1], [1.5, 1.5]), ("MaxPool", SKIPPING, 6, [0, 0], [2, 5])],
)
def test_the_advised_edit_keeps_the_result_in_the_installed_runtime(
    tmp_path, node, attributes, size, pads, old_output
):
    (layer,) = check(save(tmp_path, node, 17, attributes, [1, 1, size]), "1.20", "1.32").layers
    assert f"pads={pads}, and neither ceil_mode nor auto_pad" in layer.advice
    edited = {k: v for k, v in attributes.items() if k not in ("ceil_mode", "auto_pad")}
    path = save(tmp_path, node, 17, edited | {"pads": pads}, [1, 1, size])
    assert in_the_runtime(path, [[np.arange(1, size + 1)]]).tolist() == [[old_output]]


def test_a_release_that_raises_is_a_change_at_the_sizes_where_it_does(tmp_path):
    assert check(save(tmp_path, "MaxPool", 17, SKIPPING, [1, 1, 5]), "1.29", "1.30").verdict == (
        "unchanged"
    )
    report = check(save(tmp_path, "MaxPool", 17, SKIPPING, [1, 1, "time"]), "1.29", "1.30")
    witness = report.layers[0].witness
    assert (witness["args"]["x"], witness["from"], witness["to"]) == ([[[1, 2, 3]]], [[[2]]], None)
    assert "negative padding" in witness["to_error"]
    assert "into an error" in str(report)


def test_a_max_of_doubles_does_not_start_to_raise(tmp_path):
    path = save(tmp_path, "MaxPool", 17, SKIPPING, [1, 1, 6], dtype=onnx.TensorProto.DOUBLE)
    assert check(path, "1.29", "1.30").verdict == "unchanged"


@pytest.mark.parametrize(("channels", "verdict"), [(3, "unchanged"), (64, "changes")])
def test_the_blocked_layout_counted_the_overhang_from_1_25_to_1_28(tmp_path, channels, verdict):
    attributes = COUNTING | {"kernel_shape": [2, 2], "strides": [2, 2]}
    path = save(tmp_path, "AveragePool", 19, attributes, [1, channels, 7, 7])
    (layer,) = check(path, "1.26", "1.32").layers
    assert (layer.verdict, "x86" in layer.reason) == (verdict, verdict == "changes")


def test_a_same_conv_with_a_long_stride_starts_a_cell_earlier_from_1_20(tmp_path):
    attributes = {"kernel_shape": [1], "strides": [3], "auto_pad": "SAME_UPPER"}
    path = save(tmp_path, "Conv", 17, attributes, [1, 1, 3], [[[1]]])
    witness = check(path, "1.19", "1.20").layers[0].witness
    assert (witness["args"]["x"], witness["from"], witness["to"]) == (
        [[[1, 2, 3]]],
        [[[2]]],
        [[[1]]],
    )


def test_a_short_input_gains_an_output_in_1_21(tmp_path):
    path = save(tmp_path, "MaxPool", 17, {"kernel_shape": [3], "strides": [2]}, [1, 1, 2])
    witness = check(path, "1.20", "1.21").layers[0].witness
    assert (witness["from"], witness["to"]) == ([[[]]], [[[2]]])


def test_an_open_size_may_be_that_short(tmp_path):
    path = save(tmp_path, "MaxPool", 17, {"kernel_shape": [3], "strides": [2]}, [1, 1, "time"])
    (layer,) = check(path, "1.20", "1.21").layers
    assert (layer.witness["from"], layer.witness["to"]) == ([[[]]], [[[2]]])
    assert layer.advice == "stay on onnxruntime:1.20"
    assert check(path, "1.21", "1.32").verdict == "unchanged"


@pytest.mark.parametrize(("width", "verdict"), [(0, "changes"), (1, "unchanged")])
def test_a_pad_may_keep_an_open_size_from_being_short(tmp_path, width, verdict):
    nodes = "r = Relu(x) a = Pad(r, p) y = MaxPool<kernel_shape=[3], strides=[2]>(a)"
    pads = f"int64[6] p = {{0, 0, {width}, 0, 0, {width}}}"
    model = onnx_models.model(nodes, "float[1, 1, T] x", weights=pads, opset=17, ir=8)
    assert check(onnx_models.save(tmp_path, model), "1.20", "1.32").verdict == verdict


def test_an_open_size_is_unchanged_only_if_each_fixed_size_is(tmp_path):
    moves = [
        ("1.19", "1.20"),
        ("1.20", "1.21"),
        ("1.24", "1.25"),
        ("1.28", "1.29"),
        ("1.29", "1.30"),
    ]

    @settings(max_examples=120, deadline=None, derandomize=True)
    @given(nodes(), st.data())
    def compare(drawn, data):
        node, opset, attributes, x, weight = drawn
        sizes = [data.draw(st.integers(1, 6)) for _ in x.shape[2:]]
        channels = 16 if weight is None and data.draw(st.booleans()) else 1
        path = save(tmp_path, node, opset, attributes, [1, channels, *sizes], weight)
        risky = [move for move in moves if check(path, *move).verdict != "unchanged"]
        path = save(tmp_path, node, opset, attributes, [1, channels, *"ABC"[: len(sizes)]], weight)
        assert [move for move in risky if check(path, *move).verdict == "unchanged"] == []

    compare()


@pytest.mark.parametrize(
    ("header", "refusing", "first", "cause"),
    [
        ({"opset": 22, "ir": 9}, "1.20", "1.21", "opset 22, and it takes at most 21"),
        ({"opset": 19, "ir": 11}, "1.22", "1.23", "IR version 11, and it takes at most 10"),
    ],
)
def test_a_model_that_a_release_refuses_is_not_cleared(tmp_path, header, refusing, first, cause):
    path = onnx_models.save(tmp_path, onnx_models.model(f"y = {onnx_models.POOL}(x)", **header))
    for move in [(refusing, first), (first, refusing), (refusing, refusing)]:
        report = check(path, *move)
        assert (report.verdict, cause in report.doubts[0]) == ("unknown", True)
    assert check(path, first, "1.32").verdict == "unchanged"


def test_the_history_refuses_the_opsets_and_ir_versions_that_the_runtime_does(tmp_path, installed):
    headers = [{"opset": n, "ir": 9} for n in range(17, 31)] + [{"ir": n} for n in range(8, 17)]
    for header in headers:
        model = onnx_models.model(f"y = {onnx_models.POOL}(x)", **header)
        model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
        path = onnx_models.save(tmp_path, model)
        runs = in_the_runtime(path, np.ones((1, 1, 8))) is not None
        if onnxruntime.__version__.startswith(installed):
            assert (check(path, installed, installed).verdict == "unchanged") == runs, header


@pytest.mark.parametrize(("dtype", "verdict"), [("int8", "unknown"), ("uint8", "unchanged")])
def test_a_signed_integer_conv_runs_only_from_1_24(tmp_path, dtype, verdict):
    model = onnx_models.model("y = ConvInteger(x, w)", f"uint8[1, 1, 4] x, {dtype}[1, 1, 2] w")
    assert check(onnx_models.save(tmp_path, model), "1.24", "1.23").verdict == verdict


@pytest.mark.parametrize(
    ("op", "verdict"),
    [
        ("Relu", "unchanged"),
        ("Cast<to=10>", "unchanged"),
        ("Cast<to=8>", "unknown"),
        ("ReduceLogSumExp", "unknown"),
        ("com.microsoft.FastGelu", "unknown"),
    ],
)
def test_an_op_that_was_not_found_steady_is_not_cleared(tmp_path, op, verdict):
    path = onnx_models.save(tmp_path, onnx_models.model(f"a = {onnx_models.POOL}(x) y = {op}(a)"))
    assert check(path, "1.22", "1.32").verdict == verdict
    assert rfpad.check(path, 3, 5).verdict == "unchanged"  # rfpad's versions change no other op


def test_a_node_that_cannot_be_read_is_unknown_even_where_no_flag_differs(tmp_path):
    path = save(tmp_path, "LpPool", 18, {"kernel_shape": [2], "ceil_mode": 1}, [1, 1, 3])
    assert check(path, "1.31", "1.32").verdict == "unknown"
    assert check(path, "1.32", "1.32").verdict == "unchanged"


MAX = "MaxPool<kernel_shape=[3], strides=[2]>"
MEAN = "AveragePool<kernel_shape=[3], pads=[0, 0]>"


# Each "unknown" changed its output between the two real releases, and each "unchanged" did not.
@pytest.mark.parametrize(
    ("nodes", "width", "old", "new", "verdict"),
    [
        (f"a = Pad(x, p) y = {MAX}(a)", 1, "1.31", "1.32", "unknown"),
        (f"a = Pad(x, p) b = Identity(a) y = {MAX}(b)", 1, "1.19", "1.20", "unknown"),
        (f"a = Pad(x, p) y = {MAX}(a)", 1, "1.22", "1.31", "unchanged"),
        (f"r = Relu(x) a = Pad(r, p) y = {MAX}(a)", 1, "1.20", "1.32", "unchanged"),
        (f"r = Relu(x) a = Pad(r, p) y = {MAX}(a)", 3, "1.20", "1.32", "unknown"),
        (f'a = Pad<mode="edge">(x, p) y = {MAX}(a)', 1, "1.20", "1.32", "unchanged"),
        (f"a = Pad(x, p) y = {MEAN}(a)", 1, "1.20", "1.32", "unknown"),
        (f"a = Pad(x, p) y = {MEAN}(a)", 1, "1.18", "1.32", "unchanged"),
        (f"a = Pad(x, p) y = {MEAN}(a)", 0, "1.20", "1.32", "unchanged"),
        (
            "a = Pad(x, p) y = AveragePool<kernel_shape=[3], strides=[3], ceil_mode=1>(a)",
            *(0, "1.28", "1.29", "unknown"),
        ),
    ],
)
def test_a_pool_that_a_pad_may_be_merged_into(tmp_path, nodes, width, old, new, verdict):
    pads = f"int64[6] p = {{0, 0, {width}, 0, 0, {width}}}"
    path = onnx_models.save(tmp_path, onnx_models.model(nodes, weights=pads, opset=17, ir=8))
    (layer,) = check(path, old, new).layers
    assert (layer.verdict, "Pad node" in layer.reason) == (verdict, verdict == "unknown")


def test_an_lp_pool_on_a_short_input_is_unknown(tmp_path):
    path = save(tmp_path, "LpPool", 18, {"kernel_shape": [3], "strides": [2]}, [1, 1, 2])
    assert [layer.verdict for layer in check(path, "1.20", "1.21").layers] == ["unknown"]


def test_the_ops_refuse_the_window_that_old_releases_fill_with_nonsense():
    x = np.ones((1, 1, 2))
    with pytest.raises(NotModelledError, match="nonsense"):
        rfpad.max_pool(x, 1, stride=2, ceil_mode=True, behavior="onnxruntime:1.20")
    assert rfpad.max_pool(x, 1, stride=2, ceil_mode=True, behavior="onnxruntime:1.21").size == 1
