"""`batch_dependence` for Keras models."""

import contextlib
import dataclasses
import random
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from behavior_versions.errors import printable
from rfpad import given_lengths
from rfpad.keras import private
from rfpad.keras.conversion import OURS
from rfpad.keras.layers.base import Versioned, named_layers, stock_class
from rfpad.measure.dependence import Cause, DependenceReport
from rfpad.measure.dependence.batch import PaddedBatch, Side, check_side, with_side
from rfpad.measure.dependence.driver import Advice, Culprit, check_tolerance, find_dependence
from rfpad.measure.frameworks.base import Array

_NORMALIZATIONS = (
    keras.layers.BatchNormalization,
    keras.layers.GroupNormalization,
    keras.layers.LayerNormalization,
    getattr(keras.layers, "RMSNormalization", keras.layers.LayerNormalization),  # not in Keras 3.8
    keras.layers.UnitNormalization,
)


def batch_dependence(
    model: Any,
    x: Any,
    n: Any,
    *,
    channels_last: bool | None = None,
    side: Side | None = None,
    tolerance: float | None = None,
) -> DependenceReport:
    """Find the first layer whose result for a sequence depends on the rest of the batch.

    It runs the batch, then each sequence alone, and compares the real cells of every layer's
    result. The model runs eagerly, for inference, and gets the mask of `n` with its input. Its
    weights and statistics, and the random state of Keras, NumPy and Python, stay as they were.

    Args:
        model: Any Keras model or layer, converted or not.
        x: The padded batch. Of a list or dict of inputs, `n` belongs to the first, and
            to each other one that has the same sizes on those axes.
        n: The lengths: `[batch]` for the first spatial axis, or `[batch, k]` for the first k. A
            boolean mask that is true on real cells works too.
        channels_last: The layout of `x`. By default, that of the first layer that has one.
        side: `"left"` if the padding is in front. By default it follows from a mask, and is
            otherwise `"right"`.
        tolerance: The relative error that counts as rounding. By default it is 1e-4 in float32,
            and more for a layer that is measured to amplify rounding errors.

    Returns:
        A report with the first `module` that differs, its `error`, the `cause` and the `fix`.

    Raises:
        TypeError: If `model` is no Keras model or layer.
        ValueError: If `n` does not fit `x`, the side of the padding is in doubt, or no layer's
            result can be compared.

    Example:
        >>> model = keras.Sequential([keras.layers.GlobalMaxPooling1D(name="pool")])
        >>> x = np.array([[[-1.0], [-2.0]], [[-3.0], [0.0]]], "float32")
        >>> batch_dependence(model, x, [2, 1]).module
        'pool'
    """
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"batch_dependence takes a Keras model, not {type(model).__name__}")
    check_tolerance(tolerance)
    check_side(side)
    x = keras.tree.map_structure(keras.ops.convert_to_numpy, x)
    batch = _read_batch(model, x, given_lengths.read(n), channels_last, side)
    with _taking_any_length(model, x):
        report = find_dependence(_KerasRunner(model, x, batch), tolerance)
    if private.sublayers(model):
        return report
    layers = tuple(layer._replace(module=model.name) for layer in report.layers)
    return dataclasses.replace(report, layers=layers)


def _read_batch(
    model: Any, x: Any, n: Array, channels_last: bool | None, side: Side | None
) -> PaddedBatch:
    first = _first(x)
    if channels_last is None:
        formats = (getattr(layer, "data_format", None) for _, layer in named_layers(model))
        channels_last = next(filter(None, formats), None) != "channels_first"
    start = 1 if channels_last or first.ndim == 2 else 2
    # Tokens and samples have no channel axis.
    spatial = range(start, first.ndim - (start == 1 and first.ndim > 2))
    axes = given_lengths.leading_axes(n, spatial)
    side = side or given_lengths.side_of(n, first.shape, axes)
    ragged = given_lengths.choices(n, first.shape, axes, left=side == "left")[0]
    batch = PaddedBatch(first.shape, ragged.lengths, ragged.axes)
    return with_side(batch, side, first, x if isinstance(x, dict) else {})


def _first(x: Any) -> Any:
    # Keras's own flatten sorts a dict's keys.
    while isinstance(x, dict | list | tuple):
        x = next(iter(x.values() if isinstance(x, dict) else x))
    return x


