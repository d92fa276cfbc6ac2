"""Comparing two layers' weights, which each framework names and lays out in its own way."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from behavior_versions.distance import epsilon, is_rounding
from rfpad.measure.frameworks.base import Array
from rfpad.measure.snapshots.axes import Order, Shape, grid_of, grid_shape, natural_order
from rfpad.measure.snapshots.comparison.ports.layers import KERAS, ONNX, Layer, Stage
from rfpad.measure.snapshots.comparison.ports.layouts import cells
from rfpad.measure.snapshots.comparison.ports.reason import Reason
from rfpad.measure.snapshots.records import TensorRecord
from rfpad.measure.snapshots.summary import distance

_ROLES = {
    "weight": "weight kernel depthwise_kernel gamma embeddings alpha weight_ih_l0 W scale Scale "
    "slope data",
    "bias": "bias beta B C",
    "mean": "running_mean moving_mean input_mean",
    "variance": "running_var moving_variance input_var",
    "recurrent weight": "recurrent_kernel weight_hh_l0",
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names.split()}
INITIAL = {"weight": 1, "bias": 0, "mean": 0, "variance": 1}


class Weight(NamedTuple):
    layer: Layer
    name: str
    tensor: TensorRecord
    order: Order
    """The order of its axes that gives torch's layout."""

    @property
    def shape(self) -> Shape:
        sizes = [self.tensor.shape[axis] for axis in self.order]
        if self.is_multiplied:
            sizes[:2] = [sizes[0] * sizes[1]]
        return tuple(size for size in sizes if size != 1)

    @property
    def is_multiplied(self) -> bool:
        """Whether it is a depthwise kernel of Keras, with its outputs spread over two axes."""
        rank = len(self.order)
        is_depthwise = self.layer.framework == KERAS and self.order[:2] == (rank - 2, rank - 1)
        return is_depthwise and rank > 2 and self.tensor.shape[-1] > 1

    @property
    def is_turned(self) -> bool:
        return natural_order(self.tensor.shape) != tuple(
            axis for axis in self.order if self.tensor.shape[axis] != 1
        )

    def sample(self, *, is_whole: bool) -> Array | None:
        """All cells or their grid, in torch's layout."""
        tensor = self.tensor
        if tensor.whole.sample.size == cells(tensor):
            array = tensor.whole.sample.reshape(tensor.shape)
            if self.is_multiplied:
                array = array.transpose(self.order).reshape(-1, 1, *tensor.shape[:-2])
                return array if is_whole else grid_of(array)
            return (array if is_whole else grid_of(array)).transpose(self.order)
        if tensor.grid is None or self.is_multiplied:
            return None
        return tensor.grid.reshape(grid_shape(tensor.shape)).transpose(self.order)

    def holds_only(self, value: float | None) -> bool:
        return bool((self.tensor.whole.sample == value).all())


def weights_of(stage: Stage) -> dict[str, Weight]:
    """The weights whose part in the computation is known, by that part."""
    found = {}
    for layer in filter(None, (stage.core.scale or stage.core, stage.bias)):
        for own, name, tensor in named_weights(layer):
            role = "weight" if layer is stage.core.scale else _role(layer, own)
            if role and epsilon(tensor.dtype) and tensor.whole.sample.size:
                found[role] = Weight(layer, name, tensor, _order(layer, len(tensor.shape)))
    return found


def have_one_kernel(old: Stage, new: Stage) -> bool:
    before, after = weights_of(old).get("weight"), weights_of(new).get("weight")
    return bool(before and after and _agree(before, after, is_folded=is_folded(old, new)))


def is_folded(old: Stage, new: Stage) -> bool:
    """Whether just one side has a batch norm next, so that the other's weights may hold it."""
    return (old.norm is None) != (new.norm is None)


