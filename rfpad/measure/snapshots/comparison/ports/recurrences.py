"""Why two recurrent layers differ, apart from their activations and their kernels."""

from collections.abc import Iterator

import numpy as np

from behavior_versions.distance import epsilon, is_rounding
from rfpad.measure.snapshots.comparison.ports.layers import KERAS, ONNX, TORCH, Layer
from rfpad.measure.snapshots.comparison.ports.layouts import is_whole
from rfpad.measure.snapshots.comparison.ports.reason import Reason
from rfpad.measure.snapshots.comparison.ports.weights import GATES, is_stacked, named_weights
from rfpad.measure.snapshots.records import TensorRecord


def differing_course(old: Layer, new: Layer) -> Iterator[Reason]:
    """For layers that get the same cells in the same order, but may walk through them otherwise."""
    if (is_first := _is_batch_first(old)) != _is_batch_first(new):
        axes = ("first", "second") if is_first else ("second", "first")
        sentence = "It takes its input's {} axis for time, and the old side the {}. ".format(*axes)
        if new.framework == TORCH:
            options = {"batch_first": (str(is_first), str(not is_first))}
            yield Reason(old, new, [f"{sentence}Write batch_first={is_first}."], options)
        else:
            yield Reason(old, new, [f"{sentence}Swap those two axes before it."])
    elif (is_back := is_backwards(old)) != is_backwards(new):
        if is_stacked(old) or is_stacked(new):  # One layer may stand for both directions.
            return
        sentence = f"Only the {'old' if is_back else 'new'} side reads the sequence backwards."
        advice = f"Write go_backwards={is_back}." if new.framework == KERAS else ""
        if new.framework == TORCH:
            advice = "Flip the time axis of its input."
        yield Reason(old, new, [f"{sentence} {advice}".strip()])


def differing_biases(old: Layer, new: Layer) -> Iterator[Reason]:
    """Keras has one bias where torch has two. ONNX holds the gates in an order of its own."""
    is_alike = old.kind.removeprefix("Simple") == new.kind.removeprefix("Simple")
    if not is_alike or is_stacked(old) or is_stacked(new):
        return
    olds, news = _biases(old), _biases(new)
    if not (olds and news):
        return
    names, theirs = " and ".join(news), " and ".join(olds)
    before, after = ([t.whole.sample for t in side.values()] for side in (olds, news))
    if any(map(np.any, before)) and not any(map(np.any, after)):
        sentence = f"Its bias was left out: there is only 0 in {names}."
    elif ONNX in (old.framework, new.framework):
        return
    elif new.kind == "GRU":
        first, second = np.concatenate(before), np.concatenate(after)
        is_known = all(map(is_whole, (*olds.values(), *news.values())))
        third = int(new.option("units") or new.option("hidden_size") or 0)
        if not is_known or np.array_equal(first[:third], first[third : 2 * third]):
            return
        if not np.array_equal(first, second):
            return
        sentence = f"Its bias {GATES}"
    else:
        # Vectors of one length are sampled at the same places.
        if len({tensor.shape for tensor in (*olds.values(), *news.values())}) > 1:
            return
        dtype = max("float32", *(t.dtype for t in (*olds.values(), *news.values())), key=epsilon)
        if is_rounding(np.sum(before, axis=0), np.sum(after, axis=0), dtype):
            return
        sentence = (
            f"Its bias is the sum of {names}, which is not {theirs} of the old side. Copy that "
            "into the first, and set the second to 0."
            if len(news) > 1
            else f"Its bias {names} is not the sum of {theirs} of the old side. Copy that sum."
        )
    yield Reason(old, new, [sentence], weights=tuple(news))


def lone_mask(old: Layer, new: Layer) -> Iterator[Reason]:
    """Keras skips the steps that its mask marks, and a layer that gets no lengths cannot."""
    for side, layer, other in (("old", old, new), ("new", new, old)):
        masks = [t for path, t in layer.call.inputs.items() if t and path.endswith("mask")]
        is_told = any(t and not epsilon(t.dtype) for t in other.call.inputs.values())
        if not is_told and any(not mask.whole.sample.all() for mask in masks):
            sentence = (
                f"Only the {side} side gets a mask, and skips the steps that it marks as padding. "
                "Compare sequences without padding first."
            )
            yield Reason(old, new, [sentence])


def _biases(layer: Layer) -> dict[str, TensorRecord]:
    prefix = "B" if layer.framework == ONNX else "bias"
    return {name: tensor for own, name, tensor in named_weights(layer) if own.startswith(prefix)}


def _is_batch_first(layer: Layer) -> bool:
    if layer.framework == KERAS:
        return not layer.option("time_major")
    return bool(layer.option("batch_first") or layer.option("layout"))


def is_backwards(layer: Layer) -> bool:
    return bool(layer.option("go_backwards") or layer.option("direction") == "reverse")
