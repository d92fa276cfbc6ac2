"""Exit statuses."""

from collections.abc import Sequence

from rfpad.upgrade.reports.report import Report

UNCHANGED, CHANGES, FAILURE, UNKNOWN = range(4)


def exit_status(reports: Sequence[Report]) -> int:
    verdicts = {report.verdict for report in reports}
    if "changes" in verdicts:
        return CHANGES
    return UNKNOWN if "unknown" in verdicts else UNCHANGED
