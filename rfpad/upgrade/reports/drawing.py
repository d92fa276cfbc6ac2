"""The windows of one axis, before and after, drawn over the input."""

import string
from collections.abc import Iterator

from rfpad.core.axes import GlobalAxis, SlidingAxis
from rfpad.core.plan import PastLength, Plan
from rfpad.proof import PlanDifference
from rfpad.proof.receptive_field import OutputPosition, axis_plan, fold

_WIDEST = 26
_MOST_WINDOWS = 4
_LEGEND = {
    "0": "padding that is 0 and counts",
    "-": "left out",
    "?": "whatever lies past the length",
}

_Row = tuple[int, list[str], str]
"""A window: where it starts, what it holds, and a note."""


def draw(
    plans: tuple[Plan, Plan], difference: PlanDifference, labels: tuple[str, str]
) -> list[str]:
    """Draw the windows of the axis that differs. Return no lines if they would be too wide."""
    index = _axis_to_draw(plans, difference)
    position = difference.positions[index]
    spans = (axis.window.span for axis in plans[0].axes if not isinstance(axis, GlobalAxis))
    if max([position.size, *spans]) > _WIDEST:
        return []
    if plans[0].op == "conv_transpose":
        return _draw_transposed(plans, index, position, labels)
    marks = (".", ".")
    if plans[0].zero_padding != plans[1].zero_padding:
        marks = ("0", "-") if plans[0].zero_padding else ("-", "0")
    sides = [
        list(_rows(plan, index, position, mark)) for plan, mark in zip(plans, marks, strict=True)
    ]
    rows = [row for side in sides for row in side]
    low = min([0, *(start for start, _, _ in rows)])
    high = max([position.size, *(start + len(cells) for start, cells, _ in rows)])
    if high - low > 2 * _WIDEST:
        return []

    title = "input" if len(plans[0].axes) == 1 else f"axis {index}"
    width = max(map(len, (title, *labels))) + 3
    header = [_cell(at, position) if 0 <= at < position.size else "." for at in range(low, high)]
    lines = [f"{title:{width}} {' '.join(header)}"]
    for label, side in zip(labels, sides, strict=True):
        drawn = [f"{'  ' * (start - low)}[{' '.join(cells)}]{note}" for start, cells, note in side]
        lines += [f"{'' if i else label:{width}}{row}" for i, row in enumerate(drawn or ["none"])]
    used = {cell for _, cells, _ in rows for cell in cells} | set(header)
    if used & set(_LEGEND):
        lines.append(
            "  ".join(f"({mark} {text})" for mark, text in _LEGEND.items() if mark in used)
        )
    return lines


def _axis_to_draw(plans: tuple[Plan, Plan], difference: PlanDifference) -> int:
    def interest(index: int) -> tuple[bool, ...]:
        position = difference.positions[index]
        old, new = (axis_plan(plan, index) for plan in plans)
        before, after = old.receptive_field(*position), new.receptive_field(*position)
        return (
            old.axis.output_size(position.size) != new.axis.output_size(position.size),
            position.output >= old.axis.output_size(position.length),
            before[:2] != after[:2],
            before != after,
        )

    return max(range(len(difference.positions)), key=interest)


def _cell(index: int, position: OutputPosition) -> str:
    return string.ascii_lowercase[index] if index < position.length else "?"


def _shown(count: int, position: OutputPosition) -> range:
    first = max(0, min(position.output - _MOST_WINDOWS // 2, count - _MOST_WINDOWS))
    return range(first, min(count, first + _MOST_WINDOWS))


def _rows(plan: Plan, index: int, position: OutputPosition, padding: str) -> Iterator[_Row]:
    axis = plan.axes[index]
    end = position.length if plan.past_length is PastLength.PADDING else position.size

    def content(at: int) -> str:
        if plan.padding_mode != "zeros" and end:
            return _cell(fold(at, end, plan.padding_mode), position)
        if not 0 <= at < end:
            hangs = isinstance(axis, SlidingAxis) and axis.overhang and at >= end + axis.back(end)
            return "-" if hangs else padding
        if at >= position.length and plan.past_length is PastLength.BLANKED:
            return "-" if plan.op.endswith("max_pool") else "0"
        return _cell(at, position)

    if isinstance(axis, GlobalAxis):
        yield -axis.before, [content(at - axis.before) for at in range(end)], ""
    elif isinstance(axis, SlidingAxis):
        front = axis.front(end if axis.per_sequence else position.size)
        for output in _shown(axis.output_size(position.size), position):
            start, window = output * axis.window.stride - front, axis.window
            cells = [
                " " if at % window.dilation else content(start + at) for at in range(window.span)
            ]
            yield start, cells, _tail_note(plan, output >= axis.output_size(position.length))


def _tail_note(plan: Plan, in_tail: bool) -> str:
    return ("  tail, set to 0" if plan.zero_tail else "  tail") if in_tail else ""


def _draw_transposed(
    plans: tuple[Plan, Plan], index: int, position: OutputPosition, labels: tuple[str, str]
) -> list[str]:
    """One bracket for each output, with the input cells that add to it."""
    width = max(map(len, labels)) + 3
    lines = [f"{'input':{width}}{' '.join(_cell(at, position) for at in range(position.size))}"]
    for plan, label in zip(plans, labels, strict=True):
        side, outputs = axis_plan(plan, index), []
        for output in _shown(side.axis.output_size(position.size), position):
            cells = " ".join(
                _cell(at, position) for at in side.receptive_field(*position[:2], output).cells
            )
            is_zero = plan.zero_tail and output >= side.axis.output_size(position.length)
            outputs.append(f"y{output} = {0 if is_zero else f'[{cells}]'}")
        lines.append(f"{label:{width}}{'   '.join(outputs)}")
    return lines
