"""One Python process of a watched run, seen from inside."""

import atexit
import contextlib
import json
import os
import pkgutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

from rfpad.core.hooks import hooked
from rfpad.core.stack import first_outside, line_of
from rfpad.runs import termination
from rfpad.runs.events import FORKED, listening
from rfpad.runs.launches import watching_launches

if sys.platform != "win32":
    import fcntl

RUNS_VARIABLE = "RFPAD_RUNS"
"""It lists the folders of the runs that a new process belongs to. A run may enclose another."""
PROBES_FILE = "probes.json"
BOOT_FOLDER = str(Path(__file__).with_name("boot"))
MAIN = "main"

_LAUNCHERS = ("rfpad", "subprocess", "multiprocessing", "concurrent", "asyncio", "os", "torch")


class Process:
    """What a probe gets. After a fork, the same object stands for the child."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.folder = folder
        """It is shared by all processes of the run, and lasts until the run has been judged."""
        self.name = name or _new_name()
        """Unique in the run, and fit to be part of a file's name."""
        self.undo = contextlib.ExitStack()
        """Hooks go here. It is only closed where the process outlives the run."""
        self._log: int | None = None
        self._at_end: list[Callable[[], object]] = []
        self._after_fork: list[Callable[[], object]] = []
        self._has_ended = False

    @property
    def is_main(self) -> bool:
        return self.name == MAIN

    def send(self, topic: str, data: Any = None) -> None:
        """Hand JSON data to the watcher. It arrives even if this process is killed next."""
        if self._log is None:
            try:
                flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
                self._log = os.open(self.folder / f"{self.name}.log", flags, 0o600)
            except FileNotFoundError:  # the run is over
                return
            if sys.platform != "win32":  # The watcher takes a free lock for the end of the process.
                fcntl.flock(self._log, fcntl.LOCK_SH)
        os.write(self._log, f"{json.dumps([topic, data])}\n".encode())

    def at_end(self, callback: Callable[[], object]) -> None:
        """Call back once, after the program's threads and exit handlers, or as it is terminated."""
        self._at_end.append(callback)

    def after_fork(self, callback: Callable[[], object]) -> None:
        """Call back in the child of each fork, which has a new `name` by then."""
        self._after_fork.append(callback)

    def start(self, *, owns_process: bool) -> None:
        """Install the run's probes. A watcher of a mere block leaves the process's end alone."""
        self._pid = os.getpid()
        self.undo.callback(self._close_log)
        self.undo.enter_context(listening({FORKED: self._on_fork}))
        self.undo.enter_context(watching_launches(lambda name: self._expect("program", name)))
        self.undo.enter_context(_watching_threads(self._on_crash))
        workers: dict[str, Callable[..., Any]] = {
            "BaseProcess.start": self._on_start,
            "BaseProcess._bootstrap": self._on_work,
            "BaseProcess.terminate": termination.terminate_worker,
        }
        self.undo.enter_context(
            hooked({"multiprocessing.process": workers}, lambda name: self._expect("program", name))
        )
        if owns_process:
            self._watch_end()
        self._watches_end = owns_process
        for name, settings in json.loads((self.folder / PROBES_FILE).read_bytes()).items():
            pkgutil.resolve_name(name)(self, settings)

    def end(self, how: str | None = None) -> None:
        """Let the probes finish. `how` says what cut the process short, if anything did."""
        if self._has_ended or os.getpid() != self._pid or not self.folder.exists():
            return
        self._has_ended = True
        for callback in reversed(self._at_end):
            callback()
        if self._log is not None or self.is_main:
            self.send("ended", how)

    def _watch_end(self) -> None:
        atexit.register(self.end)  # The first to be registered runs last.
        leave = os._exit

        def on_exit(status: int) -> None:
            try:
                self.end(f"quit with status {status} through os._exit")
            finally:
                leave(status)

        def on_termination(number: int, _: object) -> None:
            signal.signal(number, signal.SIG_DFL)
            try:
                self.end("was terminated")
            finally:
                signal.raise_signal(number)

        def on_exception(_: object, kind: type, *__: object) -> None:
            is_interrupt = issubclass(kind, KeyboardInterrupt)
            self.send("failed", "was interrupted" if is_interrupt else f"raised {kind.__name__}")

        def on_exec(program: Any, *_: object) -> None:
            if os.path.exists(program):  # `execvp` tries each folder of the PATH
                self.end("replaced itself with another program through exec")

        vars(os)["_exit"] = on_exit
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            termination.handle(on_termination)
        self.undo.enter_context(listening({"sys.excepthook": on_exception, "os.exec": on_exec}))

    def _on_fork(self) -> None:
        self._close_log()
        self.name, self._pid, self._has_ended = _new_name(), os.getpid(), False
        if not self._watches_end:
            self._watch_end()
            self._watches_end = True
        for callback in self._after_fork:
            callback()

    def _close_log(self) -> None:
        if self._log is not None:
            os.close(self._log)
            self._log = None

    def _expect(self, kind: str, identity: object) -> None:
        self.send("launcher", os.getpid())
        self.send(kind, [identity, *line_of(first_outside(sys._getframe(), _LAUNCHERS))])

    def _on_start(self, original: FunctionType, worker: Any) -> None:
        original(worker)
        # A pool may end a worker before it has reported in, so one that is sure to is not awaited.
        method = getattr(worker._popen, "method", None)
        is_sure = method == "fork" or (method == "spawn" and self._is_inherited())
        if method == "forkserver":
            server = sys.modules["multiprocessing.forkserver"]._forkserver._forkserver_pid
            is_sure = (self.folder / f"server-{server}").exists()
        self.send("worker", worker.pid)
        if not is_sure:
            self._expect("awaited", worker.pid)

    def _is_inherited(self) -> bool:
        """Whether a copy of this interpreter that starts now will join the run."""
        return (
            str(self.folder) in os.environ.get(RUNS_VARIABLE, "")
            and BOOT_FOLDER in os.environ.get("PYTHONPATH", "")
            and not (sys.flags.ignore_environment or sys.flags.no_site)
        )

    def _on_work(self, original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        self.send("working", os.getpid())
        if status := original(*args, **kwargs):
            self.send("failed", f"exited with status {status}")
        return status

    def _on_crash(self, thread: threading.Thread, kind: type[BaseException]) -> None:
        self.send("crashed", f"had a thread ({thread.name}) that raised {kind.__name__}")


def join_runs() -> None:
    """Make a Python process that has just started a part of the runs that it descends from."""
    command = " ".join(sys.orig_argv[1:])
    if ".resource_tracker import main" in command:  # It only deletes shared memory.
        return
    for folder in map(Path, os.environ[RUNS_VARIABLE].split(os.pathsep)):
        try:
            (folder / f"{MAIN}.log").touch(exist_ok=False)
            process = Process(folder, MAIN)
        except FileExistsError:
            process = Process(folder)
        except FileNotFoundError:  # the run is over
            continue
        try:
            process.start(owns_process=True)
        except Exception as error:
            process.send("unwatched", f"{type(error).__name__}: {error}")
        if "from multiprocessing.forkserver import main" in command:
            (folder / f"server-{os.getpid()}").touch()
        else:
            process.send("started", [os.getpid(), os.getppid()])


def _new_name() -> str:
    return f"{time.time_ns()}-{os.getpid()}"


@contextlib.contextmanager
def _watching_threads(
    on_crash: Callable[[threading.Thread, type[BaseException]], None],
) -> Iterator[None]:
    """Notice the threads that die of an exception, whatever `threading.excepthook` is set to."""

    def make_hook(original: FunctionType) -> Callable[[threading.Thread], None]:
        show = original()

        def hook(thread: threading.Thread) -> None:
            if is_active and (kind := sys.exc_info()[0]) and not issubclass(kind, SystemExit):
                on_crash(thread, kind)
            show(thread)

        return hook

    is_active = True
    try:
        with hooked({"threading": {"_make_invoke_excepthook": make_hook}}, _refuse):
            yield
    finally:
        is_active = False


def _refuse(name: str) -> None:
    raise RuntimeError(f"this release of Python has no {name}")
