"""Time converted Keras models, given a mask, against the stock models on the same padded batch."""

import argparse
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import rfpad.keras
from benchmarks.measure import Spread, Step, in_turns
from benchmarks.workloads import Array, Workload

_BATCHES = 2
"""The number of batches in one call of `predict` or `fit`."""


def _speech_encoder(x: Any) -> Any:
    """Two convs that subsample, as in Whisper, and a recurrent layer."""
    for stride in (1, 2):
        x = layers.Conv1D(256, 3, stride, "same", activation="gelu")(x)
    return layers.GRU(128)(x)


def _conv_stack(x: Any) -> Any:
    """Blocks of conv, batch norm and max pool, as in a keyword spotter."""
    for channels in (128, 256, 256):
        x = layers.Conv1D(channels, 5, padding="same")(x)
        x = layers.MaxPooling1D(2)(layers.ReLU()(layers.BatchNormalization()(x)))
    return layers.GlobalAveragePooling1D()(x)


def _application(name: str, x: Any) -> Any:
    options = {"weights": None, "include_top": False, "pooling": "avg"}
    return getattr(keras.applications, name)(input_shape=x.shape[1:], **options)(x)


MODELS: dict[str, tuple[Callable[[Any], Any], tuple[int, ...]]] = {
    "speech encoder": (_speech_encoder, (8, 80, 400)),
    "conv stack": (_conv_stack, (8, 80, 400)),
    "MobileNetV2": (functools.partial(_application, "MobileNetV2"), (4, 3, 128, 128)),
    "ResNet50": (functools.partial(_application, "ResNet50"), (2, 3, 128, 128)),
}
"""The body of each model, and the shape of one batch with channels first."""


def _batch(shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return a batch that is 60% full and padded with zeros, channels last, and its lengths."""
    workload = Workload("", shape, (), (), ragged=len(shape) - 2)
    x, lengths = np.moveaxis(workload.arrays()[0], 1, -1), workload.lengths(0.6)
    padded = np.zeros(x.shape, x.dtype)
    for row, own in enumerate(lengths):
        cells = (row, *map(slice, own))
        padded[cells] = x[cells]
    return padded, lengths


def _model(body: Callable[[Any], Any], x: Array) -> Any:
    keras.utils.set_random_seed(0)
    inputs = keras.Input((*[None] * (x.ndim - 2), x.shape[-1]))
    return keras.Model(inputs, layers.Dense(10)(body(layers.Masking()(inputs))))


def _check(stock: Any, converted: Any, x: Array, lengths: Array) -> None:
    row = int(np.argmin(lengths.prod(1)))
    (expected,) = np.asarray(stock(x[(slice(row, row + 1), *map(slice, lengths[row]))]))
    found = converted.predict(x, verbose=0)[row]
    if not np.abs(found - expected).max() <= 1e-3 * np.abs(expected).max():
        raise AssertionError("the converted model does not give a sequence its result alone")


def _step(job: str, model: Any, x: Array) -> Step:
    if job == "tf.function":
        return functools.partial(tf.function(model), tf.constant(x))
    # A dataset with unknown sizes, since real batches differ in length.
    shape = [*[None] * (x.ndim - 1), x.shape[-1]]
    data = tf.data.Dataset.from_tensors(x).repeat(_BATCHES)
    data = data.map(lambda x: tf.compat.v1.placeholder_with_default(x, shape))
    if job == "predict":
        return functools.partial(model.predict, data, verbose=0)
    data = data.map(lambda x: (x, tf.zeros((tf.shape(x)[0], 10))))
    return functools.partial(model.fit, data, verbose=0, shuffle=False)


def main() -> None:
    jobs = ("tf.function", "predict", "fit")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.keras_models", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", default=list(MODELS), choices=MODELS, metavar="MODEL")
    add("--jobs", nargs="+", default=jobs, choices=jobs)
    add("--threads", default=1, type=int)
    add("--rounds", default=5, type=int)
    add("--cpu-time", action="store_true", help="measure CPU time, for one thread")
    given = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(given.threads)
    tf.config.threading.set_inter_op_parallelism_threads(given.threads)
    warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask")
    clock = time.process_time if given.cpu_time else time.perf_counter

    print("| Model | Job | Stock, ms | Converted / stock |\n|---|---|---|---|")
    for name in given.only:
        body, shape = MODELS[name]
        x, lengths = _batch(shape)
        models = {"stock": _model(body, x), "converted": rfpad.keras.convert(_model(body, x))}
        for model in models.values():
            model.compile(keras.optimizers.SGD(1e-6), "mse", jit_compile=False)
        _check(models["stock"], models["converted"], x, lengths)
        for job in given.jobs:
            steps = {label: _step(job, model, x) for label, model in models.items()}
            for step in steps.values():
                step()
            times = in_turns(steps, given.rounds, 1.0, clock)
            low, ratio, high = Spread.of_ratios(times["converted"], times["stock"])
            stock = 1000 * Spread.of(times["stock"]).median
            print(
                f"| {name} | {job} | {stock:.0f} | {ratio:.2f} ±{(high - low) / 2:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
