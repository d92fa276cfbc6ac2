"""`rfpad snapshot`."""

import argparse
import tempfile
from pathlib import Path

from behavior_versions import ConfigError
from rfpad.cli import status
from rfpad.cli.terminal import show_error
from rfpad.measure.snapshots.report import count_of_results
from rfpad.measure.snapshots.scripts import record_script
from rfpad.measure.snapshots.target import Target
from rfpad.runs import check_script


def run(args: argparse.Namespace) -> int:
    check_script(script := args.script[0])
    target = Target(args.output)
    with tempfile.TemporaryDirectory(prefix="rfpad-", ignore_cleanup_errors=True) as folder:
        done, recording = record_script(args.script, Path(folder), output="shown")
        if recording is None:
            raise ConfigError(f"{script} {done.failure}, so no snapshot was written.")
        target.write(recording.path)
    counts = {kind: getattr(recording, kind) for kind in ("calls", "kept", "files", "lines")}
    show_error(f"{args.output}: stored {count_of_results(counts)}")
    if recording.lines or recording.files:
        show_error("  It holds the printed text and the words of written files in readable form.")
    doubts = recording.doubts
    if not any(counts.values()):
        doubts = [*doubts, f"{script} called no model, printed nothing and wrote no file."]
    for doubt in doubts:
        show_error(f"  No comparison with it can say `same`. {doubt}")
    return status.UNKNOWN if doubts else status.UNCHANGED
