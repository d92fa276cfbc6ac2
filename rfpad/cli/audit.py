"""`rfpad audit`."""

import argparse
import contextlib
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from rfpad.cli import status
from rfpad.upgrade.auditing.recorder import Recorder
from rfpad.upgrade.auditing.script import read_script, run_script
from rfpad.upgrade.auditing.summary import summarize
from rfpad.upgrade.auditing.upgrade import Upgrade
from rfpad.upgrade.auditing.watching import watching
from rfpad.upgrade.reports import render


def run(args: argparse.Namespace) -> int:
    # All that can be refused is refused first: the run may take hours.
    script, *arguments = args.script[args.script[0] == "--" :]
    recorder, source = Recorder(Upgrade(args.old, args.new)), read_script(script)
    output = None if args.output is None else _writable(args.output, script)
    stdout, stderr = sys.stdout, sys.stderr  # the script may put others in their place

    def finish(failure: str | None) -> int:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            stdout.flush()
        report = summarize(recorder, script, failure)
        text = render([report], args.format, [f"{script} {failure}"] if failure else [])
        if output is None:
            print(text, file=stderr, flush=True)
        else:
            try:
                _write(output, text + "\n")
            except OSError as error:
                print(text, file=stderr, flush=True)
                raise _unwritable(args.output, error.strerror) from None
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


def _writable(name: str, script: str) -> Path:
    """The file to write, as a path that holds wherever the script moves to."""
    path = Path(name).absolute()
    if path.is_dir():
        raise _unwritable(name, "it is a directory")
    if path.exists() and path.samefile(script):
        raise _unwritable(name, "it is the script")
    if path.exists() and not os.access(path, os.W_OK):
        raise _unwritable(name, "it is read-only")
    if not _is_stream(path):
        try:
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            raise _unwritable(name, error.strerror) from None
    return path


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, can only be added to."""
    is_descriptor = path.parent in (Path("/dev"), Path("/dev/fd"))
    return path.exists() and (is_descriptor or not path.is_file())


def _unwritable(name: str, cause: str | None) -> ConfigError:
    return ConfigError(
        f"{printable(name)}: the report cannot be written there: {cause}. Name another --output."
    )


def _write(path: Path, text: str) -> None:
    content = text.encode(errors="backslashreplace")
    if _is_stream(path):
        with path.open("ab") as stream:
            stream.write(content)
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".rfpad-", dir=path.parent) as directory:
        draft = Path(directory, path.name)
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
