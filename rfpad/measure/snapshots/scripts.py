"""Taking a snapshot of a script, which runs in a child process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rfpad.measure.snapshots.assembly import Recording, assemble
from rfpad.measure.snapshots.files.search import FileSearch
from rfpad.measure.snapshots.recorder import PROBE
from rfpad.measure.snapshots.storage import Snapshot, read_snapshot
from rfpad.runs import ScriptRun, run_script
from rfpad.runs.watch import Probes


class RecordedScript(NamedTuple):
    run: ScriptRun
    recording: Recording | None
    """`None` if the run failed."""

    def snapshot(self) -> Snapshot:
        """Read the snapshot of a run that did not fail."""
        if self.recording is None:
            raise ValueError(f"the script {self.run.failure}")
        return read_snapshot(self.recording.path)


def record_script(
    command: Sequence[str], folder: Path, probes: Probes | None = None, **options: Any
) -> RecordedScript:
    """Run a script with further probes and the options of `run_script`, and record its results."""
    search = FileSearch(command[1:], left_out=[str(folder.absolute())])
    run = run_script(command, {PROBE: None, **(probes or {})}, folder, **options)
    return RecordedScript(run, None if run.failure else assemble(run.watch, search, [run.stdout]))
