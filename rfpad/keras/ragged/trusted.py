"""The layers that are known to respect a mask, and the conditions under which they do.

A rule runs its layer on the whole batch, or returns `None` where it cannot vouch for the result.
Stock layers are matched by their exact class, since a subclass may compute anything.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from rfpad.keras import masks, private
from rfpad.keras.layers.base import is_ours, named_layers
from rfpad.keras.masks import Tensor
from rfpad.keras.ragged import calls, extents
from rfpad.keras.ragged.calls import LayerCall, as_stock, output_tensors
from rfpad.keras.ragged.extents import Extent

Rule = Callable[[LayerCall], Any]

_RULES: dict[type, Rule] = {}
_TIME = (1,)
_MIXING_ACTIVATIONS = ("softmax", "log_softmax", "sparsemax", "glu")
"""Those of Keras that work along the last axis."""


def run(call: LayerCall) -> Any:
    """The outputs of a trusted layer, with their masks. `None` for any other call."""
    if calls.has_own_call(call.layer):
        return None
    rule = _rfpad_layer if is_ours(call.layer) else _RULES.get(type(call.layer))
    return None if rule is None else rule(call)


def _rule(*classes: type) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(classes, rule))
        return rule

    return register


def _first_ragged(outputs: Any, extent: Extent | None, count: int = 1) -> Any:
    """The outputs, of which the first `count` have this extent and the others none."""
    found = [extent if i < count else None for i in range(len(output_tensors(outputs)))]
    return calls.with_output_extents(outputs, found)


def _only_first_is_ragged(call: LayerCall, axes: tuple[int, ...]) -> bool:
    first, *others = call.extents
    return first is not None and first.axes == axes and not any(others)


def _rfpad_layer(call: LayerCall) -> Any:
    layer, (x, *_), (extent, *_) = call.layer, call.tensors, call.extents
    rank, channels_first = len(x.shape), getattr(layer, "data_format", None) == "channels_first"
    channels = getattr(layer, "axis", 1 if channels_first else -1) % rank
    spatial = [axis for axis in range(1, rank) if axis != channels]
    if extent is None or not set(extent.axes) <= set(spatial):
        return None
    if not _is_cellwise(getattr(layer, "activation", None), channels_first):
        return None
    extent = extent.over(tuple(spatial[: spatial.index(extent.axes[-1]) + 1]), x)
    call = call.with_extents([extent, *call.extents[1:]])
    tensors = call.masked_tensors()
    with calls.setting(masks.HINTS, call.hints):
        y = call.run(as_stock, tensors)
    mask = layer.compute_mask(tensors[0], private.attached_mask(tensors[0]))
    return extents.with_extent(y, None if mask is None else extent._replace(mask=mask))


def _is_cellwise(activation: Any, channels_first: bool) -> bool:
    if activation is None or type(activation) in (layers.ReLU, layers.LeakyReLU, layers.ELU):
        return True
    name = getattr(activation, "__name__", "")
    is_stock = getattr(keras.activations, name, None) is activation
    return is_stock and not (channels_first and name in _MIXING_ACTIVATIONS)


@_rule(layers.Masking, layers.Embedding)
def _mask_maker(call: LayerCall) -> Any:
    (x,), (extent,) = call.tensors, call.extents
    if (
        extent is not None
        and type(call.layer) is layers.Masking
        and len(x.shape) - 1 in extent.axes
    ):
        return None
    y = call.unmasked().run(as_stock)
    own = private.attached_mask(y)
    own = call.layer.compute_mask(x, None) if own is None else own
    made = None if own is None or len(own.shape) < 2 else extents.interpret(own, y)
    return extents.with_extent(y, extents.intersect(made, extent, y))


@_rule(layers.Dropout, layers.SpatialDropout1D, layers.SpatialDropout2D, layers.SpatialDropout3D)
def _dropout(call: LayerCall) -> Any:
    return _first_ragged(call.unmasked().run(as_stock), call.extents[0])


@_rule(
    layers.Add,
    layers.Average,
    layers.Concatenate,
    layers.Maximum,
    layers.Minimum,
    layers.Multiply,
    layers.Subtract,
)
def _merge(call: LayerCall) -> Any:
    """Inputs whose masks differ are merged as Keras defines it: a cell is real if it is in one."""
    found = [extent for extent in call.extents if extent is not None]
    ranks, axes = {len(x.shape) for x in call.tensors}, {extent.axes for extent in found}
    if len(found) < len(call.tensors) or len(ranks) > 1 or len(axes) > 1:
        return None
    (rank,), extent = ranks, found[0]
    is_concat = type(call.layer) is layers.Concatenate
    if is_concat and call.layer.axis % rank in (0, *extent.axes):
        return None
    distinct = list({id(entry.mask): entry.mask for entry in found}.values())
    if len(distinct) == 1:
        return _first_ragged(call.unmasked().run(as_stock), extent)
    union = extent._replace(mask=functools.reduce(_either, distinct))
    if is_concat:
        return _first_ragged(call.unmasked().run(as_stock), union)
    if type(call.layer) is layers.Add:
        return _first_ragged(call.blanked().unmasked().run(as_stock), union)
    if extent.axes != extents.leading(rank - 2):
        return None
    return _first_ragged(call.run(as_stock), union)


def _either(first: Tensor, second: Tensor) -> Tensor:
    """The cells that are real in one of two masks. An axis of size 1 only broadcasts."""
    same_sizes = tf.reduce_all(tf.equal(tf.shape(first), tf.shape(second)))
    return (first & second) | ((first | second) & same_sizes)


def _skips_padding(layer: Any) -> bool:
    """Whether a recurrent layer's last output and states are those of the last real step."""
    convolutional = (layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D)
    stock = (layers.RNN, layers.SimpleRNN, layers.GRU, layers.LSTM, *convolutional)
    return type(layer) in stock and (layer.return_sequences or not layer.zero_output_for_mask)


