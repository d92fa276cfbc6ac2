"""`rfpad audit`."""

import argparse
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from rfpad.cli import status
from rfpad.cli.output import unwritable, writable, write
from rfpad.core.script import read_script, run_script
from rfpad.upgrade.auditing.late_reads import correct_at_exit
from rfpad.upgrade.auditing.recorder import AuditRecorder
from rfpad.upgrade.auditing.summary import summarize
from rfpad.upgrade.auditing.upgrade import Upgrade
from rfpad.upgrade.auditing.watching import watching
from rfpad.upgrade.reports import render


def run(args: argparse.Namespace) -> int:
    # All that can be refused is refused first: the run may take hours.
    script, *arguments = args.script[args.script[0] == "--" :]
    recorder, source = AuditRecorder(Upgrade(args.old, args.new)), read_script(script)
    output = None if args.output is None else writable(args.output, script)
    stdout, stderr = sys.stdout, sys.stderr  # the script may put others in their place

    def finish(failure: str | None) -> int:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            stdout.flush()
        report = summarize(recorder, script, failure)
        correct_at_exit(report)
        text = render([report], args.format, [f"{script} {failure}"] if failure else [])
        if output is None:
            print(text, file=stderr, flush=True)
        else:
            try:
                write(output, text + "\n")
            except OSError as error:
                print(text, file=stderr, flush=True)
                raise unwritable(args.output, error.strerror) from None
        return status.FAILURE if failure else status.exit_status([report])

    with _on_termination(finish), watching(recorder):
        failure = run_script(script, source, arguments)
    return finish(failure)


@contextlib.contextmanager
def _on_termination(finish: Callable[[str], int]) -> Iterator[None]:
    """Report before SIGTERM ends the process. As without the audit, the script does not go on."""

    def terminate(*_: object) -> None:
        try:
            finish("was terminated")
        finally:
            os._exit(status.FAILURE)

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is terminate:  # the script may have set its own
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, terminate)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=restore)
    try:
        yield
    finally:
        restore()