def differing_weights(old: Stage, new: Stage) -> Iterator[Reason]:
    olds, news, folded = weights_of(old), weights_of(new), is_folded(old, new)
    for role in ["weight"] if folded else _ROLES:
        before, after = olds.get(role), news.get(role)
        if before and after and "GRU" in (old.core.kind, new.core.kind):
            if after.holds_only(0) and not before.holds_only(0):
                yield _reason(before, after, "was left out: it holds only 0.")
            elif _agree(before, after, is_folded=False) and not after.holds_only(0):
                yield _reason(before, after, GATES)
        elif before and after:
            yield from differing_weight(role, before, after, is_folded=folded)
        elif role == "bias" and "weight" in olds.keys() & news.keys():
            yield from _lone_bias(old, new, before, after)


def differing_weight(role: str, old: Weight, new: Weight, *, is_folded: bool) -> Iterator[Reason]:
    if _agree(old, new, is_folded=is_folded) is False:
        yield _reason(old, new, _how(role, old, new, is_folded))


GATES = (
    "has its gates in the old side's order. Keras has update, reset, new, and torch has reset, "
    "update, new: swap the first two thirds of each weight and bias."
)


def _lone_bias(
    old: Stage, new: Stage, before: Weight | None, after: Weight | None
) -> Iterator[Reason]:
    lacking = new if before else old
    # Code that no module shows may add the bias, and so may a later node.
    if (not lacking.core.users and lacking.core.framework == ONNX) or lacking.core.next("add"):
        return
    if before and not before.holds_only(0):
        sentence = f"It has no bias, and the old side has one, {before.name}. Add it."
        yield Reason(old.core, new.core, [sentence], weights=(before.name,))
    elif after and not after.holds_only(0):
        sentence = f"It has a bias, {after.name}, and the old side has none. Leave it out."
        yield Reason(old.core, after.layer, [sentence], weights=(after.name,))


def _reason(old: Weight, new: Weight, how: str) -> Reason:
    return Reason(old.layer, new.layer, [f"Its weight {new.name} {how}"], weights=(new.name,))


def _how(role: str, old: Weight, new: Weight, folded: bool) -> str:
    if new.holds_only(value := INITIAL.get(role)) or new.holds_only(value := 0):
        return f"was left out: it holds only {value}. Copy {old.name} into it."
    copy = ""
    if len(old.order) == len(new.order):
        needed = tuple(old.order[axis] for axis in np.argsort(new.order))
        is_moved = needed != tuple(sorted(needed))
        how = f"with its axes in the order {needed}" if is_moved else "as it is"
        if old.is_multiplied:
            how += f", reshaped to {list(new.tensor.shape)}"
        elif new.is_multiplied:
            how = f"reshaped to {[new.tensor.shape[axis] for axis in new.order]}, then {how}"
        copy = f"Copy {old.name} {how}." * (not folded)
    samples = _samples(old, new)
    if samples and not _is_close(*samples, _coarser(old, new), folded):
        before, after = samples
        for how, undo in _slips(before.ndim, new.order):
            # The factors of a folded norm may be on either side.
            for pair in ((undo(before), after), (before, undo(after))):
                if _is_close(*pair, _coarser(old, new), folded):
                    return f"{how}. {copy}".strip()
    if (old.is_turned or new.is_turned) and _has_equal_cells(old, new):
        return f"was reshaped, where it has to be transposed. {copy}".strip()
    scaled = ", even allowing for the batch norm that is folded into one of them" * folded
    hint = f" {copy}" if copy and (old.is_multiplied or new.is_multiplied) else ""
    return f"holds other values than {old.name} of the old side{scaled}.{hint}"


def _slips(rank: int, order: Order) -> Iterator[tuple[str, Callable[[Array], Array]]]:
    """The usual mistakes in copying a weight. Each undoes itself."""
    kernel = tuple(range(2, rank))
    if rank > 1:
        yield "is transposed: its inputs and outputs are swapped", lambda w: w.swapaxes(0, 1)
    if kernel:
        swapped = (0, 1, *kernel[::-1])
        yield "is transposed: its spatial axes are swapped", lambda w: w.transpose(swapped)
        yield "is flipped along its spatial axes", lambda w: np.flip(w, kernel)
    for axis, own in zip(range(rank), order, strict=False):
        yield f"is flipped along axis {own}", functools.partial(np.flip, axis=axis)


