"""The text report of an audit: the verdict, a table of flags and the pins, and then the details."""

import dataclasses

from behavior_versions.errors import printable
from rfpad.upgrade.reports.report import FlagReport, LayerReport, Report
from rfpad.upgrade.reports.text import answer, layer_blocks, move_in_words, pin_lines, wrap

_ORDER = ("changes", "unknown", "unchanged")


def run_blocks(report: Report) -> list[list[str]]:
    """Return the report's paragraphs, each as a list of lines."""
    open_flags = [each for each in report.flags if each.verdict != "unchanged"]
    in_table = {each.doubt for each in open_flags}
    blocks = [
        _head(report, open_flags),
        _table(report),
        *(wrap(f"unknown: {each}", indent="") for each in report.doubts if each not in in_table),
        _pins(report),
        *(_step(report, each) for each in open_flags if each.keep),
        *(_flag_details(report, each) for each in open_flags if each.places),
        *_layer_details(report),
        *(wrap(f"note: {note}", indent="") for note in report.notes),
    ]
    return [block for block in blocks if block]


def _head(report: Report, open_flags: list[FlagReport]) -> list[str]:
    unknown = sum(each.verdict == "unknown" for each in open_flags)
    flags = f"{unknown} flag is" if unknown == 1 else f"{unknown} flags are"
    verdict = answer(report)
    if unknown and report.verdict == "changes":
        verdict += f", and {flags} unknown"
    elif unknown and all(layer.verdict == "unchanged" for layer in report.layers):
        verdict = f"{flags} unknown{move_in_words(report)}"
    head = [f"{report.path}: {verdict}"]
    if report.kept_pins:
        head += wrap(f"The run's pins are kept: {', '.join(pin_lines(report, report.kept_pins))}")
    for word, behavior in (("From", report.old), ("To", report.new)):
        if behavior and any(report.kept_pins.get(n, ...) != v for n, v in behavior.pins.items()):
            head += wrap(f"{word}: {behavior}")
    return head


def _name(report: Report, flag: FlagReport) -> str:
    is_own = report.old is not None and flag.history == report.old.history
    return flag.name if is_own else f"{flag.history}:{flag.name}"


def _table(report: Report) -> list[str]:
    flags = sorted(report.flags, key=lambda each: _ORDER.index(each.verdict))
    rows = [("flag", "since", "verdict", "effect")] + [
        (printable(_name(report, each)), str(each.since), each.verdict, each.effect)
        for each in flags
        if each.verdict != "unchanged"
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)) for row in rows if len(rows) > 1]
    cleared = [_name(report, each) for each in flags if each.verdict == "unchanged"]
    if cleared and lines:
        count = f"{len(cleared)} other flag{'s' * (len(cleared) != 1)}"
        return [*lines, f"  The run is not changed by {count}, which --format json lists."]
    return lines or (wrap(f"The run is not changed by {', '.join(cleared)}.") if cleared else [])


def _pins(report: Report) -> list[str]:
    if not report.pins or report.verdict == "unchanged":
        return []
    is_complete = not any(each.keep and each.verdict != "unchanged" for each in report.flags)
    title = "Pins that keep today's outputs" + ("" if is_complete else ", with the steps below")
    lines = pin_lines(report, report.pins)
    block = [f"{title}:", *(f"  {line}" for line in lines)]
    # A key that RETURNN reads inside another dict would be ignored in this one.
    if all(line.startswith(name) for name, line in zip(report.pins, lines, strict=True)):
        entries = ", ".join(f'"{n}": {v!r}' for n, v in report.pins_as_json(report.pins).items())
        block += ["As a dict:", f"  {{{entries}}}"]
    return block


def _step(report: Report, flag: FlagReport) -> list[str]:
    return wrap(f"No pin keeps {_name(report, flag)} ({flag.since}). {flag.keep}", indent="")


def _flag_details(report: Report, flag: FlagReport) -> list[str]:
    lines = [f"{_name(report, flag)}, from version {flag.since}:", *wrap(flag.change)]
    return lines + [f"  Read at {place}" for place in flag.places]


def _layer_details(report: Report) -> list[list[str]]:
    """Each layer gets a paragraph. Only the first that shows a flag also gets a drawing."""
    blocks: list[list[str]] = []
    drawn: set[str] = set()
    for layer in report.layers:
        paragraphs = layer_blocks(report, _at_its_own_line(layer), {})
        is_new = not layer.flags or not drawn.issuperset(layer.flags)
        blocks += paragraphs if is_new else paragraphs[:1]
        drawn.update(layer.flags)
    return blocks


def _at_its_own_line(layer: LayerReport) -> LayerReport:
    """All the layers of a library's model share one line of the script, which says little."""
    file, _, line = str(layer.observed.get("called_at", "")).rpartition(":")
    return dataclasses.replace(layer, file=file, line=int(line)) if file else layer
