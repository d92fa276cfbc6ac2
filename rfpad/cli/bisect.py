"""`rfpad bisect`."""

import argparse
import json
import tempfile
from pathlib import Path

from behavior_versions import ConfigError
from behavior_versions.bisection import Progress
from behavior_versions.errors import printable
from rfpad.cli import output, status
from rfpad.cli.compare import STATUSES
from rfpad.cli.terminal import show_error, show_last_lines
from rfpad.measure.bisection.search import ScriptSearch
from rfpad.measure.snapshots.comparison.rules import Rules
from rfpad.runs import check_script
from rfpad.runs.script import interrupted_by_signals


def run(args: argparse.Namespace) -> int:
    script = args.script[0]
    check_script(script)  # What can be refused is refused before the first run.
    # A flag such as an epsilon can move a result by less than rounding does.
    rules = Rules(args.ignore, args.padding, is_exact=True)
    path = None if args.output is None else output.writable(args.output, *args.script)
    with interrupted_by_signals(), tempfile.TemporaryDirectory(prefix="rfpad-") as folder:
        show_error("run 1: the script as it is")
        search = ScriptSearch(args.script, Path(folder), rules)
        if failure := search.first_run.run.failure:
            show_last_lines(search.first_run.run.error_output())
            if args.old is None:
                raise ConfigError(
                    f"{script} {failure}. It has to run as it is, so repair it first."
                )
        result = search.bisect(args.old, args.new, _show_progress)
    is_json = args.format == "json"
    text = json.dumps(result.to_json(), indent=2) if is_json else f"{printable(script)}: {result}"
    output.deliver(text, path, args.output, is_json=is_json)
    fails_at_old = any(behavior == result.old for behavior, _ in result.failures)
    return status.FAILURE if result.interrupted or fails_at_old else STATUSES[result.verdict]


def _show_progress(progress: Progress) -> None:
    version, pins = str(progress.behavior).partition(",")[0], len(progress.behavior.pins)
    mixture = f" with {pins} pin{'s' * (pins != 1)}" if pins else ""
    found = f"; found so far: {', '.join(progress.flags)}" if progress.flags else ""
    show_error(f"run {progress.runs + 1}: {version}{mixture}{found}")
