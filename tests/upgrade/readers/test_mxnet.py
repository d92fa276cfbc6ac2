import json

import pytest

import rfpad
from behavior_versions import ConfigError
from rfpad.core.layer import describe
from rfpad.core.source import Inputs, Unreadable
from rfpad.upgrade.readers.mxnet import is_symbol_file, read

RELU = ("Activation", {"act_type": "relu"})
POOL = ("Pooling", {"kernel": "(3, 3)", "pad": "(1, 1)"})


def symbol(*steps, key="attrs", version=10901):
    """A chain. A step is an op, its attributes, and the nodes that it reads beside the last."""
    nodes = [{"op": "null", "name": "data", "inputs": []}]
    for index, (op, attributes, *others) in enumerate(steps):
        inputs = [[each, 0, 0] for each in (index, *others)]
        nodes.append({"op": op, "name": f"n{index + 1}", key: attributes, "inputs": inputs})
    saved_by = {"attrs": {"mxnet_version": ["int", version]}} if version else {}
    return {"nodes": nodes, "arg_nodes": [0], "heads": [[len(steps), 0, 0]], **saved_by}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="net.json"):
        text = content if isinstance(content, str) else json.dumps(content, indent=2)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


@pytest.mark.parametrize("key", ["param", "attr", "attrs"])
@pytest.mark.parametrize(
    ("op", "attributes", "expected"),
    [
        ("Pooling", {}, describe("max_pool", 2, kernel=[3, 2], stride=1)),
        (
            "Pooling_v1",
            {"pool_type": "avg", "pooling_convention": "full", "stride": "[2,2]", "pad": "()"},
            describe("avg_pool", 2, kernel=[3, 2], stride=2, padding=[(0, 1), (0, 1)]),
        ),
        (
            "Pooling",
            {"pool_type": "avg", "count_include_pad": "False", "layout": "NHWC", "pad": "(1L, 0L)"},
            describe(
                "avg_pool", 2, kernel=[3, 2], stride=1, padding=[1, 0], count_include_pad=False
            ),
        ),
        (
            "Pooling",
            {"global_pool": "1", "kernel": "()", "pad": "(1,)"},
            describe("global_max_pool", 1, padding=1),
        ),
        ("Pooling", {"global_pool": "true", "kernel": "(1,1,1)"}, describe("global_max_pool", 3)),
        (
            "Convolution",
            {"kernel": "5", "dilate": "(2,)", "num_group": "4"},
            describe("conv", 1, kernel=5, dilation=2, groups=4),
        ),
        (
            "Deconvolution",
            {"stride": "(2,2)", "adj": "(1,0)", "target_shape": "(0,0)"},
            describe("conv_transpose", 2, kernel=[3, 2], stride=2, output_padding=[1, 0]),
        ),
    ],
)
def test_attributes_are_read_in_every_spelling(saved, key, op, attributes, expected):
    (found,) = read(saved(symbol((op, {"kernel": "(3, 2)", **attributes}), key=key))).layers
    assert (found.layer, found.inputs) == (expected, Inputs((None,) * expected.rank))


@pytest.mark.parametrize(
    ("version", "behavior", "note"),
    [
        (10000, "mxnet:1.0", ""),
        (10201, "mxnet:1.2", ""),
        (10901, "mxnet:1.9", ""),
        (1100, "mxnet:1.0", "saved by MXNet 0.11"),
        (None, "mxnet:1.0", "names no MXNet version"),
        (20000, "mxnet:1.9", "saved by MXNet 2.0"),
    ],
)
def test_the_behavior_is_the_release_that_saved_the_file(saved, version, behavior, note):
    source = read(saved(symbol(POOL, version=version)))
    assert str(source.behavior) == behavior
    assert [note in each for each in source.notes] == [True] * bool(note)
    assert bool(source.doubts) == (version == 20000)


def test_a_layer_has_the_line_where_its_node_starts(saved):
    assert read(saved(symbol(POOL))).layers[0].line == 8