def _agree(old: Weight, new: Weight, *, is_folded: bool) -> bool | None:
    """None if the snapshots cannot tell."""
    if old.shape != new.shape:
        return None
    if not (is_folded or old.is_turned or new.is_turned):
        return _has_equal_cells(old, new)
    samples = _samples(old, new)
    if samples is None or (is_folded and old.layer.family == "conv_transpose"):
        return None
    return _is_close(*samples, _coarser(old, new), is_folded)


def _has_equal_cells(old: Weight, new: Weight) -> bool:
    gap = distance(old.tensor.whole, new.tensor.whole, cells(old.tensor))
    return gap.error <= 8 * epsilon(_coarser(old, new))


def _samples(old: Weight, new: Weight) -> tuple[Array, Array] | None:
    is_whole = all(w.tensor.whole.sample.size == cells(w.tensor) for w in (old, new))
    before, after = old.sample(is_whole=is_whole), new.sample(is_whole=is_whole)
    if before is None or after is None or before.size != after.size:
        return None
    return before, after.reshape(before.shape)


def _is_close(old: Array, new: Array, dtype: str, is_folded: bool) -> bool:
    if old.shape != new.shape:
        return False
    if is_folded and old.ndim:  # A batch norm scales each output channel.
        old, new = (array.reshape(len(array), -1).astype(float) for array in (old, new))
        old, new = (_unit_rows(array) for array in (old, new))
        old = old * np.sign((old * new).sum(1, keepdims=True))
        new = new * old.any(1, keepdims=True)
    return is_rounding(old, new, dtype)


def _unit_rows(array: Array) -> Array:
    norms = np.linalg.norm(array, axis=1, keepdims=True)
    return np.asarray(array / np.where(norms > 1e-20, norms, np.inf))


def _coarser(old: Weight, new: Weight) -> str:
    return max(old.tensor.dtype, new.tensor.dtype, "float32", key=epsilon)


def named_weights(layer: Layer) -> Iterator[tuple[str, str, TensorRecord]]:
    """Each weight with its name within the layer, and the name by which users know it."""
    for path, tensor in layer.call.weights.items():
        own, name = path.removeprefix(f"{layer.call.record.name}."), path
        if layer.framework == ONNX:
            own, _, name = own.partition(":")
        elif layer.framework == KERAS:
            own = own.partition(":")[2]
            name = f"{layer.call.record.name}/{own}".lstrip("/")
        yield own, name, tensor


def is_stacked(layer: Layer) -> bool:
    """Whether a recurrent layer holds the weights of several layers or directions."""
    is_two_way = layer.kind == "Bidirectional" or layer.option("bidirectional")
    is_two_way = is_two_way or layer.option("direction") == "bidirectional"
    return bool(is_two_way or layer.option("num_layers", 1) > 1)


def _role(layer: Layer, own: str) -> str | None:
    """A weight's part in the layer."""
    if layer.framework == ONNX:
        # The gates of a recurrent node are in another order, and the `B` of a `Mul` is no bias.
        if layer.family in ("recurrent", layer.kind):
            return None
        if layer.family == "linear" and own == "B":
            return "weight"
        return "bias" if layer.family == "bias" else _ROLE_OF.get(own)
    if layer.family == "recurrent" and (own == "bias" or is_stacked(layer)):  # torch has two.
        return None
    return _ROLE_OF.get(own)


def _order(layer: Layer, rank: int) -> Order:
    axes = tuple(range(rank))
    if layer.framework == ONNX:
        is_turned = layer.family == "linear" and rank == 2 and not layer.option("transB")
        return (1, 0) if is_turned else axes
    if layer.framework != KERAS or rank < 2:
        return axes
    if layer.kind.startswith(("Depthwise", "Separable")):
        return (*axes[-2:], *axes[:-2])
    is_kernel = layer.family in ("conv", "conv_transpose", "linear", "recurrent")
    return (axes[-1], axes[-2], *axes[:-2]) if is_kernel else axes
