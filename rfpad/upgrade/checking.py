"""`rfpad.check`: a file in, a report out."""

import dataclasses
import os
from pathlib import Path

from rfpad.core.settings import BehaviorLike
from rfpad.upgrade import readers
from rfpad.upgrade.checker import Report, report_on, targets


def check(
    path: str | os.PathLike[str], old: BehaviorLike | None = None, new: BehaviorLike | None = None
) -> Report:
    """Say which layers of a config, an ONNX model or an MXNet symbol file an upgrade would change.

    `old` defaults to the file's own behavior, and `new` to the newest version with the file's pins
    kept. The report has `verdict`, `layers` and `pins`, and prints as `rfpad check` does.
    """
    source = readers.read(Path(path))
    if old is None and source.behavior is None and source.origin == "returnn":
        return Report(
            source.path, None, None, (), notes=source.notes, doubts=source.doubts, origin="returnn"
        )
    before = targets.resolve_old(source, old)
    after = targets.resolve_new(source, before, new)
    report = report_on(source, before, after)
    if new is None or targets.is_latest(new):
        return dataclasses.replace(report, kept_pins=targets.kept_pins(source, type(after)))
    dropped = [name for name, value in source.pins.items() if getattr(after, name, value) != value]
    if dropped and type(after) is type(source.behavior):
        note = (
            f"--to is taken as it is spelt, without the file's pin of {', '.join(dropped)}. "
            "Leave --to out to keep the pins."
        )
        return dataclasses.replace(report, notes=(*report.notes, note))
    return report