@pytest.mark.parametrize(
    ("step", "nonnegative"),
    [
        (("Reshape", {}), True),
        (POOL, True),
        (("Concat", {}, 1), True),
        (("broadcast_mul", {}, 1), True),
        (("clip", {"a_min": "-1", "a_max": "6"}), True),
        (("Concat", {}, 0), False),
        (("broadcast_mul", {}, 0), False),
        (("clip", {"a_min": "-2", "a_max": "-1"}), False),
        (("_mul_scalar", {"scalar": "-1"}), False),
        (("Cast", {"dtype": "int8"}), False),
        (("LeakyReLU", {}), False),
        (("BatchNorm", {}), False),
        (("Convolution", {"kernel": "(1, 1)"}), False),
        (("Pooling", {"kernel": "(2, 2)", "pad": "(2, 2)"}), False),
        (("Pooling", {"global_pool": "True", "pad": "(1, 1)"}), False),
    ],
)
def test_a_relus_sign_passes_through_some_ops_only(saved, step, nonnegative):
    assert read(saved(symbol(RELU, step, POOL))).layers[-1].inputs.nonnegative == nonnegative


@pytest.mark.parametrize(
    ("op", "attributes", "reason"),
    [
        ("Pooling", {"kernel": "(2,)", "pool_type": "sum"}, '"sum"'),
        ("Pooling", {"global_pool": "True", "pool_type": "lp"}, '"lp"'),
        ("Pooling", {"kernel": "(2,)", "pooling_convention": "same"}, '"same"'),
        ("Pooling_v1", POOL[1], "lets padding win"),
        ("Deconvolution", {"kernel": "(2,)", "target_shape": "(8,)"}, "target_shape"),
        ("_contrib_quantized_pooling", {}, "_contrib_quantized_pooling"),
        ("Custom", {"op_type": "my_pool"}, "my_pool"),
    ],
)
def test_what_cannot_be_understood_is_listed_with_the_reason(saved, op, attributes, reason):
    (found,) = read(saved(symbol((op, attributes)))).layers
    assert isinstance(found.layer, Unreadable)
    assert reason in found.layer.reason


def test_a_custom_op_is_a_doubt(saved):
    (doubt,) = read(saved(symbol(("Custom", {"op_type": "proposal"})))).doubts
    assert '"Custom proposal"' in doubt


@pytest.mark.parametrize(
    ("op", "is_trusted"),
    [
        ("_CachedOpThreadSafe", False),
        ("_custom_subgraph_op", False),
        ("my_library_op", False),
        ("_PlusScalar", True),
        ("broadcast_greater_equal", True),
        ("_contrib_box_nms", True),
    ],
)
def test_only_ops_that_are_known_to_be_harmless_are_trusted(saved, op, is_trusted):
    assert (read(saved(symbol((op, {})))).doubts == ()) is is_trusted


DILATED = {"kernel": "(2, 2)", "stride": "(2, 2)", "dilate": "(2, 2)"}
FULL = {"kernel": "(2, 2)", "stride": "(3, 3)", "pooling_convention": "full"}


@pytest.mark.parametrize(
    ("op", "attributes", "old", "new", "verdict"),
    [
        ("Deconvolution", DILATED, "1.6", "1.7", "unknown"),
        ("Deconvolution", DILATED, "1.7", "1.7", "unchanged"),
        ("Deconvolution", DILATED | {"stride": "(1, 1)"}, "1.0", "1.9", "unchanged"),
        ("Deconvolution", DILATED | {"target_shape": "(8, 8)"}, "1.6", "1.7", "unknown"),
        ("Pooling", FULL | {"pool_type": "avg"}, "1.2", "1.4", "unknown"),
        ("Pooling", FULL | {"pool_type": "avg"}, "1.3", "1.9", "unchanged"),
        ("Pooling", FULL | {"pool_type": "sum"}, "1.2", "1.4", "unknown"),
        ("Pooling_v1", FULL, "1.5", "1.6", "unknown"),
        ("Pooling", {"kernel": "(2,)", "pad": "(2,)"}, "1.6", "1.7", "unknown"),
        ("Pooling", {"kernel": "(2,)", "pad": "(2,)"}, "1.3", "1.6", "unchanged"),
    ],
)
def test_a_change_that_has_no_flag_is_not_called_unchanged(
    saved, op, attributes, old, new, verdict
):
    path = saved(symbol((op, attributes)))
    assert rfpad.check(path, f"mxnet:{old}", f"mxnet:{new}").verdict == verdict


