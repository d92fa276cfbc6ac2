"""Reads that come after the report, from a `__del__` or a finalizer as Python shuts down."""

import atexit
import contextlib
import os
from types import FrameType

from behavior_versions import Behavior
from behavior_versions.errors import printable
from behavior_versions.reads import add_watcher
from rfpad.upgrade.auditing.reads import is_for_a_plan
from rfpad.upgrade.reports.report import Report


def correct_at_exit(report: Report) -> None:
    """Say on standard error if a flag that the report has cleared is read after all."""
    cleared = {(each.history, each.name) for each in report.flags if each.verdict == "unchanged"}

    def on_read(behavior: Behavior, name: str, frame: FrameType) -> None:
        if (behavior.history, name) in cleared and not is_for_a_plan(behavior, frame):
            cleared.remove((behavior.history, name))
            text = (
                f"correction: {name} is unknown, and not unchanged. "
                f"{printable(frame.f_code.co_filename)}:{frame.f_lineno} read it as Python shut "
                "down, after the report. Pin it too, or run that code before the script ends.\n"
            )
            with contextlib.suppress(OSError):  # `sys.stderr` may be gone by now
                os.write(2, text.encode())

    if cleared:
        atexit.register(add_watcher, on_read)
