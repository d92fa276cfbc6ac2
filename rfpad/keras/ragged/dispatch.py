"""Chooses how each layer of a converted model runs."""

import dataclasses
import inspect
from collections.abc import Hashable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rfpad.engine.padded import NO_HINTS
from rfpad.keras import private
from rfpad.keras.layers.base import named_layers
from rfpad.keras.ragged import calls, extents, one_by_one, tails, trusted
from rfpad.keras.ragged.calls import LayerCall
from rfpad.keras.ragged.proof import Proof, prove, run_proved
from rfpad.keras.ragged.survey import Survey, survey

FINDINGS = "_rfpad_findings"
"""The attribute under which a layer keeps its proofs and surveys."""

_MOST_FINDINGS = 32
_PLAIN = (bool, int, float, str, type(None))


class Findings(dict[Hashable, Any]):
    """A layer's proofs and surveys. TensorFlow would try to save the values of a plain dict."""


def follow(call: LayerCall) -> Any:
    """Run a layer so that each sequence gets its result alone, and put masks on the outputs."""
    outputs = _run(call)
    if getattr(call.layer, "activity_regularizer", None) is None:
        return outputs
    results = calls.output_tensors(outputs)
    found = list(map(extents.attached, results))
    outputs = calls.replace_tensors(outputs, list(map(extents.blank, results, found)))
    return calls.with_output_extents(outputs, found)


def _run(call: LayerCall) -> Any:
    layer = call.layer
    if not all(x.shape.rank is not None for x in call.tensors):
        if call.is_ragged:
            raise ValueError(f"{call.place} got a tensor of unknown rank. Use tf.ensure_shape.")
        return _run_unmasked(call)
    _refuse_misfits(call)
    may_mask_input = any(
        extent is None and len(x.shape) > 1
        for x, extent in zip(call.tensors, call.extents, strict=True)
    )
    if type(layer).call in (private.FUNCTIONAL.call, keras.Sequential.call):
        # Such a model has no code of its own, only nodes that come here in turn.
        model = private.graph_model(layer)
        if may_mask_input and model is not None and _has_forked_input(model):
            call, _ = _survey(call)
        if model is None or tf.executing_eagerly():
            return call.run(follow)
        hints = tails.find_hints(model)
        return call.run(
            lambda node: follow(
                dataclasses.replace(node, hints=hints.get(id(node.layer), NO_HINTS))
            )
        )
    makes_masks = type(layer) in (keras.layers.Masking, keras.layers.Embedding)
    if (call.is_ragged or makes_masks) and (outputs := trusted.run(call)) is not None:
        return outputs
    seen = Survey()
    if may_mask_input and private.sublayers(layer) and not _is_stock(layer):
        call, seen = _survey(call)
    if not call.is_ragged and not seen.has_masks:
        return _run_unmasked(call)
    return _run_checked(call, seen)


def _has_forked_input(model: Any) -> bool:
    """Whether more than one node of a functional model reads the same input."""
    read = [key for _, inputs, _ in private.nodes(model) for key in set(map(id, inputs))]
    return any(read.count(id(x)) > 1 for x in model.inputs)


def _run_checked(call: LayerCall, seen: Survey) -> Any:
    layer = call.layer
    # Given masks, a stock Softmax or merge misreads those that do not cover every axis.
    call = dataclasses.replace(call, hides_masks=_is_stock(layer))
    proof = _proof(call)
    if proof.failure is None:
        if _is_stock(layer) and getattr(layer, "trainable_weights", None):
            call = call.blanked()  # the gradient of a weight multiplies every cell by something
        return run_proved(call, proof, follow)
    if proof.makes_mask or (seen.masks_other_tensors and call.is_ragged):
        raise ValueError(_mask_from_inside(call, proof.failure))
    return one_by_one.run(call, proof.failure) if call.is_ragged else _run_unmasked(call)


def _run_unmasked(call: LayerCall) -> Any:
    """Run a layer whose inputs have no masks. Its own code must meet none either."""
    if _is_stock(call.layer):
        outputs = call.run(calls.as_stock)
        return calls.with_output_extents(outputs, calls.declared_extents(call, outputs))

    def sublayer(inner: LayerCall) -> Any:
        outputs = follow(inner)
        if inner.is_ragged or any(map(extents.attached, calls.output_tensors(outputs))):
            raise ValueError(_mask_from_inside(call, "rfpad cannot trace it"))
        return outputs

    outputs = call.run(sublayer)
    return calls.with_output_extents(outputs, calls.declared_extents(call, outputs))


