import keras
import numpy as np
import pytest
import tensorflow as tf

import rfpad
import rfpad.keras as rk


def network(layers=rk, **given):
    parts = [layers.Conv1D(1, 3, **given), layers.MaxPooling1D(2, padding="same", **given)]
    return keras.Sequential([keras.Input((None, 1)), *parts])


@pytest.mark.parametrize("how", ["eager", "in a graph", "asynchronous"])
def test_a_checkpoint_of_another_behavior_is_refused(tmp_path, how):
    model, path = network(behavior=2), str(tmp_path / "a")
    saver = tf.train.Checkpoint(model=model)
    if how == "in a graph":
        tf.function(lambda: saver.write(path))()
    else:
        saver.write(path, tf.train.CheckpointOptions(enable_async=how == "asynchronous"))
        saver.sync()
    with pytest.raises(rfpad.ConfigError, match="saved under rfpad:2"):
        tf.train.Checkpoint(model=network(behavior=5)).read(path)
    twin = network(behavior=2)
    tf.train.Checkpoint(model=twin).read(path).expect_partial().assert_existing_objects_matched()
    np.testing.assert_array_equal(twin.weights[0], model.weights[0])


def test_a_checkpoint_without_a_behavior_loads_whole(tmp_path):
    stock, model = network(keras.layers), network(behavior=5)
    path = tf.train.Checkpoint(model=stock).write(str(tmp_path / "a"))
    tf.train.Checkpoint(model=model).read(path).assert_consumed()
    np.testing.assert_array_equal(stock.weights[0], model.weights[0])


def test_a_saved_model_still_loads(tmp_path):
    module, x = tf.Module(), tf.ones((1, 6, 1))
    module.model = network(behavior=2)
    module.run = tf.function(module.model, input_signature=[tf.TensorSpec((1, 6, 1))])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_array_equal(loaded.run(x), module.model(x))


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_a_recomputed_op_has_the_behavior_of_its_forward_pass(wrap):
    scale = tf.Variable(1.0)

    @tf.recompute_grad
    def squared_mean(x):
        return rfpad.avg_pool(x * scale, 2, padding=1) ** 2

    def gradients(x):
        with tf.GradientTape() as tape, rfpad.behavior(3):
            tape.watch(x)
            y = squared_mean(x)
        return tape.gradient(y, [x, scale])

    rfpad.set_behavior_version(2)  # it halves each mean
    of_x, of_scale = wrap(gradients)(tf.constant([[[1.0, 2.0]]]))
    assert (of_x.numpy().tolist(), of_scale.numpy()) == ([[[2, 4]]], 10)
