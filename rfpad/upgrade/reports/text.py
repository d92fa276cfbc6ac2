"""The text report. It leads with the answer, and draws what words cannot show."""

import collections
import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from behavior_versions import Behavior
from behavior_versions.config import FORMATS, Entry
from behavior_versions.errors import printable
from rfpad import histories
from rfpad.core.layer import Layer
from rfpad.histories import DEFAULT
from rfpad.upgrade.prover.move import Move
from rfpad.upgrade.reports.report import LayerReport, Report

Paragraphs = Callable[[Report], list[list[str]]]

_WIDTH = 100
_SHOWN_CELLS = 16
_NAMES_LISTED = 6


def as_text(reports: Sequence[Report], paragraphs: Paragraphs | None = None) -> str:
    blocks = [block for report in reports for block in (paragraphs or _blocks)(report)]
    if len(reports) > 1:
        counts = collections.Counter(report.verdict for report in reports)
        blocks.append(
            [
                f"{len(reports)} files: {counts['changes']} with changes, "
                f"{counts['unknown']} unknown, {counts['unchanged']} unchanged"
            ]
        )
    return "\n\n".join("\n".join(printable(line).rstrip() for line in block) for block in blocks)


def move_in_words(report: Report) -> str:
    if report.old is None or report.new is None:
        return ""
    old, new = _labels(report.old, report.new)
    return f" from {old} to {new.removeprefix('version ')}"


def pin_lines(report: Report, pins: Mapping[str, Any]) -> list[str]:
    """Spell pins as the report's own file would."""
    if isinstance(report.new, histories.Behavior) and (lines := report.new.config_lines(pins)):
        return lines
    suffix = Path(report.path).suffix.lower() if report.origin == "config" else ""
    format = FORMATS.get(suffix, "toml")
    return [Entry(*pin).spelt(format) for pin in report.pins_as_json(pins).items()]


def _labels(old: Behavior, new: Behavior) -> tuple[str, str]:
    if old.version == new.version and old.history == new.history and old != new:
        return str(old), str(new)
    if old.history == new.history == DEFAULT:
        return f"version {old.version}", f"version {new.version}"
    return f"{old.history}:{old.version}", f"{new.history}:{new.version}"


def _blocks(report: Report) -> list[list[str]]:
    head = [f"{report.path}: {answer(report)}"]
    if report.kept_pins:
        head += wrap(f"The file's pins are kept: {', '.join(pin_lines(report, report.kept_pins))}")
    for word, behavior in (("From", report.old), ("To", report.new)):
        if behavior and not behavior.pins.items() <= report.kept_pins.items():
            head += wrap(f"{word}: {behavior}")
    blocks = [head]
    first_with: dict[str, str] = {}
    unchanged = collections.defaultdict(list)
    for layer in report.layers:
        if layer.verdict == "unchanged" and not layer.notes:
            unchanged[layer.reason].append(layer.name)
        else:
            blocks += layer_blocks(report, layer, first_with)
    for reason, names in unchanged.items():
        more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
        listed = wrap(f"unchanged: {', '.join(names[:_NAMES_LISTED])}{more}", indent="")
        blocks.append(listed + wrap(reason))
    blocks += [wrap(f"unknown: {doubt}", indent="") for doubt in report.doubts]
    blocks += [wrap(f"note: {note}", indent="") for note in report.notes]
    if report.pins and report.verdict != "unchanged":
        blocks.append(_pins_block(report))
    return blocks


def answer(report: Report) -> str:
    """Give the verdict on the layers in a few words."""
    counts, total = (
        collections.Counter(layer.verdict for layer in report.layers),
        len(report.layers),
    )
    of_all, move = f"of {total} layer{'s' * (total != 1)}", move_in_words(report)
    changed, unknown = counts["changes"], counts["unknown"]
    if changed:
        rest = f", and {unknown} {'is' if unknown == 1 else 'are'} unknown" if unknown else ""
        return f"{changed} {of_all} change{'s' * (changed == 1)}{move}{rest}"
    if unknown:
        return f"{unknown} {of_all} {'is' if unknown == 1 else 'are'} unknown{move}"
    if report.doubts:
        return f"unknown whether outputs change{move}"
    return f"unchanged{move}" + (f" ({total} layer{'s' * (total != 1)})" if total else "")


