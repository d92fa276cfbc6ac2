"""`rfpad bisect`."""

import argparse
import contextlib
import json
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from behavior_versions import ConfigError
from behavior_versions.bisection import Progress
from rfpad.cli import output, status
from rfpad.cli.compare import STATUSES
from rfpad.cli.terminal import show_error, show_report
from rfpad.core.script import read_script
from rfpad.measure.bisection.search import ScriptSearch

_ERROR_LINES = 20


def run(args: argparse.Namespace) -> int:
    command = args.script[args.script[0] == "--" :]
    script = command[0]
    read_script(script)  # What can be refused is refused before the first run.
    path = None if args.output is None else output.writable(args.output, script)
    with _interrupted_by_termination(), tempfile.TemporaryDirectory(prefix="rfpad-") as folder:
        show_error("run 1: the script as it is")
        search = ScriptSearch(command, Path(folder))
        if failure := search.first_run.response.failure:
            for line in search.first_run.error_output()[-_ERROR_LINES:]:
                show_error(f"  {line}")
            if args.old is None:
                raise ConfigError(
                    f"{script} {failure}. It has to run as it is, so repair it first."
                )
        result = search.bisect(args.old, args.new, _show_progress)
    is_json = args.format == "json"
    text = json.dumps(result.to_json(), indent=2) if is_json else f"{script}: {result}"
    if path is None:
        print(text) if is_json else show_report(text)
    else:
        try:
            output.write(path, text + "\n")
        except OSError as error:
            print(text)  # The search may have taken hours.
            raise output.unwritable(args.output, error.strerror) from None
    fails_at_old = any(behavior == result.old for behavior, _ in result.failures)
    return status.FAILURE if result.interrupted or fails_at_old else STATUSES[result.verdict]


def _show_progress(progress: Progress) -> None:
    version, pins = str(progress.behavior).partition(",")[0], len(progress.behavior.pins)
    mixture = f" with {pins} pin{'s' * (pins != 1)}" if pins else ""
    found = f"; found so far: {', '.join(progress.flags)}" if progress.flags else ""
    show_error(f"run {progress.runs + 1}: {version}{mixture}{found}")


@contextlib.contextmanager
def _interrupted_by_termination() -> Iterator[None]:
    """The child has a session of its own, so only this process can end it."""
    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for name in {"SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
                if signal.getsignal(number := signal.Signals[name]) is signal.SIG_DFL:
                    signal.signal(number, signal.default_int_handler)
                    undo.callback(signal.signal, number, signal.SIG_DFL)
        yield
