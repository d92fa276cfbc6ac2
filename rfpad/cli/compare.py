"""`rfpad compare`."""

import argparse
import json

from rfpad.cli import status
from rfpad.cli.terminal import show_report
from rfpad.measure.snapshots import compare

STATUSES = {"same": status.UNCHANGED, "changes": status.CHANGES, "unknown": status.UNKNOWN}
"""The exit status for each verdict that comes from running."""

_TRY_UPGRADE = "To find the call in which this change starts, run the script with `rfpad upgrade`."


def run(args: argparse.Namespace) -> int:
    report = compare(args.old, args.new, ignore=args.ignore, padding=args.padding)
    if args.format == "json":
        print(json.dumps(report.to_json(), indent=2))
    else:
        is_unplaced = report.verdict == "changes" and report.module is None and not report.is_port
        show_report(
            f"{report}\n\n{_TRY_UPGRADE}" if is_unplaced and report.packages else str(report)
        )
    return STATUSES[report.verdict]
