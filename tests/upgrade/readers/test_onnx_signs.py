import re

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rfpad.upgrade.readers.onnx import read
from tests.support.onnx_models import POOL, model, save, source_of

WEIGHTS = """float zero = {0}, float six = {6}, float minus = {-1}, float two = {2},
    float[4] wide = {1, 1, 1, 2},
    int64[6] pads = {0, 0, 1, 0, 0, 2}, float[3] scales = {1, 1, 2},
    int32 huge = {1073741824},
    int8 lowest = {-128}, int8 middle = {3}, int64[3] flat = {1, 1, -1}, int64[1] last = {2},
    float[1, 1, 2] sums = {1, 2}, float[1, 1, 2] differences = {1, -2}"""

# Each step makes `b` from `a`, which is nonnegative, and `x`, which is anything.
KEEP = [
    *(f"b = {op}(x)" for op in ["Relu", "Sigmoid", "Abs", "Softmax", "Softplus", "HardSigmoid"]),
    *(f"b = {op}(a)" for op in ["Identity", "Dropout", "LeakyRelu", "Elu", "Tanh", "Sqrt"]),
    *(f"b = {op}(a)" for op in ["HardSwish", "Mish", "Softsign", "Celu", "Floor", "Sign"]),
    *(f"b = {op}(a, a)" for op in ["Add", "Mul", "Min", "Sum", "Mean", "Concat<axis=2>"]),
    "t = Tanh(x) b = Exp(t)",
    "b = Clip(x, zero, six)",
    "b = Clip(a, minus)",
    "b = Clip(a, , six)",
    "t = Constant<value_float=0.0>() b = Clip(x, t)",
    "t = Neg(minus) b = Clip(x, t)",
    "b = Max(x, zero)",
    "b = Mul(x, x)",
    "b = Pow(x, two)",
    "b = Div(a, six)",
    "b = PRelu(a, minus)",
    "b = ThresholdedRelu(x)",
    "b = Conv<pads=[1, 1]>(a, sums)",
    "b = Reshape(a, flat)",
    "b = ReduceSum(a, last)",
    "b = Pad(a, pads)",
    "b = Pad(a, pads, six)",
    'b = Pad<mode="edge">(a, pads, minus)',
    'b = Resize<mode="linear">(a, , scales)',
    "t = Unsqueeze(a, last) u = LRN<size=1>(t) b = Squeeze(u, last)",
    "t = Less(a, six) b = Where(t, a, six)",
    "t = Less(x, zero) b = Cast<to=1>(t)",
    "t = Cast<to=11>(a) b = Cast<to=1>(t)",
    "t = Cast<to=2>(x) u = Cast<to=6>(t) b = Cast<to=1>(u)",
    "t = QuantizeLinear(x, two, lowest) b = DequantizeLinear(t, two, lowest)",
    "t = QuantizeLinear(x, two) b = DequantizeLinear(t, two)",
    f"b = {POOL}(a)",
    "b = AveragePool<kernel_shape=[3], pads=[1, 1]>(a)",
    "b = GlobalMaxPool(a)",
    "b = GlobalAveragePool(a)",
]
LOSE = [
    *(f"b = {op}(x)" for op in ["Identity", "LeakyRelu", "Elu", "Tanh", "HardSwish"]),
    *(f"b = {op}(a)" for op in ["Neg", "Log", "LogSoftmax"]),
    *(f"b = {op}(a, minus)" for op in ["Add", "Mul", "Min", "Div"]),
    "b = Sub(a, six)",
    "b = Concat<axis=2>(a, x)",
    "b = Clip(x, minus, six)",
    "b = Clip(x, , six)",
    "b = Clip(a, zero, minus)",
    "b = ThresholdedRelu<alpha=-9.0>(x)",
    "b = Conv<pads=[1, 1]>(a, differences)",
    "b = Pad(a, pads, minus)",
    't = Unsqueeze(a, last) u = Resize<mode="cubic">(t, , wide) b = Squeeze(u, last)',
    "t = Less(a, six) b = Where(t, minus, a)",
    "t = Cast<to=2>(a) u = Cast<to=3>(t) b = Cast<to=1>(u)",
    "t = Cast<to=2>(a) u = Cast<to=3>(t) v = Abs(u) b = Cast<to=1>(v)",
    "t = Cast<to=2>(a) u = Cast<to=6>(t) v = Mul(u, huge) b = Cast<to=1>(v)",
    "t = QuantizeLinear(x, two, middle) b = DequantizeLinear(t, two, middle)",
    "t = Neg(zero) u = Add(a, six) b = Div(u, t)",
]
X = np.float32([[[-3, 128, 0, 0, -0.5, 0, 0, 23, 0.25]]])


