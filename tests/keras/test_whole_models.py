"""A converted model gives each sequence what the stock model gives it alone, or raises."""

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import rfpad.keras as rk
from rfpad.keras.ragged import one_by_one
from tests.support.keras_models import LENGTHS, alone, assert_close, padded, sequence_mask

FILL = 50.0


class Scale(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="random_normal")

    def call(self, x):
        return tf.nn.gelu(x * self.gain) + 1


class Centre(layers.Layer):
    """Claims to support masks, and does not."""

    def __init__(self):
        super().__init__()
        self.supports_masking = True

    def call(self, x):
        return x - tf.reduce_mean(x, 1, keepdims=True)


class MaskedMean(layers.Layer):
    def call(self, x, mask=None):
        weights = tf.ones_like(x[..., :1]) if mask is None else tf.cast(mask, x.dtype)[..., None]
        return tf.reduce_sum(x * weights, 1, keepdims=True) / tf.reduce_sum(weights, 1, True)

    def compute_mask(self, inputs, mask=None):
        return None


class Residual(layers.Layer):
    def __init__(self, between=tf.nn.relu):
        super().__init__()
        self.between = between
        self.first, self.second = (layers.Conv1D(4, 3, padding="same") for _ in range(2))
        self.norm = layers.BatchNormalization()

    def call(self, x):
        return x + self.second(self.between(self.norm(self.first(x)) + 1))


class OwnConv(layers.Dense):
    def call(self, x):
        return tf.nn.conv1d(x, tf.stack([self.kernel.value] * 3), 2, "SAME")

    def compute_output_shape(self, shape):
        return (shape[0], None, self.units)


def excite(x, merge):
    gate = layers.Dense(4, activation="sigmoid")(layers.GlobalAveragePooling1D()(x))
    return merge(x, layers.Reshape((1, 4))(gate))


def function(code, channels=4):
    return layers.Lambda(code, output_shape=(None, channels))


def branches(x):
    return [layers.Conv1D(4, kernel, 2, "same")(x) for kernel in (1, 3)]


BATCHED = {
    "Multiply": lambda x: excite(x, lambda *both: layers.Multiply()(both)),
    "operator": lambda x: excite(x, lambda a, b: b * a + 1),
    "Add": lambda x: layers.Add()(branches(x)),
    "Maximum": lambda x: layers.Maximum()(branches(x)),
    "sum of branches": lambda x: ops.add(*branches(x)),
    "Concatenate": lambda x: layers.Concatenate()(branches(x)),
    "Bidirectional": lambda x: layers.Bidirectional(layers.LSTM(2, return_sequences=True))(x),
    "GRU with state": lambda x: layers.GRU(4, return_sequences=True)(
        x, initial_state=layers.GRU(4, go_backwards=True)(x)
    ),
    "MultiHeadAttention": lambda x: x + layers.MultiHeadAttention(2, 2)(x, x),
    "GroupQueryAttention": lambda x: layers.GroupQueryAttention(2, 2, 1)(x, x),
    "Attention": lambda x: layers.Attention()([x, x]),
    "AdditiveAttention": lambda x: layers.AdditiveAttention()([x, x, x]),
    "TimeDistributed": lambda x: layers.TimeDistributed(layers.Dense(3))(x),
    "LayerNormalization": lambda x: layers.LayerNormalization()(x),
    "Softmax": lambda x: layers.Softmax()(x),
    "EinsumDense": lambda x: layers.EinsumDense("btc,cd->btd", (None, 3), bias_axes="d")(x),
    "noise": lambda x: layers.GaussianNoise(1)(layers.Dropout(0.5)(x)),
    "Reshape": lambda x: layers.Reshape((-1, 4))(layers.Reshape((-1, 2, 2))(x)),
    "Permute": lambda x: layers.Permute((2, 1))(layers.Permute((2, 1))(x) * 2),
    "channel slices": lambda x: ops.concatenate([x[..., :2], ops.sigmoid(x[:, :, 2:])], -1),
    "Masking again": lambda x: layers.Masking(FILL)(x + 1),
    "Lambda": lambda x: function(lambda x: tf.exp(x) / tf.reduce_sum(x * x + 1, -1, True))(x),
    "matmul": lambda x: ops.matmul(x, np.float32(np.arange(8).reshape(4, 2))),
    "rows": lambda x: function(
        lambda x: tf.reshape(tf.nn.softmax(tf.reshape(x, [-1, 4])), tf.shape(x))
    )(x),
    "custom": lambda x: Scale()(x),
    "block": lambda x: Residual()(x),
    "nested": lambda x: keras.Sequential([Scale(), Residual(), layers.Dense(2)])(x),
}
ONE_BY_ONE = {
    "mean": lambda x: x - ops.mean(x, 1, keepdims=True),
    "mean of the batch": lambda x: function(lambda x: x - tf.reduce_mean(x))(x),
    "flip": lambda x: ops.flip(x, 1),
    "every other": lambda x: x[:, ::2],
    "last": lambda x: x * x[:, -1:],
    "pad": lambda x: ops.pad(x, [(0, 0), (1, 2), (0, 0)], "symmetric"),
    "Concatenate in time": lambda x: layers.Concatenate(1)([x, x * 2]),
    "Softmax in time": lambda x: layers.Softmax(1)(x),
    "LayerNormalization in time": lambda x: layers.UnitNormalization(axis=1)(x),
    "Dot": lambda x: layers.Dot((2, 1))([layers.Dot(2)([x, x]), x]),
    "backwards": lambda x: layers.GRU(2, go_backwards=True, return_sequences=True)(x),
    "scores": lambda x: ops.matmul(layers.Attention()([x, x], return_attention_scores=True)[1], x),
    "size": lambda x: function(lambda x: x / tf.cast(tf.shape(x)[1], x.dtype))(x),
    "positions": lambda x: function(
        lambda x: x + tf.range(tf.shape(x)[1], 0, -1, dtype=x.dtype)[:, None]
    )(x),
    "false claim": lambda x: Centre()(x),
    "masked mean": lambda x: x * MaskedMean()(x),
    "subclass": lambda x: OwnConv(3, use_bias=False)(x),
    "block with a mean": lambda x: Residual(lambda x: x - tf.reduce_max(x, 1, True))(x),
    "activation": lambda x: layers.Conv1D(2, 1, activation=lambda x: tf.nn.softmax(x, 1))(x),
}


