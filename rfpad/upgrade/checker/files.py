"""`rfpad.check`: it takes a file, and returns a report."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from behavior_versions import Behavior, ConfigError
from behavior_versions.errors import printable
from rfpad.core.source import Source
from rfpad.histories import has_plan
from rfpad.upgrade import readers
from rfpad.upgrade.checker import targets
from rfpad.upgrade.checker.verdicts import report_on
from rfpad.upgrade.reports.report import Report


def check(
    path: str | os.PathLike[str],
    old: int | str | Behavior | None = None,
    new: int | str | Behavior | None = None,
) -> Report:
    """Say what an upgrade would change, without running anything.

    Conv and pool layers are proved to change or to stay. A flag that changes anything else makes
    the verdict `unknown`, and is among the pins.

    Args:
        path: A config of any toolkit, an ONNX model, or an MXNet symbol file.
        old: The behavior to move from. By default it is the file's own.
        new: The behavior to move to. By default it is the newest version, with the file's pins.

    Returns:
        The report. It has a `verdict`, `layers` and `pins`, and prints as `rfpad check` does.

    Raises:
        ConfigError: The file cannot be read, or `old` or `new` names no behavior.

    Example:
        >>> import pathlib, tempfile
        >>> text = 'behavior_version = 2\\nlayers = [{op = "avg_pool", kernel = 3, padding = 1}]'
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = (path := pathlib.Path(folder, "a.toml")).write_text(text)
        ...     report = check(path, new=3)
        >>> report.verdict, report.pins
        ('changes', {'pool_ignore_pad': False})
    """
    history = targets.chosen_history(old, new)
    return _check_source(readers.read(Path(path), history), old, new)


def check_each_toolkit(path: Path, old: str | None, new: str | None) -> Iterator[Report]:
    """Check a file. With no behavior named, also check the table of each other toolkit in it."""
    if old is not None or new is not None:
        yield check(path, old, new)
        return
    source = readers.read(path)
    yield _check_source(source._replace(other_histories=()), None, None)
    for history in source.other_histories:
        yield _check_source(readers.read(path, history)._replace(other_histories=()), None, None)


def _check_source(
    source: Source, old: int | str | Behavior | None, new: int | str | Behavior | None
) -> Report:
    source = source._replace(notes=(*source.notes, *source.notes_on_other_histories()))
    if old is None and source.behavior is None and source.origin in ("config", "returnn"):
        notes, doubts = source.notes, source.doubts
        return Report(source.path, None, None, (), notes=notes, doubts=doubts, origin=source.origin)
    before, after, kept_pins = targets.move_for(source, old, new)
    for each in (before, after):
        if not has_plan(type(each)) and (type(before) is not type(after) or source.layers):
            raise ConfigError(
                f"{printable(source.path)}: the history {each.history} has no plan, so it cannot "
                "judge layers or be compared with another history. Check a config of that toolkit, "
                "between two of its own versions."
            )
    report = report_on(source, before, after)
    if kept_pins:
        return dataclasses.replace(report, kept_pins=kept_pins)
    values = after.flag_values
    dropped = [name for name, value in source.pins.items() if values.get(name, value) != value]
    if dropped and type(after) is type(source.behavior):
        note = (
            f"--to is taken as it is spelt, without the file's pin of {', '.join(dropped)}. "
            "Leave --to out to keep the pins."
        )
        return dataclasses.replace(report, notes=(*report.notes, note))
    return report
