"""Auditing a script, which runs in a child process."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from behavior_versions import allowing_retired
from rfpad.runs import run_script
from rfpad.upgrade.auditing.findings import Findings, gather
from rfpad.upgrade.auditing.upgrade import Upgrade


def watch_script(command: Sequence[str], upgrade: Upgrade) -> tuple[Findings, str | None]:
    """Run a script in the user's terminal. Return what it did, and how it failed, if it did."""
    directory = os.getcwd()
    scratch = tempfile.TemporaryDirectory(prefix="rfpad-", ignore_cleanup_errors=True)
    with scratch as folder, allowing_retired():
        run = run_script(command, upgrade.probes, Path(folder), output="untouched")
        return gather(run.watch, upgrade, directory), run.failure
