"""One layer that an exporter has written as several nodes."""

from collections.abc import Iterator

from rfpad.measure.snapshots.comparison.ports.layers import ONNX, Layer, Stage
from rfpad.measure.snapshots.comparison.ports.layouts import cells, squeezed
from rfpad.measure.snapshots.comparison.ports.reason import Reason
from rfpad.measure.snapshots.summary import distance

_MOST_NODES = 12
_ARITHMETIC = ("ReduceMean", "Sub", "Pow", "Add", "Sqrt", "Div", "Mul", "Reciprocal", "Cast")


def nodes_after(start: Layer) -> list[Layer]:
    """A node and those that follow it, up to the next one that mixes channels."""
    found = [start]
    for layer in found:
        for user in layer.users:
            is_heavy = user.family in ("conv", "conv_transpose", "linear", "recurrent")
            if user not in found and not is_heavy and len(found) < _MOST_NODES:
                found.append(user)
    return found


def recognize_norm(start: Layer) -> None:
    """Let the first node of a spelt-out layer norm or group norm stand for the whole."""
    if start.framework != ONNX:
        return
    last = start
    if start.kind == "ReduceMean":
        steps = [step for step in nodes_after(start) if step.kind in _ARITHMETIC]
        root = next((step for step in steps if step.kind == "Sqrt"), None)
        is_centred = any(user.kind == "Sub" for user in start.users)
        if not (is_centred and root and root.sources and len(root.users) == 1):
            return
        given = [*root.sources[0].call.weights.values()]
        if root.sources[0].kind == "Add" and given and given[0].whole.sample.size == 1:
            start.implied["epsilon"] = root.sources[0], float(str(given[0].whole.sample[0]))
        start.family, last = "norm", root.users[0]
    elif start.kind != "InstanceNormalization":
        return
    if (scale := last.next("Mul")) and scale.call.weights:
        start.scale = scale


def computed_weights(old: Stage, new: Stage) -> Iterator[Reason]:
    """Compare what a weight is computed from, as under weight normalization."""
    for own, other in ((new.core, old.core), (old.core, new.core)):
        for maker in own.weight_makers:
            for path, tensor in maker.call.weights.items():
                alike = {
                    p: t for p, t in other.call.weights.items() if squeezed(t) == squeezed(tensor)
                }
                gaps = (distance(t.whole, tensor.whole, cells(t)).error for t in alike.values())
                if len(tensor.shape) > 1 and min(gaps, default=0) > 1e-3:
                    names = [path.rpartition(":")[2], next(iter(alike))]
                    after, before = names if own is new.core else names[::-1]
                    sentence = (
                        f"Its weight {after} holds other values than {before} of the old side."
                    )
                    layers = (other, maker) if own is new.core else (maker, other)
                    yield Reason(*layers, [sentence], weights=(after,))
