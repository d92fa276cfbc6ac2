"""`rfpad upgrade`."""

import argparse
import json
import tempfile
from pathlib import Path

from rfpad.cli import output, status
from rfpad.cli.compare import STATUSES
from rfpad.cli.terminal import show_error, show_last_lines
from rfpad.measure.upgrades.installers import InstallError
from rfpad.measure.upgrades.requirements import requirement_files
from rfpad.measure.upgrades.search import RunError, Upgrade
from rfpad.runs import check_script
from rfpad.runs.script import interrupted_by_signals


def run(args: argparse.Namespace) -> int:
    check_script(args.script[0])  # What can be refused is refused before the first install.
    path = None if args.output is None else output.writable(args.output, *args.script)
    if path and path.exists() and any(map(path.samefile, requirement_files(args.old + args.new))):
        raise output.unwritable(args.output, "a requirement names that file")
    with interrupted_by_signals(), tempfile.TemporaryDirectory(prefix="rfpad-") as folder:
        try:
            report = Upgrade(
                args.script,
                (args.old, args.new),
                Path(folder),
                show_error,
                ignore=args.ignore,
                padding=args.padding,
            ).run(finds_first=args.first)
        except (InstallError, RunError) as error:
            show_last_lines(error.reason)
            raise
    is_json = args.format == "json"
    text = json.dumps(report.to_json(), indent=2) if is_json else str(report)
    output.deliver(text, path, args.output, is_json=is_json)
    return status.FAILURE if report.is_interrupted else STATUSES[report.verdict]