class _KerasRunner:
    """The `ModelRunner` of Keras."""

    package = "keras"

    def __init__(self, model: Any, x: Any, batch: PaddedBatch) -> None:
        self.model, self._x, self.batch = model, x, batch
        self._layers = [layer for _, layer in named_layers(model)]
        self.input_dtype = _first(x).dtype.name
        self.is_exact = all(private.MASK_SETTER in vars(layer) for layer in self._layers)  # hooked

    def run(self, row: int | None, scale: float = 1.0) -> None:
        def as_tensor(array: Array) -> Any:
            if array is _first(self._x) and scale != 1:
                array = (array * scale).astype(array.dtype)
            return tf.constant(array if row is None else self._crop(array, row))

        inputs = keras.tree.map_structure(as_tensor, self._x)
        private.attach_mask(_first(inputs), tf.constant(self._mask(_first(inputs).shape, row)))
        self.model(inputs, training=False)

    @contextlib.contextmanager
    def state_kept(self) -> Iterator[None]:
        model = self.model
        variables = (*model.variables, *model.metrics_variables, private.global_random_state())
        with contextlib.ExitStack() as undo:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            for variable in variables:
                undo.callback(variable.assign, tf.identity(variable.value))
            yield

    def has_optional_results(self, module: Any) -> bool:
        return False

    def advise(self, culprit: Culprit) -> Advice:
        layer = culprit.module
        if isinstance(layer, _NORMALIZATIONS):
            cause, reason = Cause.NORMALIZATION, "its statistics count cells past a sequence's end"
        elif stock_class(type(layer)) in OURS:
            cause, reason = Cause.PADDING, "its windows read past a sequence's end, or move with it"
        else:
            cause, reason = Cause.OTHER, "its own code reads the padding or the padded size"
        if _is_old(layer):
            reason += f", under behavior {layer.behavior}"
        holder = next((call for call in reversed(culprit.earlier) if call.has_mask), None)
        if holder is not None and holder is not culprit.earlier[-1]:
            reason += f", and no mask reaches it. The last layer to get one is {holder.name}"
        return Advice(cause, printable(f"{reason}."), self._fix())

    def _fix(self) -> str:
        """Every step that the model needs, and not only those for its first faulty layer."""
        steps = []
        if self.batch.side == "left":
            steps.append('Pad each sequence at its end (padding="post").')
        if any(map(_is_old, self._layers)):
            steps.append("Call rfpad.keras.convert(model, behavior=5), and give the input a mask.")
        elif not self.is_exact:
            steps.append("Call rfpad.keras.convert(model), and give the input a mask.")
        return " ".join(steps) or "Run each sequence through the model alone."

    def _crop(self, array: Array, row: int) -> Array:
        axes = self.batch.axes
        is_ragged = list(array.shape[axes[0] : axes[-1] + 1]) == self.batch.sizes
        return array[self.batch.index(row)] if is_ragged else array[row : row + 1]

    def _mask(self, shape: Any, row: int | None) -> Array:
        start, count = self.batch.axes[0], len(self.batch.axes)
        mask = self.batch.mask() if row is None else np.ones([1] * (count + 1), bool)
        if any(type(layer) is keras.layers.BatchNormalization for layer in self._layers):
            count = max(count, len(shape) - 2)  # The stock layer refuses a mask with fewer axes.
        mask = mask.reshape(*mask.shape, *[1] * (count + 1 - mask.ndim))
        return np.broadcast_to(mask, (shape[0], *shape[start : start + count]))


def _is_old(layer: Any) -> bool:
    """Whether this is a layer of rfpad that depends on its batch even when it has a mask."""
    return isinstance(layer, Versioned) and not layer._gives_results_alone


@contextlib.contextmanager
def _taking_any_length(model: Any, x: Any) -> Iterator[None]:
    """Build the model, let it run on a shorter input than it declares, and keep its losses."""
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask")
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if not model.built:
            model(keras.tree.map_structure(tf.constant, x))
        for _, layer in named_layers(model):
            _shadow(undo, layer, "_losses", [])
            _shadow(undo, layer, "_loss_ids", set())
            if isinstance(layer, keras.Model):
                _shadow(undo, layer, "_assert_input_compatibility", lambda _: None)
        yield


def _shadow(undo: contextlib.ExitStack, layer: Any, name: str, value: Any) -> None:
    attributes = vars(layer)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = value
