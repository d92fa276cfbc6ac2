"""Running the script on a side: for its results, or with the tracer."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rfpad.measure.snapshots.scripts import RecordedScript, record_script
from rfpad.measure.upgrades.differences import merged
from rfpad.measure.upgrades.findings import shown_path
from rfpad.measure.upgrades.pins import Pin, pinned_sources
from rfpad.measure.upgrades.sides import Side
from rfpad.measure.upgrades.tracing import probes
from rfpad.measure.upgrades.tracing.records import TraceRecord
from rfpad.measure.upgrades.tracing.tracer import CallKey
from rfpad.runs import ScriptRun, run_script


def imported_modules(run: ScriptRun) -> set[str]:
    return {name for message in run.watch.messages("imported") for name in message.data}


def conflicts(run: ScriptRun, side: Side) -> dict[str, str]:
    """Those of `side.unmet()` that a run has imported."""
    imported = imported_modules(run)
    return {name: need for name, need in side.unmet().items() if imported & side.modules([name])}


def _paths(side: Side) -> dict[str, Any]:
    """The options of a run that put a side's modules and its programs first."""
    programs = [str(folder / "bin") for folder in side.folders]
    path = os.pathsep.join([*programs, os.environ.get("PATH", os.defpath)])
    return {"first_on_path": [*map(str, side.folders)], "environment": {"PATH": path}}


class Trials:
    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        progress: Callable[[str], object],
        *,
        ignore: Sequence[str],
    ) -> None:
        self.runs = 0
        self._command, self._folder, self._progress = command, folder, progress
        # A pattern such as `*.log` is for the names of files, and is no regular expression.
        self._ignore = [pattern for pattern in ignore if not pattern.startswith(("*", "?"))]

    def set_sides(self, old: Side, new: Side) -> None:
        self._old, self._new = old, new
        differing = old.differing(new)
        self.packages = self._old.modules(differing) | self._new.modules(differing)
        """The top-level modules that the upgrade replaces."""

    def record(
        self, side: Side, label: str, pins: Sequence[Pin] = (), *, has_spare: bool = False
    ) -> RecordedScript:
        """With `has_spare`, the script can also import what only the old side brings."""
        command, wanted = self._prepare(side, label, has_spare)
        if pins:
            command = [probes.LAUNCHER, *command]
            wanted[f"{probes.__name__}:install_pins"] = pinned_sources(pins)
        return record_script(command, self._folder, wanted, **_paths(side))

    def trace(
        self, side: Side, label: str, pins: Sequence[Pin] = (), inside: Sequence[CallKey] = ()
    ) -> tuple[ScriptRun, TraceRecord | None]:
        command, wanted = self._prepare(side, label, bool(pins))
        folders = [str(folder) for folder in (*self._old.folders, *self._new.folders)]
        versions = {version for pair in self.versions(self._new).values() for version in pair}
        ignored = [rf"(?<![\d.]){re.escape(text)}(?!\.?\d)" for text in versions]
        wanted[f"{probes.__name__}:install_tracer"] = {
            "packages": sorted(self.packages),
            "roots": [os.getcwd(), os.path.dirname(os.path.realpath(command[0]))],
            "libraries": folders,
            "ignored": [*self._ignore, *map(re.escape, folders), *ignored],
            "inside": inside,
            "pins": [(pin.site.file, pin.site.node, pin.keyword, pin.value) for pin in pins],
        }
        run = run_script([probes.LAUNCHER, *command], wanted, self._folder, **_paths(side))
        traces = [message.data for message in run.watch.messages("trace")]
        return run, merged(traces[0], traces[1:]) if run.watch.from_main("trace") else None

    def _prepare(self, side: Side, label: str, has_spare: bool) -> tuple[list[str], dict[str, Any]]:
        self.runs += 1
        self._progress(f"run {self.runs}: {label}")
        # An old default may need a package that only the old release brings.
        spare = [name for name in self._old.aside if has_spare and not side.version(name)]
        settings = {
            "folders": [str(folder) for folder in side.folders],
            "packages": sorted(self.packages | side.modules(side.aside)),
            "removed": side.replaced_files(),
            "spare": [str(folder) for folder in self._old.folders if spare],
            "spare_modules": sorted(self._old.modules(spare)),
        }
        return list(self._command), {f"{probes.__name__}:install_side": settings}

    def doubts(self, run: ScriptRun, side: Side) -> list[str]:
        """Sentences on the packages and data that a run took from another place than its side."""
        origins = {(n, file) for m in run.watch.messages("origins") for n, file in m.data.items()}
        opened = {file for message in run.watch.messages("data") for file in message.data}
        stale = [
            f"The script opens {shown_path(file)}, which a release that is installed aside cannot "
            "replace. Make an environment for each side, and use rfpad snapshot and rfpad compare."
            for file in side.stale_data(opened)[:1]
        ]
        return stale + [
            f"The script imports {module} from {shown_path(file)}, and not from {name} "
            f"{side.version(name)}. Run it where that copy is not on Python's path, and is not "
            "installed as editable."
            for name in sorted({*self._old.differing(self._new), *side.aside})
            for module, file in side.strays(name, origins)[:1]
        ]

    def versions(self, side: Side) -> dict[str, tuple[str, str]]:
        pairs = {
            name: (self._old.version(name), side.version(name))
            for name in self._old.differing(side)
        }
        return {name: (old, new) for name, (old, new) in pairs.items() if old and new}