@_rule(layers.RNN, layers.SimpleRNN, layers.GRU, layers.LSTM)
@_rule(layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D)
def _recurrent(call: LayerCall) -> Any:
    layer = call.layer
    if not (_only_first_is_ragged(call, _TIME) and _skips_padding(layer)):
        return None
    if layer.return_sequences and layer.go_backwards:  # the padding would end up in front
        return None
    count = len(keras.tree.flatten(getattr(layer, "output_size", 0))) * layer.return_sequences
    return _first_ragged(_run_with_mask(call), call.extents[0], count)


@_rule(layers.Bidirectional)
def _bidirectional(call: LayerCall) -> Any:
    layer = call.layer
    directions = layer.forward_layer, layer.backward_layer
    if not (_only_first_is_ragged(call, _TIME) and all(map(_skips_padding, directions))):
        return None
    if layer.forward_layer.go_backwards and layer.return_sequences:
        return None
    count = (2 if layer.merge_mode is None else 1) * layer.return_sequences
    return _first_ragged(_run_with_mask(call), call.extents[0], count)


def _run_with_mask(call: LayerCall) -> Any:
    """Keras fills in `mask` only for a call with one tensor, so not beside an initial state."""
    call = call.blanked()
    tensors = call.masked_tensors()
    bound = call.arguments(tensors)
    bound.arguments["mask"] = private.attached_mask(tensors[0])
    with calls.setting(calls.HANDLER, as_stock):
        return call.function(*bound.args, **bound.kwargs)


@_rule(layers.TimeDistributed)
def _time_distributed(call: LayerCall) -> Any:
    if not _only_first_is_ragged(call, _TIME):
        return None
    inner, x = call.layer.layer, call.blanked().tensors[0]
    training = call.argument("training") or call.inherited.get("training")
    norms = [part for _, part in named_layers(inner) if isinstance(part, layers.BatchNormalization)]
    if training and any(norm.trainable for norm in norms):
        # Only a batch norm that gets the mask of each step leaves the padded steps out.
        is_masked = norms == [inner] and len(x.shape) == 3 and x.shape[1] is not None
        return _first_ragged(_run_with_mask(call), call.extents[0]) if is_masked else None
    # The steps join the batch axis. The stock layer's loop miscounts them if their number varies.
    batch, steps, *rest = masks.sizes_of(x)
    with calls.setting(calls.HANDLER, as_stock):
        y = inner(tf.reshape(x, [batch * steps, *rest]))
    return _first_ragged(tf.reshape(y, [batch, steps, *masks.sizes_of(y)[1:]]), call.extents[0])


@_rule(layers.MultiHeadAttention, layers.GroupQueryAttention)
def _multi_head_attention(call: LayerCall) -> Any:
    query, value, key = (call.argument(name) for name in ("query", "value", "key"))
    given = [x for x in (query, value, key) if x is not None]
    found = [call.extent_of(x) for x in given]
    if call.argument("return_attention_scores") or any(len(x.shape) != 3 for x in given):
        return None
    if any(extent is not None and extent.axes != _TIME for extent in found) or not any(found):
        return None
    if call.layer.get_config().get("attention_axes") not in (None, (1,), [1]):
        return None
    return _first_ragged(call.blanked().run(as_stock), found[0])


@_rule(layers.Attention, layers.AdditiveAttention)
def _attention(call: LayerCall) -> Any:
    query, value, *key = call.extents
    if not _attention_masks_values():
        return None
    if call.argument("return_attention_scores") or any(len(x.shape) != 3 for x in call.tensors):
        return None
    if any(e is not None and e.axes != _TIME for e in call.extents) or (any(key) and not value):
        return None
    call = call.blanked()
    bound = call.arguments(call.unmasked().masked_tensors())
    bound.arguments["mask"] = [extent and extent.mask for extent in (query, value)]
    with calls.setting(calls.HANDLER, as_stock):
        return _first_ragged(call.function(*bound.args, **bound.kwargs), query)


@functools.cache
def _attention_masks_values() -> bool:
    """Whether `Attention` gives each row its own mask. Keras 3.8 gives them to the queries."""
    with tf.init_scope():
        x, mask = tf.constant([[[1.0], [2.0]]] * 2), tf.constant([[True, False], [False, True]])
        probe = layers.Attention(dtype="float32", name="probe")
        probe.build([x.shape, x.shape])
        y = probe.call([x, x], mask=[None, mask])
        return bool(y[..., 0].numpy().round(3).tolist() == [[1, 1], [2, 2]])
