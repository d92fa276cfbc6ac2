"""Each private API of Keras or TensorFlow that rfpad uses still does what rfpad needs."""

import inspect
import re
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from rfpad.keras import private
from rfpad_tensorflow import internals
from tests.support.shared import ROOT

X = np.float32([[[1], [0]]])


def test_a_mask_travels_in_an_attribute():
    y = layers.Masking()(X)
    assert private.attached_mask(y).numpy().tolist() == [[True, False]]
    private.attach_mask(y, tf.constant([[False, True]]))
    assert layers.GlobalAveragePooling1D()(y).numpy().item() == 0


def test_a_layer_sets_its_masks_in_one_method():
    layer, calls = layers.Identity(), []
    vars(layer)[private.MASK_SETTER] = lambda *given: calls.append(len(given))
    layer(layers.Masking()(X))
    assert calls == [3]


def test_the_layers_and_nodes_of_a_model_can_be_listed():
    dense = layers.Dense(1)
    model = keras.Sequential([keras.Input((1,)), dense])
    assert dense in private.sublayers(model)
    graph = private.graph_model(model)
    assert isinstance(graph, private.FUNCTIONAL)
    (_, _, (x,)), (layer, (given,), (y,)) = private.nodes(graph)
    assert [layer, given, y] == [dense, x, graph.outputs[0]]
    assert private.graph_model(dense) is None


def test_the_keyword_arguments_of_a_node_can_be_replaced():
    inputs = keras.Input((2, 1))
    mean = layers.GlobalAveragePooling1D()(inputs, mask=keras.ops.any(inputs > 0, -1))
    model = keras.Model(inputs, mean)
    assert model(X).numpy().item() == 1
    private.edit_keyword_arguments(model, lambda _, given: {} if "mask" in given else given)
    assert model(X).numpy().item() == 0.5
    assert len(private.nodes(model)) == 2


def test_a_layer_whose_class_has_changed_is_given_a_mask():
    class Counter(layers.Flatten):
        def call(self, inputs, mask=None):
            return tf.math.count_nonzero(mask)

    layer = layers.Flatten()
    object.__setattr__(layer, "__class__", Counter)
    private.refresh_call_signature(layer)
    layer.supports_masking = True
    assert layer(layers.Masking()(X)) == 1


class Scaled(keras.Model):
    factor = 1.0

    @tf.function
    def call(self, x):
        return x * self.factor


def test_the_traces_of_a_model_can_be_dropped():
    model = Scaled()
    model.extra = tf.function(lambda: tf.constant(model.factor))
    for model.factor in (1.0, 2.0):
        private.forget_traces(model)
        assert model.predict(X, verbose=0).max() == model.extra() == model.factor


def test_the_body_of_a_traced_method_can_run_inline():
    model = Scaled()
    body = private.inlined(model, inspect.getattr_static(Scaled, "call"))
    for model.factor in (1.0, 2.0):
        assert np.max(body(tf.constant(X))) == model.factor


class Probe(layers.Layer):
    def __init__(self, ask):
        super().__init__()
        vars(self).update(ask=ask, answers=[])

    def call(self, x, training=None):
        self.answers.append(self.ask())
        return x


def test_shape_inference_can_be_told_from_a_real_call():
    probe = Probe(private.infers_shapes)
    probe(keras.Input((1,)))
    probe(X)
    assert (probe.answers[0], probe.answers[-1]) == (True, False)


def test_a_layer_inherits_training_from_a_record():
    probe = Probe(lambda: private.inherited_arguments().get("training"))
    probe(X, training=True)
    assert probe.answers[-1] is True


@pytest.mark.parametrize("xla", [False, True])
def test_a_graph_for_xla_can_be_recognized(xla):
    assert tf.function(lambda: tf.constant(private.compiles_with_xla()), jit_compile=xla)() == xla


def test_a_scratch_graph_records_ops():
    with private.scratch_graph() as graph:
        tf.exp(tf.compat.v1.placeholder(tf.float32))
    assert [op.type for op in graph.get_operations()] == ["Placeholder", "Exp"]


def test_random_state_can_be_found():
    assert private.is_random_state(keras.random.SeedGenerator(0).state)
    before = private.global_random_state().numpy().tolist()
    keras.random.normal([1])
    assert private.global_random_state().numpy().tolist() != before


def test_a_cast_of_an_input_can_be_made_to_keep_its_mask():
    layer = layers.Identity(dtype="float64")
    private.keep_masks_in_casts(layer)
    assert private.attached_mask(layer(layers.Masking()(X))) is not None


def test_batch_normalization_takes_its_statistics_from_one_method():
    layer = layers.BatchNormalization(epsilon=0.0)
    vars(layer)[private.MOMENTS] = lambda inputs, mask: (tf.constant([-1.0]), tf.constant([4.0]))
    assert layer(X, training=True).numpy().ravel().tolist() == [1, 0.5]


def test_an_open_tape_can_be_noticed():
    assert not internals.is_recording_gradients()
    with tf.GradientTape():
        assert internals.is_recording_gradients()


def test_no_other_module_reaches_into_keras_or_tensorflow():
    files = [*(ROOT / "rfpad").rglob("*.py"), *(ROOT / "backends").rglob("*.py")]
    reaches = re.compile(r"(from|import) (keras\.src|tensorflow\.python)|__internal__|\._keras_")
    found = {path.name for path in files if reaches.search(path.read_text())}
    # Snapshots work on any backend of Keras, so they repeat what `infers_shapes` does.
    assert found - {"in_keras.py"} == {"private.py", "internals.py"}


IMPORT = """
import sys, keras, tensorflow as tf

def state():
    modules = [m for name, m in list(sys.modules.items()) if name in names]
    owners = [*modules, *(c for m in modules for c in vars(m).values() if isinstance(c, type))]
    return {(id(o), key): id(value) for o in owners for key, value in vars(o).items()
            if callable(value) and not isinstance(value, type(sys))}

names = {name for name in sys.modules if name.startswith(("keras.src", "tensorflow.python.ops"))}
before = state()
import rfpad.keras, rfpad_tensorflow
assert state() == before
assert all(name.startswith("rfpad>") for name in keras.saving.get_custom_objects())
# This raises once TensorFlow's runtime has started.
tf.config.threading.set_inter_op_parallelism_threads(3)
"""


def test_importing_rfpad_changes_nothing_in_keras_or_tensorflow():
    done = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