def layer_blocks(report: Report, layer: LayerReport, first_with: dict[str, str]) -> list[list[str]]:
    """Return the paragraphs on one layer.

    `first_with` maps each proof that was already shown to its layer, so that none is repeated.
    """
    place = f"{layer.file}:{layer.line}" if layer.file else f"line {layer.line}"
    title = f"{layer.name} ({place})" if layer.line else layer.name
    lines = [f"{title}: {_describe(layer.move.layer) if layer.move else layer.op}"]
    if layer.verdict == "changes":
        clauses = [f"{'and' if i else 'changes'} {when}" for i, when in enumerate(layer.conditions)]
        lines += [line for each in (*clauses, *layer.caveats) for line in wrap(each)]
    else:
        lines += wrap(f"{layer.verdict}: {layer.reason}")
    if layer.flags:
        lines += wrap(f"Because of: {', '.join(layer.flags)}")
    lines += [line for note in layer.notes for line in wrap(note)]
    if layer.verdict != "changes" or layer.move is None:
        return [lines]
    if layer.batch_dependent["to"]:
        lines += wrap("Afterwards, a sequence's result depends on the rest of its batch.")
    keep = layer.advice or ", ".join(pin_lines(report, layer.pins))
    closing = wrap(f"To keep today's outputs: {keep or 'no flag of the new behavior does that'}")
    proof = _proof_blocks(layer.move)
    if (key := repr(proof)) in first_with:
        return [[*lines, *wrap(f"Its windows and proof are those of {first_with[key]}."), *closing]]
    first_with[key] = layer.name
    return [lines, *proof, closing]


def _describe(layer: Layer) -> str:
    usual = {"dilation": 1, "ceil_mode": False, "groups": 1, "output_padding": 0}
    usual_too = {"count_include_pad": None, "padding_mode": "zeros"}
    arguments = ({"kernel": list(layer.kernel)} if layer.windows else {}) | layer.arguments()
    parts = [layer.op]
    for name, value in arguments.items():
        if isinstance(value, list) and all(
            each == value[0] and isinstance(each, int) for each in value
        ):
            value = value[0] if layer.rank == 1 or name != "kernel" else value
        if (usual | usual_too).get(name, ...) != value:
            parts.append(f"{name} {json.dumps(value)}")
    return ", ".join(parts)


def _proof_blocks(move: Move) -> list[list[str]]:
    from rfpad.upgrade.prover.witness import find_witness
    from rfpad.upgrade.reports.drawing import draw

    witness = find_witness(move, _SHOWN_CELLS)
    if witness is None:
        return [wrap("The smallest input that shows it is too large to run.")]
    if any(move.refusals()):
        shape = " x ".join(str(position.size) for position in witness.difference.positions)
        return [wrap(f"Proof: run it on any input of size {shape}.")]
    old, new = (
        f"{label}, pinned" if each.pins and label != str(each) else label
        for label, each in zip(_labels(move.old, move.new), (move.old, move.new), strict=True)
    )
    labels = old, new
    sizes = " x ".join(str(position.size) for position in witness.difference.positions)
    lengths = f", lengths {witness.lengths}" if witness.lengths else ""
    if witness.move != move:
        lengths += " (smaller than the layer's, with the same edges)"
    arrays = [*witness.arrays.items(), *zip(labels, (witness.old, witness.new), strict=True)]
    width = max(len(name) for name, _ in arrays) + 3
    if all(array[-1].size <= _SHOWN_CELLS for _, array in arrays):
        which = ", the shorter sequence" if len(witness.old) > 1 else ""
        rows = [(name, array[-1, 0] if array.ndim > 1 else array) for name, array in arrays]
        proof = [f"Proof, on an input of size {sizes}{lengths}{which}:"]
        proof += [f"  {name:{width}}{_numbers(array.tolist())}" for name, array in rows]
    else:
        at, is_resized = witness.output_index, witness.difference.kind is None
        proof = [f"Proof, on an input of size {sizes}{lengths}; --format json has it in full:"]
        for name, y in arrays[-2:]:
            fact = f"y has shape {list(y.shape)}" if is_resized else f"y{list(at)} = {y[at]:g}"
            proof.append(f"  {name:{width}}{fact}")
    drawing = [f"    {line}" for line in draw(witness.move.plans(), witness.difference, labels)]
    return [block for block in (drawing, [f"  {line}" for line in proof]) if block]


def _numbers(values: list[object] | object) -> str:
    if isinstance(values, list):
        return f"[{', '.join(map(_numbers, values))}]"
    return f"{values:.6g}"


def _pins_block(report: Report) -> list[str]:
    can_migrate = report.origin in ("config", "returnn") and type(report.old) is type(report.new)
    how = " (`rfpad migrate` writes them)" if can_migrate else ""
    what = "today's" if report.unknown_flags else "all of today's conv and pool"
    lines = [f"Pins that keep {what} outputs{how}:"]
    lines += [f"  {line}" for line in pin_lines(report, report.pins)]
    return lines


def wrap(text: str, indent: str = "  ") -> list[str]:
    """Break a paragraph into lines of the report's width."""
    if len(indent + text) <= _WIDTH:  # textwrap is slow, and most lines fit
        return [indent + text]
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