@pytest.mark.parametrize("op", ["_foreach", "_sg_mkldnn_conv"])
def test_subgraphs_are_read_with_nothing_assumed_of_their_inputs(saved, op):
    graph = symbol(RELU, (op, {}), POOL)
    graph["nodes"][2]["subgraphs"] = [symbol(POOL)]
    found = read(saved(graph)).layers
    assert [(each.name, each.inputs.nonnegative) for each in found] == [
        ("n1", False),
        ("n3", False),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"(3, 3)"', '"(0, 3)"', ':12: node "n1": kernel is 0'),
        ('"(3, 3)"', '"(3, x)"', ':12: node "n1": kernel is "(3, x)"'),
        ('"(3, 3)"', '"(3, 99999)"', ':12: node "n1": kernel is past the checker\'s limit'),
        ('"(3, 3)"', "[3, 3]", ':12: "kernel" is [3, 3]. Use a string'),
        ('"kernel"', '"kernal"', ':8: node "n1": kernel is missing'),
        ('"pad": "(1, 1)"', '"stride": "(-1, 1)"', ':13: node "n1": stride is -1'),
        ('"(1, 1)"', '"(1, 1, 1)"', ':13: node "n1": pad has 3 values'),
        ('"pad"', '"kernel"', ':13: "kernel" is given twice'),
        ('"pad"', '"pool_type"', ':13: node "n1": pool_type "(1, 1)" is unknown'),
        ('"inputs": []', '"inputs": [[1, 0]]', ':6: node "data": inputs holds [1, 0]'),
        ('"op": "null"', '"op": 7', ':4: "op" is 7'),
        ('"nodes"', '"knots"', ':1: "nodes" is missing'),
        ("10901", '"1.9"', '"mxnet_version" is'),
    ],
)
def test_bad_input_is_named_with_its_line(saved, old, new, message):
    path = saved(json.dumps(symbol(POOL), indent=2).replace(old, new))
    with pytest.raises(ConfigError, match=r"net\.json:") as error:
        read(path)
    assert message in str(error.value)


def test_a_file_that_is_cut_anywhere_is_refused(saved):
    whole = json.dumps(symbol(POOL))
    for length in range(len(whole)):
        path = saved(whole[:length], "net-symbol.json")
        assert is_symbol_file(path)
        with pytest.raises(ConfigError, match=r"is empty|not valid JSON"):
            read(path)


def test_a_symbol_file_is_told_from_a_config_by_its_content(saved, tmp_path):
    whole = json.dumps(symbol(POOL))
    for text in (whole, whole[:80], "\ufeff" + json.dumps(symbol(POOL), sort_keys=True)):
        assert is_symbol_file(saved(text))
    assert not is_symbol_file(saved({"behavior_version": 1}, "odd-symbol.json"))
    assert not is_symbol_file(saved({"nodes": ["gpu1", "gpu2"], "heads": 8}))
    assert not is_symbol_file(tmp_path)
    assert not is_symbol_file(tmp_path / "absent.json")


@pytest.mark.parametrize(
    ("before", "verdict"), [("Flatten", "unchanged"), ("relu", "unknown"), ("sort", "unknown")]
)
def test_only_ops_that_stayed_the_same_in_each_release_are_cleared(saved, before, verdict):
    pool = ("Pooling", {"kernel": "(2, 2)", "pool_type": "max"})
    path = saved(symbol(pool, (before, {}), ("SoftmaxOutput", {})))
    assert rfpad.check(path, "mxnet:1.6", "mxnet:1.7").verdict == verdict
