"""An input that shows a difference, run through the real ops to get both outputs."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rfpad import engine
from rfpad.core.axes import SlidingAxis
from rfpad.core.limits import MAX_WITNESS_CELLS
from rfpad.histories import Behavior
from rfpad.proof import PlanDifference, cases
from rfpad.proof.receptive_field import axis_plan
from rfpad.upgrade.prover.move import Move

_MAX_PADDED_CELLS = 2**24
_MAX_PRODUCTS = 2**29

Array = NDArray[np.float32]


class Witness(NamedTuple):
    """An input, and the different outputs that the old and the new behavior give for it."""

    move: Move
    """The layer and the behaviors, with the input sizes of this witness."""
    difference: PlanDifference
    arrays: dict[str, Array]
    lengths: list[Any] | None
    old: Array
    new: Array

    @property
    def output_index(self) -> tuple[int, ...]:
        """The index at which the two outputs differ."""
        return (len(self.old) - 1, 0, *(position.output for position in self.difference.positions))

    def to_json(self) -> dict[str, Any]:
        move = self.move
        args = {name: plain(array) for name, array in self.arrays.items()} | move.layer.arguments()
        args.pop("groups", None)  # one channel is one group
        if self.lengths is not None:
            args["lengths"] = self.lengths
        found = {"op": move.layer.op, "args": args, "from": plain(self.old), "to": plain(self.new)}
        if move.layer.onnx:
            found["opset"] = move.layer.onnx.opset
        for key, refusal in zip(("from", "to"), move.refusals(), strict=True):
            if refusal:
                found |= {key: None, f"{key}_error": refusal}
        before, after = (move.layer_at(each).arguments() for each in (move.old, move.new))
        if not before == after == move.layer.arguments():
            for key, imported in (("from_args", before), ("to_args", after)):
                found[key] = {k: v for k, v in imported.items() if args.get(k, v) != v}
        return found


def plain(array: Array) -> Any:
    """Convert an array to nested lists, with strings for the numbers that JSON lacks."""
    if np.isfinite(array).all():
        return array.tolist()
    cells = array.astype(object)
    cells[~np.isfinite(array)] = [str(cell) for cell in array[~np.isfinite(array)]]
    return cells.tolist()


@functools.lru_cache(maxsize=32)
def find_witness(move: Move, max_cells: int = MAX_WITNESS_CELLS) -> Witness | None:
    """Find a witness for a layer that changes. Return `None` if it is too large to run."""
    move = _shrunk(move, max_cells)
    difference = move.compare().difference
    assert difference is not None
    if _is_too_large(move, difference):
        return None
    lengths = _lengths(move, difference)
    for arrays in _candidates(move, difference, 1 if lengths is None else len(lengths)):
        old, new = (_run(move, each, arrays, lengths) for each in (move.old, move.new))
        witness = Witness(move, difference, arrays, lengths, old, new)
        if difference.kind is None or not math.isclose(
            old[witness.output_index], new[witness.output_index], rel_tol=1e-3
        ):
            return witness
    # Means over very many cells differ by little.
    if old[witness.output_index] == new[witness.output_index]:
        raise AssertionError(f"the checker and the ops disagree on {move}")
    return witness


def _run(move: Move, behavior: Behavior, arrays: dict[str, Array], lengths: Any) -> Array:
    layer = move.layer_at(behavior)._replace(groups=1)
    x, weight, bias = (arrays.get(name) for name in ("x", "weight", "bias"))
    y: Array = engine.compute(layer, behavior, x, weight, bias, lengths)[0]
    return y


def _shrunk(move: Move, max_cells: int) -> Move:
    """Shorten large fixed sizes by whole strides, which keeps what happens at the edges."""
    sizes, full = move.inputs.sizes, move.compare().difference
    if math.prod(size or 1 for size in sizes) <= max_cells or full is None:
        return move
    pairs = list(zip(*(plan.axes for plan in move.plans()), strict=True))
    strides = [old.window.stride if isinstance(old, SlidingAxis) else 1 for old, _ in pairs]
    for floors in (
        [cases.short_length(old) + 1 for old, _ in pairs],
        [cases.settled_length(*pair) for pair in pairs],
    ):
        smaller = tuple(
            size if size is None or size < floor else floor + (size - floor) % stride
            for size, floor, stride in zip(sizes, floors, strides, strict=True)
        )
        trial = move._replace(inputs=move.inputs._replace(sizes=smaller))
        found = trial.compare().difference
        if found and (found.extent, found.ragged) == (full.extent, full.ragged):
            return trial
    return move


def _is_too_large(move: Move, difference: PlanDifference) -> bool:
    plan, sizes = move.plan_at(move.old), [position.size for position in difference.positions]
    counts = [axis.output_size(size) for axis, size in zip(plan.axes, sizes, strict=True)]
    windows = move.layer.windows
    slid = sizes if plan.op == "conv_transpose" else counts
    padded = math.prod(n * w.stride + w.span for n, w in zip(slid, windows, strict=False))
    return (
        max(padded, math.prod(sizes), math.prod(counts)) > _MAX_PADDED_CELLS
        or math.prod(slid) * math.prod(move.layer.kernel) > _MAX_PRODUCTS
    )


def _lengths(move: Move, difference: PlanDifference) -> list[Any] | None:
    """Choose the lengths: a full sequence, and then the one that shows the difference."""
    always = move.inputs.ragged and "lengths" not in move.inputs.unsaid
    ragged = difference.positions[: difference.ragged or bool(always)]
    if not ragged:
        return None
    full, short = [position.size for position in ragged], [position.length for position in ragged]
    rows = [full] if full == short else [full, short]
    return [row[0] for row in rows] if len(ragged) == 1 else rows


def _candidates(move: Move, difference: PlanDifference, rows: int) -> Iterator[dict[str, Array]]:
    """Yield inputs to try: first those that are easy to read, then single spikes."""
    shape = (rows, 1, *(position.size for position in difference.positions))
    weights: dict[str, Array] = {}
    if move.layer.op.startswith("conv"):
        weights["weight"] = _counting((1, 1, *move.layer.kernel))
    ramp = np.broadcast_to(_counting(shape[2:]), shape)
    kind = difference.kind
    needs_negatives = kind and kind.same_cells and kind.holds_zero(0) != kind.holds_zero(1)
    yield {"x": -ramp if needs_negatives and not move.inputs.nonnegative else ramp, **weights}
    if not move.inputs.nonnegative:
        yield {"x": -ramp, **weights}
    for cell in _distinguishing_cells(move, difference):
        spike = np.zeros(shape, np.float32)
        spike[(-1, 0, *cell)] = 1 if weights else math.prod(move.layer.kernel or shape)
        yield {"x": spike, **weights}
        if weights:  # distinct weights tell the kernel cells apart, and random ones their sums
            kernel = weights["weight"].shape
            drawn = np.random.default_rng(0).integers(1, 1000, kernel).astype(np.float32)
            yield {"x": spike, "weight": drawn}
    if weights:  # no cell is read, so only a bias can show
        yield {"x": ramp, **weights, "bias": np.ones(1, np.float32)}


def _counting(shape: tuple[int, ...]) -> Array:
    """Fill an array with 1, 2, 3 and so on. It starts over early, so that sums stay exact."""
    return (np.arange(math.prod(shape)) % 23 + 1).reshape(shape).astype(np.float32)


def _distinguishing_cells(move: Move, difference: PlanDifference) -> Iterator[list[int]]:
    """Yield cells that one plan reads and, where possible, the other does not."""
    fields = [
        [
            axis_plan(plan, axis).receptive_field(*position).cells
            for axis, position in enumerate(difference.positions)
        ]
        for plan in move.plans()
    ]
    for mine, theirs in (fields, fields[::-1]):
        if all(mine):
            yield [min(set(a) - set(b) or a) for a, b in zip(mine, theirs, strict=True)]
            yield [cells[-1] for cells in mine]
