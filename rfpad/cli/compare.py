"""`rfpad compare`."""

import argparse
import json

from rfpad.cli import status
from rfpad.cli.terminal import show_report
from rfpad.measure.snapshots import compare

STATUSES = {"same": status.UNCHANGED, "changes": status.CHANGES, "unknown": status.UNKNOWN}
"""The exit status for each verdict that comes from running."""


def run(args: argparse.Namespace) -> int:
    report = compare(args.old, args.new, ignore=args.ignore, padding=args.padding)
    if args.format == "json":
        print(json.dumps(report.to_json(), indent=2))
    else:
        show_report(str(report))
    return STATUSES[report.verdict]
