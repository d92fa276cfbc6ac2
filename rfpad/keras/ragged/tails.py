"""Finds where a functional model can leave the cells past each length, the tails, unmasked.

On its own, each of rfpad's layers masks its input and zeroes the tails of its output. In a chain
such as conv, batch norm, ReLU, conv, only the last of these masks has any effect on the results.
"""

from typing import Any

import keras
from keras import layers

from rfpad.engine.padded import NO_HINTS, TailHints, ignores_tails
from rfpad.keras import private
from rfpad.keras.layers.base import Versioned, is_ours
from rfpad.keras.ragged.calls import has_own_call

_ELEMENTWISE_LAYERS = (
    layers.Activation,
    layers.Add,
    layers.Dropout,
    layers.Identity,
    layers.LeakyReLU,
    layers.Multiply,
    layers.ReLU,
)
_ELEMENTWISE_OPS = ("Add", "Gelu", "Multiply", "Relu", "Sigmoid", "Silu", "Subtract")
_RECURRENT = (layers.Bidirectional, layers.GRU, layers.LSTM, layers.SimpleRNN)
_ACTIVATIONS = (
    *("elu", "gelu", "hard_sigmoid", "hard_silu", "leaky_relu", "linear", "mish"),
    *("relu", "relu6", "selu", "sigmoid", "silu", "softplus", "tanh"),
)
"""These work cell by cell, and keep finite numbers finite."""


def find_hints(model: Any) -> dict[int, TailHints]:
    """Return the hints for the layers of a functional model, by each layer's `id`."""
    nodes = private.nodes(model)
    finite: set[int] = set()
    for layer, inputs, outputs in nodes:
        if _masks_its_input(layer) or (_is_elementwise(layer) and _all_in(inputs, finite)):
            finite.update(id(y) for y in outputs if type(layer) not in _RECURRENT)

    used = set(map(id, model.outputs))
    for layer, inputs, outputs in reversed(nodes):
        hands_on = not _is_elementwise(layer) or any(id(y) in used for y in outputs)
        if hands_on and not _masks_its_input(layer):
            used.update(map(id, inputs))

    hints: dict[int, TailHints] = {}
    for layer, inputs, outputs in nodes:
        own = TailHints(_all_in(inputs, finite), not any(id(y) in used for y in outputs))
        own = own if _masks_its_input(layer) else NO_HINTS
        # A shared layer gets what holds for all of its nodes.
        hints[id(layer)] = TailHints(*map(min, own, hints.get(id(layer), own)))
    return hints


def _all_in(inputs: list[Any], found: set[int]) -> bool:
    return all(id(x) in found for x in inputs if x.dtype != "bool")  # a mask is an input too


def _masks_its_input(layer: Any) -> bool:
    """Whether no cell of the layer's output depends on the tails of its input."""
    if type(layer) in _RECURRENT:
        return not has_own_call(layer)
    if not (is_ours(layer) and _is_tame(layer)):
        return False
    return not isinstance(layer, Versioned) or ignores_tails(layer._plan)


def _is_elementwise(layer: Any) -> bool:
    kind = type(layer)
    is_op = not isinstance(layer, layers.Layer) and kind.__module__.startswith("keras.")
    is_known = kind.__name__ in _ELEMENTWISE_OPS if is_op else kind in _ELEMENTWISE_LAYERS
    return is_known and _is_tame(layer)


def _is_tame(layer: Any) -> bool:
    """Whether a layer runs its class's code, and cannot make infinity of ordinary numbers."""
    if has_own_call(layer) or getattr(layer, "compute_dtype", None) == "float16":
        return False
    activation = getattr(layer, "activation", None)
    return activation is None or any(activation is keras.activations.get(n) for n in _ACTIVATIONS)
