import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import rfpad
import rfpad.keras as rk
from tests.support.keras_models import (
    HAS_ADAPTIVE_POOLS,
    assert_close,
    given_if_known,
    masked,
    padded,
    sequence_mask,
)
from tests.support.reference import reference

PADDINGS = ["valid", "same", "same_upper", "same_lower", "same_static", "causal", 1, [(0, 2)]]

STOCK_CALLS = [
    *[(f"Conv{n}D", (4, 3), {"strides": 2, "padding": "same"}) for n in (1, 2, 3)],
    ("Conv1D", (4, 2, 1, "causal"), {"dilation_rate": 2, "activation": "tanh", "use_bias": False}),
    ("Conv2D", (4, (2, 3)), {"dilation_rate": (2, 1), "padding": "SAME"}),
    *[(f"Conv{n}DTranspose", (3, 3, 2, "same"), {}) for n in (1, 2, 3)],
    *[(f"DepthwiseConv{n}D", (3, 2, "same", 2), {}) for n in (1, 2)],
    *[(f"SeparableConv{n}D", (3, 3, 2, "same"), {"depth_multiplier": 2}) for n in (1, 2)],
    *[(f"MaxPooling{n}D", (), {}) for n in (1, 2, 3)],
    *[(f"AveragePooling{n}D", (3, 2, "same"), {}) for n in (1, 2, 3)],
    *[(f"GlobalMaxPooling{n}D", (), {"keepdims": n == 2}) for n in (1, 2, 3)],
    *[(f"GlobalAveragePooling{n}D", (), {"keepdims": n != 2}) for n in (1, 2, 3)],
]


def twins(name, args, kwargs, x, data_format="channels_last"):
    """A stock layer's result, and our layer with its weights. Version 4 pads as Keras does."""
    stock = getattr(keras.layers, name)(*args, **kwargs)
    stock.build(x.shape)
    rng = np.random.default_rng(0)
    stock.set_weights([rng.normal(size=w.shape) for w in stock.weights])
    ours = getattr(rk, name)(*args, **kwargs, data_format=data_format, behavior=4)
    ours.build((x if data_format == "channels_last" else np.moveaxis(x, -1, 1)).shape)
    assert [w.name for w in ours.weights] == [w.name for w in stock.weights]
    ours.set_weights(stock.get_weights())
    return stock(x), ours


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize(("name", "args", "kwargs"), STOCK_CALLS)
def test_a_layer_has_the_arguments_weights_and_results_of_its_stock_twin(
    name, args, kwargs, data_format
):
    rank = int(next(filter(str.isdigit, name)))
    x = np.random.default_rng(1).normal(size=(2, *(6, 5, 4)[:rank], 2)).astype("float32")
    expected, ours = twins(name, args, kwargs, x, data_format)
    if data_format == "channels_first":
        x, expected = np.moveaxis(x, -1, 1), np.moveaxis(expected, -1, 1)
    assert_close(ours(x), expected)
    assert ours(keras.Input(batch_shape=x.shape)).shape == expected.shape
    assert type(ours).from_config(ours.get_config()).get_config() == ours.get_config()


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize("kernel", [1, 2, 3, 4])
def test_a_transposed_conv_has_the_output_sizes_of_keras(kernel, padding):
    x = padded([3], size=3)
    for stride, extra in [(1, None), (2, None), (3, None), (2, 0), (2, 1), (3, 1), (3, 2)]:
        if padding == "same" and extra == 0 and kernel % 2 == 0:
            continue  # TensorFlow refuses the size that Keras asks for
        given = {} if extra is None else {"output_padding": extra}
        given_if_known(keras.layers.Conv1DTranspose, output_padding=bool(given))
        expected, ours = twins("Conv1DTranspose", (2, kernel, stride, padding), given, x)
        assert_close(ours(x), expected)
        assert ours.compute_output_shape(x.shape) == expected.shape


@settings(max_examples=60)
@given(
    op=st.sampled_from(["conv", "conv_transpose", "max_pool", "avg_pool"]),
    kernel=st.integers(1, 4),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    padding=st.sampled_from(PADDINGS),
    lengths=st.lists(st.integers(0, 8), min_size=1, max_size=3),
    behavior=st.integers(1, 5),
)
def test_values_and_masks_are_those_of_the_design(
    op, kernel, stride, dilation, padding, lengths, behavior
):
    x = padded(lengths, size=8, fill=7.0)
    arguments = {"stride": stride, "padding": padding}
    if op.endswith("pool"):
        kind = rk.MaxPooling1D if op == "max_pool" else rk.AveragePooling1D
        layer = kind(kernel, stride, padding, behavior=behavior)
        arguments["kernel"] = kernel
    else:
        kind = rk.Conv1D if op == "conv" else rk.Conv1DTranspose
        layer = kind(3, kernel, stride, padding, dilation_rate=dilation, behavior=behavior)
        layer.build(x.shape)
        arguments |= {"weight": layer.kernel.numpy().T, "dilation": dilation}
        if op == "conv_transpose" and padding == "valid":
            arguments["output_padding"] = max(0, stride - (kernel - 1) * dilation - 1)
    y = layer(masked(x, sequence_mask(lengths, 8)))
    expected, out_lengths = reference(
        op, x.swapaxes(1, 2), behavior=behavior, lengths=lengths, **arguments
    )
    assert_close(y, expected.swapaxes(1, 2))
    np.testing.assert_array_equal(y._keras_mask, sequence_mask(out_lengths, y.shape[1]))