def chain(steps):
    """Each step's result is the next one's `a`. A pool on the last one shows what is known."""
    body = ["a0 = Relu(x)"]
    for index, step in enumerate(steps):
        names = {"a": f"a{index}", "b": f"a{index + 1}", **{n: f"{n}{index}" for n in "tuv"}}
        body.append(re.sub(r"\b[abtuv]\b", lambda name, names=names: names[name[0]], step))
    body.append(f"y = Identity(a{len(steps)}) probe = {POOL}(y)")
    return model(" ".join(body), f"float[1, 1, {X.size}] x", weights=WEIGHTS)


def run(proto, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, {"x": x})[0]


@pytest.mark.parametrize("step", KEEP)
def test_these_steps_are_known_to_give_no_negative_cell(tmp_path, step):
    proto = chain([step])
    assert run(proto, X).min() >= 0
    assert read(save(tmp_path, proto)).layers[-1].inputs.nonnegative


@pytest.mark.parametrize("step", LOSE)
def test_these_steps_can_give_a_negative_cell(tmp_path, step):
    proto = chain([step])
    assert run(proto, X).min() < 0
    assert not read(save(tmp_path, proto)).layers[-1].inputs.nonnegative


@pytest.mark.slow
@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    steps=st.lists(st.sampled_from(KEEP + LOSE), min_size=2, max_size=5),
    cells=st.lists(st.floats(-300, 300, width=32), min_size=X.size, max_size=X.size),
)
def test_onnxruntime_bears_out_each_sign_and_size(tmp_path_factory, steps, cells):
    proto = chain(steps)
    inputs = read(save(tmp_path_factory.getbasetemp(), proto)).layers[-1].inputs
    y = run(proto, np.float32([[cells]]))
    assert inputs.sizes == y.shape[2:]
    assert not (inputs.nonnegative and (y < 0).any())


@pytest.mark.parametrize(
    ("attributes", "size", "keeps_sign"),
    [
        ("kernel_shape=[2], pads=[1, 1]", "T", True),
        ("kernel_shape=[2], pads=[2, 0]", 8, False),
        ("kernel_shape=[2], pads=[0, 2]", 8, False),
        ("kernel_shape=[2], pads=[1, 1], dilations=[2]", 8, True),
        ("kernel_shape=[2], pads=[1, 1], dilations=[2]", "T", False),  # steps over one cell
        ("kernel_shape=[1], strides=[2], ceil_mode=1", 7, True),
        ("kernel_shape=[1], strides=[2], ceil_mode=1", 8, False),  # Aidge starts one at cell 8
    ],
)
def test_a_max_of_no_real_cell_loses_the_sign(tmp_path, attributes, size, keeps_sign):
    body = f"r = Relu(x) a = MaxPool<{attributes}>(r) y = {POOL}(a)"
    last = source_of(tmp_path, body, f"float[1, 1, {size}] x").layers[-1]
    assert last.inputs.nonnegative == keeps_sign


@pytest.mark.parametrize(
    ("bounds", "nonnegative"),
    [("min=0.0, max=6.0", True), ("max=6.0", False), ("min=0.0, max=-1.0", False)],
)
def test_an_old_clip_has_its_bounds_in_attributes(tmp_path, bounds, nonnegative):
    (pool,) = source_of(tmp_path, f"a = Clip<{bounds}>(x) y = {POOL}(a)", opset=9).layers
    assert pool.inputs.nonnegative == nonnegative


@pytest.mark.parametrize(("ir", "is_constant"), [(3, True), (4, False)])
def test_a_weight_that_is_an_input_can_be_overridden_from_ir_4(tmp_path, ir, is_constant):
    body, inputs = f"a = Max(x, low) y = {POOL}(a)", "float[1, 1, 8] x, float low"
    (pool,) = source_of(tmp_path, body, inputs, weights="float low = {0}", ir=ir).layers
    assert pool.inputs.nonnegative == is_constant


def test_a_relu_of_another_domain_is_not_a_relu(tmp_path):
    (pool,) = source_of(tmp_path, f"a = custom.Relu(x) y = {POOL}(a)").layers
    assert not pool.inputs.nonnegative


def test_an_unsigned_input_is_nonnegative(tmp_path):
    (pool,) = source_of(tmp_path, f"y = {POOL}(x)", "uint8[1, 1, 8] x").layers
    assert pool.inputs.nonnegative
