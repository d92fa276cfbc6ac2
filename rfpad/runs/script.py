"""Running a script as `python SCRIPT ARG...`, in a child process that this one watches."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Literal, NamedTuple

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from rfpad.runs.output import echoed, has_descriptor, writer_to
from rfpad.runs.watch import Probes, Watch

Output = Literal["hidden", "shown", "untouched"]

_TAIL_BYTES = 4000
_LONGEST_FAILURE = 200
_GRACE_SECONDS = 10
_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP")
_FORWARDED = (*_STOPPING, "SIGUSR1", "SIGUSR2")


class ScriptRun(NamedTuple):
    """A run that has ended."""

    watch: Watch
    """It has the probes' messages, and doubts about the work that they could not see."""
    failure: str | None
    """`None` for a whole run. Otherwise it ends the sentence "The script ..."."""

    @property
    def stdout(self) -> Path:
        """The file with the standard output, unless that was left untouched."""
        return self.watch.folder / "stdout"

    def error_output(self) -> list[str]:
        """The last lines of the standard error of a hidden run."""
        with (self.watch.folder / "stderr").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return file.read().decode(errors="replace").strip().splitlines()


def check_script(script: str) -> None:
    """Raise `ConfigError` unless the script can be read."""
    try:
        Path(script).open("rb").close()
    except OSError as error:
        raise ConfigError(
            f"{printable(script)}: cannot be read: {error.strerror}. Name a Python script, "
            "without `python` in front."
        ) from None


def run_script(
    command: Sequence[str],
    probes: Probes,
    folder: Path,
    *,
    output: Output = "hidden",
    first_on_path: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> ScriptRun:
    """Run a script to its end.

    Args:
        command: The script and its arguments.
        probes: They are installed in each Python process of the run.
        folder: The run's files go into a new folder in it.
        output: A `"hidden"` run has no input, and nothing that it starts outlives it. A signal to
            this process raises `KeyboardInterrupt`. The other two share the user's terminal and
            get the signals. A `"shown"` run's standard output is also kept.
        first_on_path: Folders whose packages win over the installed ones.
        environment: Further variables.
    """
    watch = Watch(Path(tempfile.mkdtemp(dir=folder)).absolute(), probes)
    variables = {**os.environ, **watch.environment(*first_on_path), **(environment or {})}
    if output != "untouched":  # Sets then have a repeatable order, and so has what is printed.
        variables = {"PYTHONHASHSEED": "0", **variables, "PYTHONUNBUFFERED": "1"}
    is_hidden, received = output == "hidden", set[str]()
    with contextlib.ExitStack() as undo:
        stdout, stderr = (undo.enter_context(_stream(watch, n, output)) for n in (1, 2))
        child = subprocess.Popen(
            [sys.executable, "--", *command],
            stdin=subprocess.DEVNULL if is_hidden else None,
            stdout=stdout,
            stderr=stderr,
            env=variables,
            start_new_session=is_hidden,
        )
        undo.callback(_end, child, is_hidden)
        forward = _forwarder(child, received)
        with _handling_signals(signal.default_int_handler if is_hidden else forward):
            status = child.wait()
            watch.wait_for_processes(_GRACE_SECONDS)
    watch.collect()
    run = ScriptRun(watch, _failure(watch, status))
    if run.failure is None and not received.isdisjoint(_STOPPING):
        return run._replace(failure="was interrupted")  # It has caught the signal, and left early.
    if run.failure and is_hidden and (lines := run.error_output()):
        last = lines[-1][:_LONGEST_FAILURE]
        is_its_message = last.startswith(run.failure.removeprefix("raised "))
        return run._replace(
            failure=f"raised {last}" if is_its_message else f"{run.failure}: {last}"
        )
    return run


def _failure(watch: Watch, status: int) -> str | None:
    endings = watch.from_main("ended")
    if reasons := [*(watch.from_main("failed") if status else ()), *filter(None, endings)]:
        return str(reasons[0])
    if status < 0:
        return f"was ended by signal {-status}"
    if status:
        return f"exited with status {status}"
    if not watch.from_main("started") or watch.from_main("unwatched"):
        reason = next(iter(watch.from_main("unwatched")), "its process cannot import rfpad")
        return f"could not be watched: {reason}"
    return next(iter(watch.from_main("crashed")), None if endings else "quit before its end")


@contextlib.contextmanager
def _stream(watch: Watch, number: int, output: Output) -> Iterator[IO[bytes] | None]:
    """Where the child's standard output or error goes. `None` is this process's own."""
    name = "stdout" if number == 1 else "stderr"
    ours, path = getattr(sys, name), watch.folder / name
    is_kept = output == "hidden" or (output == "shown" and number == 1)
    if not is_kept and (ours is None or has_descriptor(ours, number)):
        yield None
        return
    is_shown = output != "hidden" and ours is not None
    with (
        path.open("ab") as file,
        echoed(path, writer_to(ours)) if is_shown else contextlib.nullcontext(),
    ):
        yield file


def _end(child: subprocess.Popen[bytes], has_own_group: bool) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if has_own_group and hasattr(os, "killpg"):
            os.killpg(child.pid, signal.SIGKILL)
        else:
            child.kill()
    child.wait()


def _forwarder(child: subprocess.Popen[bytes], received: set[str]) -> Callable[[int, object], None]:
    def forward(number: int, _: object) -> None:
        received.add(signal.Signals(number).name)
        if number != signal.SIGINT or not _is_in_foreground():  # Ctrl-C has reached it already.
            with contextlib.suppress(ProcessLookupError):
                if child.returncode is None:
                    os.kill(child.pid, number)

    return forward


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return sys.platform == "win32"


def interrupted_by_signals() -> contextlib.AbstractContextManager[None]:
    """Turn termination into `KeyboardInterrupt`, so that a search can report and tidy up."""
    return _handling_signals(signal.default_int_handler)


@contextlib.contextmanager
def _handling_signals(handler: Callable[..., object]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for name in signal.Signals.__members__.keys() & _FORWARDED:
                before = signal.getsignal(number := signal.Signals[name])
                if before in (signal.SIG_DFL, signal.default_int_handler):
                    signal.signal(number, handler)
                    undo.callback(signal.signal, number, before)
        yield
