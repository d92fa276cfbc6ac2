"""Programs for the tests of `tf.distribute`. Each prints to a file in the given folder."""

import contextlib
import functools
import json
import socket
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import rfpad
import rfpad.keras as rk
from tests.support.forks import in_forks
from tests.support.keras_models import assert_close, padded


def trained(strategy):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential(
            [
                keras.Input((None, 2)),
                keras.layers.Masking(),
                keras.layers.Conv1D(3, 3, 2, "same"),
                keras.layers.BatchNormalization(momentum=0.5, synchronized=True),
                rk.MaxPooling1D(3, 2, "same", behavior=5),
                keras.layers.GlobalAveragePooling1D(),
            ]
        )
        model.compile(keras.optimizers.SGD(0.1), "mse")
    rk.convert(model)
    model.set_weights([np.linspace(0.1, 1, w.size).reshape(w.shape) for w in model.get_weights()])
    before = np.concatenate(model.get_weights(), axis=None)
    model.fit(padded([9, 10, 2, 5]), np.ones((4, 3)), 4, epochs=3, shuffle=False, verbose=0)
    after = np.concatenate(model.get_weights(), axis=None)
    assert np.abs(after - before).max() > 0.01
    return after


def mirrored():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    assert_close(trained(strategy), trained(tf.distribute.get_strategy()))
    print(f"{strategy.num_replicas_in_sync} replicas reach the weights of one")


def worker():
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = keras.Sequential([keras.Input((None, 2)), rk.Conv1D(1, 1, behavior=5)])
    print("agreed")
    try:
        with strategy.scope():
            rk.MaxPooling1D()
    except rfpad.ConfigError as error:
        print(f"layer: {error}")
    try:
        rk.convert(model, rfpad.current_behavior())
    except rfpad.ConfigError as error:
        print(f"convert: {error}")


def printing_to(path, program):
    with path.open("w") as file, contextlib.redirect_stdout(file):
        program()


def main(folder):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
    workers = []
    for index, version in enumerate(["5", "3"]):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        variables = {"TF_CONFIG": config, "RFPAD_BEHAVIOR": version, "no_proxy": "127.0.0.1"}
        workers.append((variables, functools.partial(printing_to, folder / f"{index}", worker)))
    in_forks(*workers)
    printing_to(folder / "mirrored", mirrored)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
