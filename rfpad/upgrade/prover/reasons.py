"""Verdicts in words: when a layer changes, and what that rests on."""

from rfpad.core.axes import SlidingAxis
from rfpad.core.plan import Plan
from rfpad.proof import PlanDifference, compare
from rfpad.upgrade.prover.coverage import plans_may_differ
from rfpad.upgrade.prover.move import Move

_SHORTER = "when a sequence is shorter than the longest in its batch"
_RESIDUES_NAMED = 4


def condition(move: Move, difference: PlanDifference) -> str:
    """Complete the sentence "It changes ..."."""
    kind, (old, new) = difference.kind, move.plans()
    old_refusal, new_refusal = move.refusals()
    if old_refusal or new_refusal:
        return f"{'into' if new_refusal else 'from'} an error, because {new_refusal or old_refusal}"
    if kind is None:
        return "in its number of outputs, at some sizes"
    if difference.extent == "tail":
        return f"only in its tail, past the output length, {_SHORTER}"
    if difference.ragged:
        return _SHORTER
    if not move.layer.windows:
        if not kind.same_cells:
            return "whenever the last cells matter: the padding pushes them out of its window"
    elif moved := _moved_windows(move, old, new):
        return moved
    if not move.layer.op.endswith("max_pool"):
        if old.zero_padding == new.zero_padding:
            return "in the divisor of each mean whose window reaches past the input's end"
        counts = "comes to count" if new.zero_padding else "no longer counts"
        return f"in each window that reaches the padding, which {counts} in the mean"
    if all(kind.empty):
        return "in each window that holds only padding, which gives 0 or the lowest value"
    return "when a window that reaches the padding holds only negative values"


def assumptions(move: Move, differences: list[PlanDifference]) -> list[str]:
    """List what a change assumes about the input, with the config key that would settle it."""
    inputs, sentences = move.inputs, []
    if "lengths" in inputs.unsaid and any(each.ragged for each in differences):
        sentences.append(
            "This assumes that it is called with lengths; if not, say lengths = false."
        )
    if "ragged" in inputs.unsaid and any(each.ragged > 1 for each in differences):
        first_only = ", ".join(["true"] + ["false"] * (move.layer.rank - 1))
        sentences.append(
            f"This assumes lengths on more than one axis; if not, say lengths = [{first_only}]."
        )
    needs_negatives = any(
        each.kind and each.kind.same_cells and not each.ragged and not all(each.kind.empty)
        for each in differences
    )
    if move.layer.op.endswith("max_pool") and needs_negatives:
        fix = "; if not, say nonnegative = true" if "nonnegative" in inputs.unsaid else ""
        sentences.append(f"This assumes that its input can be below 0{fix}.")
    if any(each.kind is None and _has_empty_window(move, each) for each in differences):
        sentences.append(
            "The extra window holds no cell of the input. The witness shows 0 or -inf for it, "
            "where the toolkit may return any number."
        )
    if "size" in inputs.unsaid and _depends_on_size(move):
        sentences.append("This assumes that its input can have any size; if not, state its size.")
    return sentences


def _has_empty_window(move: Move, difference: PlanDifference) -> bool:
    return not any(move.refusals()) and any(
        axis.has_empty_window(position.size)
        for plan in move.plans()
        for axis, position in zip(plan.axes, difference.positions, strict=True)
    )


def why_unchanged(move: Move, stated: Move) -> str:
    """Say why a layer is unchanged. `move` is one variant of the layer as it is `stated`."""
    if move.inputs != stated.inputs:
        return "Every window gives the same result."
    if all(move.refusals()):
        return f"It raises before and after, because {move.refusals()[1]}."
    if not plans_may_differ(move.old, move.new):
        return "No flag differs."
    (old, new), inputs = move.plans(), move.inputs
    if old == new:
        return "The same cells are read in the same way."
    needed = []
    for fact, without in (
        ("its input is never below 0", inputs._replace(nonnegative=False)),
        (f"its input's size is {_sizes(move)}", inputs._replace(sizes=(None,) * len(old.axes))),
        ("it is called without lengths", inputs._replace(ragged=len(old.axes))),
    ):
        if without != inputs and not compare(old, new, without).is_equal:
            needed.append(fact)
    return "Every window gives the same result" + (
        f", given that {' and '.join(needed)}." if needed else "."
    )


def _sizes(move: Move) -> str:
    return " x ".join("any" if size is None else str(size) for size in move.inputs.sizes)


def _shifted_residues(old: Plan, new: Plan, index: int) -> tuple[list[int], int]:
    """List the sizes, modulo the stride, at which the padding in front differs."""
    before, after = old.axes[index], new.axes[index]
    if before == after:
        return [], 1
    if not isinstance(before, SlidingAxis) or not isinstance(after, SlidingAxis):
        return [0], 1
    stride = before.window.stride
    return [n for n in range(stride) if before.front(n) != after.front(n)], stride


def _depends_on_size(move: Move) -> bool:
    axes = range(len(move.layer.windows))
    found = (_shifted_residues(*move.plans(), index) for index in axes)
    return any(0 < len(residues) < stride for residues, stride in found)


def _moved_windows(move: Move, old: Plan, new: Plan) -> str:
    clauses = []
    for index, size in enumerate(move.inputs.sizes):
        residues, stride = _shifted_residues(old, new, index)
        if len(residues) == stride or (size is not None and size % stride in residues):
            axis = f" of spatial axis {index}" if move.layer.rank > 1 else ""
            return f"on nearly every input: the windows{axis} move"
        if residues and size is None:
            is_sequence = index == 0 and move.inputs.ragged
            whole = "the input" if move.layer.rank == 1 else f"spatial axis {index}"
            subject = "the longest sequence" if is_sequence else whole
            noun = "length" if is_sequence else "size"
            clauses.append(f"{subject} has {_residues_in_words(residues, stride, noun)}")
    return "when " + " or ".join(clauses) if clauses else ""


def _residues_in_words(residues: list[int], stride: int, noun: str) -> str:
    if stride == 2:
        return f"an {'odd' if residues[0] else 'even'} {noun}"
    others = sorted(set(range(stride)) - set(residues))
    verb, named = ("is", residues) if len(residues) <= len(others) else ("is not", others)
    listed = " or ".join(map(str, named))
    if len(named) > _RESIDUES_NAMED:  # the padding falls steadily from residue 1 on to residue 0
        first, last = min(n or stride for n in named), max(n or stride for n in named)
        is_run = last - first + 1 == len(named)
        listed = f"{first} to {last}" if is_run else listed
    return f"a {noun} that {verb} {listed}, modulo {stride}"