def around(middle):
    """A masked model that reads padding unless its mask survives `middle`."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, 2))
    x = layers.Conv1D(4, 3, padding="same", bias_initializer="ones")(layers.Masking(FILL)(inputs))
    x = layers.Conv1D(3, 4, 2, "same", bias_initializer="ones")(middle(x))
    return keras.Model(inputs, layers.GlobalAveragePooling1D()(x))


@pytest.fixture
def fallbacks(monkeypatch):
    """The reasons for which layers ran on each sequence alone."""
    reasons, run = [], one_by_one.run
    monkeypatch.setattr(one_by_one, "run", lambda *given: reasons.append(given[1]) or run(*given))
    return reasons


def assert_alone_everywhere(model, x, expected):
    assert_close(model(x), expected)
    assert_close(model.predict(x, verbose=0), expected)
    spec = tf.TensorSpec([None] * (x.ndim - 1) + [x.shape[-1]], x.dtype)
    assert_close(tf.function(model, input_signature=[spec])(x), expected)


@pytest.mark.parametrize("name", [*BATCHED, *ONE_BY_ONE])
def test_a_sequence_gets_its_result_alone(name, fallbacks):
    model, x = around((BATCHED | ONE_BY_ONE)[name]), padded(fill=FILL)
    expected = alone(without_masks(model), x)
    assert_alone_everywhere(rk.convert(model), x, expected)
    is_faulty = name in ("Attention", "AdditiveAttention") and keras.__version__.startswith("3.8.")
    assert bool(fallbacks) == (name in ONE_BY_ONE or is_faulty), fallbacks


def without_masks(model):
    """A function that runs the stock model with no mask at all, as the reference."""

    def run(x):
        makers = [layer for layer in model.layers if type(layer) is layers.Masking]
        for layer in makers:
            layer.call, layer.supports_masking = tf.identity, False
        try:
            return model(x)
        finally:
            for layer in makers:
                del layer.call
                layer.supports_masking = True

    return run


@pytest.mark.parametrize("name", ["Multiply", "Bidirectional", "custom", "mean", "subclass"])
def test_fit_takes_the_step_of_the_sequences_alone(name):
    model, x = around((BATCHED | ONE_BY_ONE)[name]), padded(fill=FILL)
    with tf.GradientTape() as tape:
        rows = [without_masks(model)(x[i : i + 1, :n]) for i, n in enumerate(LENGTHS)]
        loss = tf.reduce_mean(tf.square(tf.concat(rows, 0) - 1))
    weights = model.trainable_weights
    expected = [w - 0.1 * g for w, g in zip(weights, tape.gradient(loss, weights), strict=True)]
    rk.convert(model).compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(x, np.ones((3, 3)), verbose=0)
    for weight, value in zip(weights, expected, strict=True):
        assert_close(weight.numpy(), value)


class Subclassed(keras.Model):
    def __init__(self, head="layer", **kwargs):
        super().__init__(**kwargs)
        self.head = head
        self.masking, self.conv = layers.Masking(FILL), layers.Conv1D(4, 3, 2, "same")
        self.block, self.pool = Residual(), layers.GlobalAveragePooling1D()

    def call(self, x, training=None):
        if self.head == "late":
            return tf.reduce_mean(self.conv(self.masking(x * 1)), 1)
        y = tf.tanh(self.block(self.conv(self.masking(x * 1 if self.head == "scaled" else x)) + 1))
        if self.head == "bypass":
            return self.pool(y) + tf.reduce_mean(x, [1, 2])[:, None]
        return tf.reduce_mean(y, 1) if self.head == "op" else self.pool(y)

    def get_config(self):
        return {"head": self.head}


@pytest.mark.parametrize("head", ["layer", "scaled", "op", "bypass"])
def test_a_subclassed_model_is_followed_between_its_layers(head, fallbacks):
    model, x = Subclassed(head), padded(fill=FILL)
    expected = alone(model, x)
    assert_alone_everywhere(rk.convert(model), x, expected)
    assert bool(fallbacks) == (head in ("op", "bypass"))


def test_a_model_that_is_converted_before_it_is_built_is_followed():
    model, x = rk.convert(Subclassed()), padded(fill=FILL)
    assert_close(model(x), alone(model, x))


def test_a_changed_attribute_is_proved_again():
    model, x = rk.convert(Subclassed()), padded(fill=FILL)
    model(x)
    model.head = "op"
    assert_close(model(x), alone(model, x))


def test_batch_statistics_in_a_subclassed_model_come_from_real_cells():
    found = []
    for size in (9, 14):
        keras.utils.set_random_seed(0)
        model, x = rk.convert(Subclassed()), padded(size=14, fill=FILL)[:, :size]
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(x, np.ones((3, 4)), epochs=2, shuffle=False, verbose=0)
        found.append(np.concatenate([np.ravel(w) for w in model.get_weights()]))
    assert_close(*found)
    assert np.any(model.block.norm.moving_mean.numpy() != 0)


def test_a_mask_that_the_model_makes_from_lengths_covers_its_input():
    class FromLengths(keras.Model):
        def __init__(self):
            super().__init__()
            self.gru = layers.GRU(2, return_sequences=True)

        def call(self, inputs):
            x, n = inputs
            return tf.reduce_mean(self.gru(x, mask=tf.sequence_mask(n, tf.shape(x)[1])), 1)

    model, x = FromLengths(), padded(fill=FILL)
    expected = np.concatenate(
        [model([x[i : i + 1, :n], np.array([n])]) for i, n in enumerate(LENGTHS)]
    )
    assert_close(rk.convert(model)([x, np.array(LENGTHS)]), expected)
    assert_close(model.predict([x, np.array(LENGTHS)], verbose=0), expected)


def test_an_input_is_ragged_on_the_branch_that_goes_past_its_masking_layer():
    inputs, x = keras.Input((None, 2)), padded(fill=FILL)
    parts = [layers.GlobalMaxPooling1D()(each) for each in (layers.Masking(FILL)(inputs), inputs)]
    model = keras.Model(inputs, layers.Concatenate()(parts))
    expected = alone(model, x)
    assert_alone_everywhere(rk.convert(model), x, expected)


def test_python_code_that_reads_the_size_is_right_eagerly_and_refused_in_a_graph():
    model, x = around(function(lambda x: x / x.shape[1])), padded(fill=FILL)
    expected = alone(model, x)
    assert_close(rk.convert(model)(x), expected)
    with pytest.raises(ValueError, match=r"keras\.ops\.shape"):
        model.predict(x, verbose=0)


def test_tokens_that_are_padded_in_front_keep_working():
    inputs = keras.Input((None,), dtype="int32")
    x = layers.LSTM(2, return_sequences=True)(layers.Embedding(9, 3, mask_zero=True)(inputs))
    model = keras.Model(inputs, layers.GRU(2)(Scale()(Centre()(x))))
    tokens = np.array([[0, 0, 3, 4], [1, 2, 3, 4], [0, 5, 6, 7]], "int32")
    expected = np.concatenate([model(row[row > 0][None]) for row in tokens])
    assert_close(rk.convert(model)(tokens), expected)
    assert_close(model.predict(tokens, verbose=0), expected)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.filterwarnings("ignore::rfpad.BehaviorWarning")
def test_images_are_resized_at_their_own_size(data_format):
    first = data_format == "channels_first"
    stack = [
        layers.Rescaling(2.0, 1.0),
        layers.UpSampling2D(2, data_format, "bilinear"),
        layers.Resizing(3, 3, data_format=data_format),
    ]
    model = keras.Sequential([keras.Input((2, None, None) if first else (None, None, 2)), *stack])
    x, sizes = padded(size=6, channels=10, fill=FILL).reshape(3, 6, 5, 2), [(6, 2), (4, 5), (1, 3)]
    rows = [x[i : i + 1, :h, :w] for i, (h, w) in enumerate(sizes)]
    x, *rows = (np.moveaxis(each, -1, 1) if first else each for each in (x, *rows))
    expected = np.concatenate([model(row) for row in rows])
    heights, widths = zip(*sizes, strict=True)
    mask = sequence_mask(heights, 6)[:, :, None] & sequence_mask(widths, 5)[:, None]
    assert_close(rk.convert(model)(x, mask=mask), expected)
    assert_close(tf.function(lambda x, mask: model(x, mask=mask))(x, mask), expected)


@pytest.mark.parametrize("name", ["Multiply", "operator", "mean"])
def test_a_saved_model_keeps_the_promise(name, tmp_path):
    model, x = around((BATCHED | ONE_BY_ONE)[name]), padded(fill=FILL)
    expected = alone(without_masks(model), x)
    rk.convert(model).save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), expected)
    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(tmp_path / "exported")
    assert_close(exported.serve(x), expected)


def test_a_copy_of_a_subclassed_model_is_converted_too():
    model, x = Subclassed(), padded(fill=FILL)
    expected = alone(model, x)
    with keras.saving.custom_object_scope({"Subclassed": Subclassed}):
        clone = copy.deepcopy(rk.convert(model))
    assert isinstance(clone, Subclassed)
    assert_close(clone(x), expected)


def test_the_mask_survives_mixed_precision():
    def middle(x):
        return layers.Dense(4, dtype="float32")(layers.Activation("relu", dtype="float64")(x) + 1)

    model, x = around(middle), padded(fill=FILL)
    expected = alone(without_masks(model), x)
    assert_close(rk.convert(model)(x), expected)


def test_a_layer_for_one_fixed_length_is_refused():
    stack = [layers.Masking(FILL), layers.Flatten(), layers.Dense(1, name="head")]
    model = rk.convert(keras.Sequential([keras.Input((10, 2)), *stack]))
    with pytest.raises(ValueError, match=r'"head".*pool instead of flattening'):
        model(padded(fill=FILL))
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
        model.predict(padded(fill=FILL), verbose=0)


def test_what_cannot_run_per_sequence_is_refused_with_the_reason():
    x = padded(fill=FILL)
    with pytest.raises(ValueError, match=r"op Mean.*updates .*moving_mean"):
        rk.convert(Subclassed("op"))(x, training=True)
    with pytest.raises(ValueError, match="mask arises inside"):
        rk.convert(Subclassed("late"))(x)
    with pytest.raises(ValueError, match="jit_compile=False"):
        tf.function(rk.convert(around(ONE_BY_ONE["mean"])), jit_compile=True)(x)


def test_an_activity_regularizer_sees_no_padding():
    dense = layers.Dense(1, kernel_initializer="zeros", bias_initializer="ones")
    dense.activity_regularizer = keras.regularizers.L1(1.0)
    model = rk.convert(keras.Sequential([layers.Masking(FILL), dense]))
    model(padded([4], fill=FILL))
    assert_close(model.losses, [4])
