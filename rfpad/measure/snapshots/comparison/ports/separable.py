"""A separable conv of Keras against the two convs that stand for it."""

from collections.abc import Iterator

from rfpad.measure.snapshots.comparison.ports.layers import Layer, Stage
from rfpad.measure.snapshots.comparison.ports.options import built_in_activations
from rfpad.measure.snapshots.comparison.ports.reason import Reason
from rfpad.measure.snapshots.comparison.ports.weights import (
    Weight,
    differing_weight,
    named_weights,
    weights_of,
)
from rfpad.measure.snapshots.comparison.ports.windows import differing_windows


def pointwise_after(stage: Stage, other: Stage) -> Layer | None:
    """The second of the two convs, if `stage` is the first and `other` is a separable conv."""
    core = stage.core
    is_grouped = (core.option("groups") or core.option("group") or 1) > 1
    is_first = other.core.family == "separable" and core.family == "conv" and is_grouped
    return core.next("conv") if is_first else None


def differing_halves(old: Stage, new: Stage) -> Iterator[Reason]:
    whole, split = (old, new) if old.core.family == "separable" else (new, old)
    if (pointwise := pointwise_after(split, whole)) is None:
        return
    yield from differing_windows(old, new)
    second = Stage.starting_at(pointwise)
    is_folded = (whole.core.next("batch_norm") is None) != (second.norm is None)
    partners = {
        "depthwise_kernel": weights_of(split).get("weight"),
        "pointwise_kernel": weights_of(second).get("weight"),
        # Two convs may share the bias out between them.
        "bias": None
        if is_folded or "bias" in weights_of(split)
        else weights_of(second).get("bias"),
    }
    for own, name, tensor in named_weights(whole.core):
        if partner := partners.get(own):
            axes, is_second = tuple(range(len(tensor.shape))), own == "pointwise_kernel"
            channels = axes[-2:][::-1] if is_second else axes[-2:]
            weight = Weight(whole.core, name, tensor, (*channels, *axes[:-2]))
            before, after = (weight, partner) if whole is old else (partner, weight)
            role = "bias" if own == "bias" else "weight"
            yield from differing_weight(role, before, after, is_folded=is_folded and is_second)
    yield from built_in_activations(*((whole, second) if whole is old else (second, whole)))
