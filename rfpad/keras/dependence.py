"""Finding the first layer of a Keras model whose result depends on the batch."""

import collections
import contextlib
import functools
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator

from behavior_versions.errors import printable
from rfpad.engine import backend_of
from rfpad.engine.batch import read_lengths
from rfpad.keras import masks
from rfpad.keras.conversion import OURS, named_layers
from rfpad.keras.layers.base import Versioned, stock_class
from rfpad.measure.dependence import (
    Array,
    Cause,
    Comparison,
    DependenceReport,
    LayerError,
    first_difference,
    rounding,
    worst,
)

_STEP_BY_STEP = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)
"""The layers inside these see single steps, or time in reverse."""
_NORMALIZATIONS = (
    keras.layers.BatchNormalization,
    keras.layers.GroupNormalization,
    keras.layers.LayerNormalization,
    keras.layers.RMSNormalization,
    keras.layers.UnitNormalization,
)
_EPSILON = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-23, "float64": 2**-52}


class _Call(NamedTuple):
    name: str
    layer: Any
    had_mask: bool
    outputs: list[Array]


_Calls = dict[tuple[int, int], _Call]
"""By the layer's id and the number of its call, in the order in which they finished."""


def batch_dependence(
    model: Any, x: Any, n: Any, *, channels_last: bool | None = None, tolerance: float | None = None
) -> DependenceReport:
    """Run a batch, and each of its sequences alone, and report the first layer that differs.

    The model runs eagerly, for inference, and gets the mask of `n` with its input. Its
    weights and statistics, and the random state of Keras, NumPy and Python, stay as they were.

    Args:
        model: Any Keras model or layer, converted or not.
        x: The padded batch. Of a list or dict of inputs, `n` belongs to the first, and
            to each other one that has the same sizes on those axes.
        n: The lengths: `[batch]` for the first spatial axis, or `[batch, k]` for the first k.
        channels_last: The layout of `x`. By default, that of the first layer that has one.
        tolerance: The relative error that counts as rounding. By default it follows from the
            coarsest float type seen, and is 1e-4 for float32.
    """
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"batch_dependence takes a Keras model, not {type(model).__name__}")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance}. Use a number of 0 or more.")
    x = keras.tree.map_structure(keras.ops.convert_to_numpy, x)
    first = _first(x)
    if channels_last is None:
        formats = (getattr(layer, "data_format", None) for _, layer in named_layers(model))
        channels_last = next(filter(None, formats), None) != "channels_first"
    start = 1 if channels_last or first.ndim == 2 else 2
    like = first[..., None] if start == 1 else first  # tokens and samples have no channel axis
    rows = read_lengths(backend_of(like), np.asarray(n), like, start == 1).rows or []

    errors: dict[tuple[int, int], list[LayerError]] = collections.defaultdict(list)
    skipped = set()
    with _undisturbed(model, x) as run:
        batch = run(_masked(model, x, rows, start))
        for sequence, row in enumerate(rows):
            if 0 in row:
                continue
            alone = _alone(x, sequence, row, start)
            try:
                calls = run(_masked(model, alone, [row], start))
            except Exception as error:
                error.add_note(
                    f"batch_dependence ran sequence {sequence} alone, at length {list(row)}."
                )
                raise
            comparison = Comparison(sequence, first.shape, _first(alone).shape)
            for key, found in _compare(comparison, batch, calls, tolerance):
                if found is None:
                    skipped.add(key)
                else:
                    errors[key].append(found)
    if not errors:
        raise ValueError("there is nothing to compare. Give at least one length above 0.")
    compared = {key: worst(errors[key]) for key in batch if key in errors}
    layers = tuple(compared.values())
    names = tuple(dict.fromkeys(call.name for key, call in batch.items() if key in skipped))
    if (culprit := first_difference(layers)) is None:
        return DependenceReport(layers, skipped=names)
    key = next(key for key, found in compared.items() if found is culprit)
    return DependenceReport(layers, *_diagnose(batch, key), skipped=names)


def _first(x: Any) -> Any:
    # Keras's own flatten sorts a dict's keys.
    while isinstance(x, dict | list | tuple):
        x = next(iter(x.values() if isinstance(x, dict) else x))
    return x


def _is_ragged(each: Array, x: Any, start: int, axes: int) -> bool:
    return bool(each.shape[start : start + axes] == _first(x).shape[start : start + axes])


def _alone(x: Any, sequence: int, row: Sequence[int], start: int) -> Any:
    def cut(each: Array) -> Array:
        cells = [slice(length) for length in row] if _is_ragged(each, x, start, len(row)) else []
        channels = [slice(None)] * (start - 1) if cells else []
        return each[(slice(sequence, sequence + 1), *channels, *cells)]

    return keras.tree.map_structure(cut, x)