def _mask_from_inside(call: LayerCall, reason: str) -> str:
    return (
        f"{call.place} may give a sequence another result in a batch than alone, because {reason}. "
        "It cannot run on each sequence alone, since the mask arises inside it. Apply the mask "
        "directly to its input, or move the ops that mix cells into a layer of their own."
    )


def _refuse_misfits(call: LayerCall) -> None:
    for x, extent in zip(call.tensors, call.extents, strict=True):
        if extent is not None and not extents.fits(extent, x):
            raise ValueError(
                f"{call.place} got a mask of shape {extent.mask.shape} for inputs of shape "
                f"{x.shape}. Give a mask with the batch axis and one or more leading spatial axes "
                "of the inputs, and no channel axis."
            )


def _is_stock(layer: Any) -> bool:
    """Whether all of a layer's own code is that of Keras or rfpad."""
    is_theirs = type(layer).__module__.startswith(("keras.", "rfpad."))
    holds_code = isinstance(layer, keras.layers.Lambda | keras.layers.Pipeline | keras.Model)
    return is_theirs and not holds_code


def _survey(call: LayerCall) -> tuple[LayerCall, Survey]:
    findings, key = _findings(call.layer), ("survey", _fingerprint(call, sizes=False))
    call, findings[key] = survey(call, findings.get(key))
    return call, findings[key]


def _proof(call: LayerCall) -> Proof:
    findings, key = _findings(call.layer), ("proof", _fingerprint(call, sizes=True))
    if key not in findings:
        findings[key] = prove(call, follow)
    proof: Proof = findings[key]
    return proof


def _findings(layer: Any) -> Findings:
    findings: Findings = vars(layer).setdefault(FINDINGS, Findings())
    if len(findings) > _MOST_FINDINGS:
        findings = vars(layer)[FINDINGS] = Findings()
    return findings


def _fingerprint(call: LayerCall, *, sizes: bool) -> Hashable:
    """What a layer's code can branch on: its arguments, and the settings of all layers in it."""
    tensors = []
    for x, extent in zip(call.tensors, call.extents, strict=True):
        hidden = () if extent is None else (0, *extent.axes)
        shape = tuple(n if sizes and a not in hidden else None for a, n in enumerate(x.shape))
        tensors.append((x.dtype, shape, hidden))
    others = [_summary(leaf) for leaf in call.leaves if not isinstance(leaf, tf.Tensor)]
    settings = [(key, _summary(value)) for key, value in _settings(call.layer)]
    context = call.inherited.get("training"), calls.CHANNELS_FIRST.get()
    return (*tensors, *call.bound.arguments, *others, *settings, _summary(context))


def _settings(outer: Any) -> Iterator[tuple[str, Any]]:
    for _, layer in named_layers(outer):
        yield "trainable", getattr(layer, "trainable", None)
        own = not _is_stock(layer) and private.graph_model(layer) is None
        for key, value in vars(layer).items():
            if key not in ("built", "call", "history") and (
                not key.startswith("_") or (own and isinstance(value, _PLAIN) and key != "_called")
            ):
                yield key, value
        code = layer.function if isinstance(layer, keras.layers.Lambda) else type(layer).call
        if own and inspect.isfunction(code):
            cells = [cell for cell in code.__closure__ or () if repr(cell).count("empty") != 1]
            yield "closure", [cell.cell_contents for cell in cells]
            yield "globals", [code.__globals__.get(name) for name in code.__code__.co_names]


def _summary(value: Any) -> Hashable:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple) and len(value) < 64:
        return tuple(map(_summary, value))
    if isinstance(value, dict) and len(value) < 64:
        return tuple((_summary(key), _summary(item)) for key, item in value.items())
    if isinstance(value, slice):
        return repr(value)
    if isinstance(value, np.ndarray) or tf.is_tensor(value):
        return str(value.shape)
    return id(value if inspect.isfunction(value) else type(value))