def test_count_include_pad_ceil_mode_and_padding_mode_reach_the_op():
    x = np.array([[[2.0], [4.0], [6.0]]], "float32")
    mean = rk.AveragePooling1D(2, padding=1, count_include_pad=True, behavior=5)
    assert_close(mean(x)[0, :, 0], [1, 5])
    assert_close(rk.MaxPooling1D(2, ceil_mode=True, behavior=5)(x)[0, :, 0], [4, 6])
    conv = rk.Conv1D(1, 3, 1, 1, padding_mode="reflect", kernel_initializer="ones", behavior=5)
    assert_close(type(conv).from_config(conv.get_config())(x)[0, :, 0], [10, 12, 14])


@pytest.mark.parametrize("name", [name for name in rk.__all__ if hasattr(keras.layers, name)])
def test_a_signature_lists_the_stock_arguments_and_defaults_first(name):
    ours, stock = (
        list(inspect.signature(getattr(module, name).__init__).parameters.values())
        for module in (rk, keras.layers)
    )
    assert ours[: len(stock) - 1] == stock[:-1]
    has_behavior = hasattr(getattr(rk, name), "behavior")
    assert ("behavior" in inspect.signature(getattr(rk, name)).parameters) == has_behavior


def test_a_layer_keeps_the_behavior_that_it_was_made_in():
    with rfpad.behavior(2):
        layer = rk.MaxPooling1D(2, padding=1)
    with rfpad.behavior(5):
        assert_close(layer(np.array([[[-1.0], [-2.0]]]))[0, :, 0], [0, 0])
    assert str(layer.behavior) == "rfpad:2"
    with pytest.raises(AttributeError):
        layer.behavior = 5


def test_a_layer_made_with_no_version_warns_where_it_was_made():
    layer = rk.MaxPooling1D(2, padding=1)
    with pytest.warns(rfpad.BehaviorWarning, match="no behavior version is set") as caught:
        layer(padded())
    assert [w.filename for w in caught if w.category is rfpad.BehaviorWarning] == [__file__]
    rk.MaxPooling1D(2)(padded())  # no version changes this one


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"padding": "smae"}, 'Did you mean "same"'), ({"behavior": 99}, "unknown behavior version")],
)
def test_a_bad_argument_fails_where_the_layer_is_made(arguments, message):
    with pytest.raises(ValueError, match=message):
        rk.Conv1D(1, 3, **arguments)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_a_dtype_policy_sets_the_dtypes_of_results_and_gradients(policy):
    def run(dtype):
        ones = {"kernel_initializer": keras.initializers.Constant(0.5)}
        layers = [
            rk.Conv1D(2, 3, 2, "same", dtype=dtype, behavior=5, **ones),
            rk.BatchNormalization(dtype=dtype),
            rk.Conv1DTranspose(2, 3, 2, "same", dtype=dtype, behavior=5, **ones),
            rk.GroupNormalization(1, dtype=dtype),
            rk.AveragePooling1D(2, dtype=dtype, behavior=5),
            *([rk.AdaptiveMaxPooling1D(2, dtype=dtype)] if HAS_ADAPTIVE_POOLS else []),
        ]
        y = masked(padded(fill=np.nan), sequence_mask([9, 4, 7], 10))
        with tf.GradientTape() as tape:
            for layer in layers:
                y = layer(y, training=True)
        return y, tape.gradient(y, layers[0].kernel)

    (y, gradient), (expected, _) = run(policy), run("float32")
    assert y.dtype.name == policy.removeprefix("mixed_")
    assert gradient.dtype.name == ("float64" if policy == "float64" else "float32")
    assert np.isfinite(gradient).all()
    assert_close(tf.cast(y, tf.float32), expected, 0.05)


def test_lora_factors_are_part_of_the_kernel():
    x, layer = padded(), rk.Conv1D(2, 3, lora_rank=1, behavior=5)
    before = layer(x)
    layer.lora_kernel_b.assign(np.ones((1, 2)))
    assert not np.allclose(layer(x), before)
    assert_close(layer(x), tf.nn.conv1d(x, layer.kernel, 1, "VALID"))