def _masked(model: Any, x: Any, rows: Sequence[Sequence[int]], start: int) -> Any:
    """The inputs as tensors, the first with the mask of these lengths."""
    tensors = keras.tree.map_structure(tf.constant, x)
    first = _first(tensors)
    axes = len(rows[0])
    if any(type(layer) is keras.layers.BatchNormalization for _, layer in named_layers(model)):
        axes = max(axes, len(first.shape) - 2)  # the stock layer refuses a mask with fewer axes
    sizes = list(first.shape[start : start + axes])
    lengths = tf.constant([[*row, *sizes[len(row) :]] for row in rows])
    first._keras_mask = masks.from_lengths(lengths, sizes)
    return tensors


def _compare(
    comparison: Comparison, batch: _Calls, alone: _Calls, tolerance: float | None
) -> Iterator[tuple[tuple[int, int], LayerError | None]]:
    counts = [collections.Counter(layer for layer, _ in calls) for calls in (batch, alone)]
    coarsest = 0.0
    for key, call in batch.items():
        if counts[0][key[0]] != counts[1][key[0]] or len(call.outputs) != len(alone[key].outputs):
            yield key, None
            continue
        kind = type(call.layer).__name__
        for batched, single in zip(call.outputs, alone[key].outputs, strict=True):
            if single.dtype.name in _EPSILON:
                # It only grows: a layer inherits the rounding of those ahead of it.
                coarsest = max(coarsest, rounding(_EPSILON[single.dtype.name]))
                wide = np.float64 if single.dtype == np.float64 else np.float32
                batched, single = batched.astype(wide), single.astype(wide)
            allowed = coarsest if tolerance is None else tolerance
            yield key, comparison.compare(call.name, kind, batched, single, allowed)


def _diagnose(batch: _Calls, key: tuple[int, int]) -> tuple[Cause, str, str]:
    """The likely cause of this call's difference, in a word and a sentence, and the fix."""
    calls = list(batch.values())[: list(batch).index(key) + 1]
    layer = calls[-1].layer
    ours = OURS.get(stock_class(type(layer)))
    if isinstance(layer, _NORMALIZATIONS):
        cause, reason = Cause.NORMALIZATION, "its statistics take in cells past a sequence's end"
    elif ours is not None:
        cause, reason = Cause.PADDING, "its windows read past a sequence's end, or move with it"
    else:
        cause, reason = Cause.OTHER, "it mixes cells in a way that rfpad does not handle"
    if ours is not None and not isinstance(layer, ours):
        fix = "call rfpad.keras.convert(model), and give the input a mask."
    elif not calls[-1].had_mask:
        holder = next((call.name for call in reversed(calls) if call.had_mask), None)
        place = f" The last layer to get one is {printable(holder)}." if holder else ""
        reason += ", and no mask reaches it"
        fix = (
            "carry the mask to it: call rfpad.keras.convert(model), give your own layers a "
            f"compute_mask, or pass mask= past a layer that drops it.{place}"
        )
    elif isinstance(layer, Versioned):
        reason += f", under behavior {layer.behavior}"
        fix = "call rfpad.keras.convert(model, behavior=5), unless it was trained on its padding."
    else:
        fix = "make it use its mask, as attention does with an attention_mask."
    return cause, reason + ".", fix


@contextlib.contextmanager
def _undisturbed(model: Any, x: Any) -> Iterator[Callable[[Any], _Calls]]:
    """Give a function that runs the model and returns its layers' calls; then leave no trace."""
    calls: _Calls = {}
    counts: collections.Counter[int] = collections.Counter()

    def record(name: str, layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if tf.executing_eagerly():
            given = keras.tree.flatten((args, kwargs))
            had_mask = any(getattr(each, "_keras_mask", None) is not None for each in given)
            outputs = [y.numpy() for y in keras.tree.flatten(result) if isinstance(y, tf.Tensor)]
            counts[id(layer)] += 1
            calls[id(layer), counts[id(layer)]] = _Call(name, layer, had_mask, outputs)
        return result

    def rewind() -> None:
        for variable, value in values:
            variable.assign(value)

    def run(inputs: Any) -> _Calls:
        calls.clear()
        counts.clear()
        try:
            model(inputs, training=False)
        finally:
            rewind()
        return dict(calls)

    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask")
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        if not model.built:
            model(keras.tree.map_structure(tf.constant, x))
        tf.config.run_functions_eagerly(True)
        variables = (*model.variables, *model.metrics_variables, global_seed_generator().state)
        values = [(each, tf.identity(each.value)) for each in variables]
        for path, layer in named_layers(model, closed=_STEP_BY_STEP):
            name = "" if layer is model and model._flatten_layers(include_self=False) else path
            recording = functools.partial(record, name, layer, layer.call)
            _shadow(undo, layer, "call", functools.wraps(layer.call)(recording))
            _shadow(undo, layer, "_losses", [])
            _shadow(undo, layer, "_loss_ids", set())
            if isinstance(layer, keras.Model):
                # A model may declare one input size, and a sequence alone is shorter.
                _shadow(undo, layer, "_assert_input_compatibility", lambda _: None)
        yield run


def _shadow(undo: contextlib.ExitStack, layer: Any, name: str, value: Any) -> None:
    attributes = vars(layer)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = value
