"""The processes of a watched run, seen from outside: what they sent, and which went unseen."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from behavior_versions.environment import set_variables
from rfpad.runs.process import BOOT_FOLDER, MAIN, PROBES_FILE, RUNS_VARIABLE, Process

if sys.platform != "win32":
    import fcntl

Probes = Mapping[str, Any]
"""The settings of each probe, as JSON data, by the probe's name."""


class Message(NamedTuple):
    process: str
    """The sender's name. The main process is `"main"`."""
    topic: str
    data: Any


class Watch:
    """One run's folder, through which its processes get their probes and report back."""

    def __init__(self, folder: Path, probes: Probes) -> None:
        self.folder = folder
        (folder / PROBES_FILE).write_text(json.dumps(probes), encoding="utf-8")
        self._messages: list[Message] = []
        self._doubts: list[str] = []

    def environment(self, *first_on_path: str) -> dict[str, str]:
        """The variables that make a Python process join this run."""

        def joined(*entries: str | None) -> str:
            return os.pathsep.join(filter(None, entries))

        return {
            "PYTHONPATH": joined(BOOT_FOLDER, *first_on_path, os.environ.get("PYTHONPATH")),
            RUNS_VARIABLE: joined(os.environ.get(RUNS_VARIABLE), str(self.folder)),
            f"{RUNS_VARIABLE}_PREFIX": sys.prefix,
            f"{RUNS_VARIABLE}_PATH": joined(*sys.path[1:], str(Path(BOOT_FOLDER).parents[2])),
        }

    def wait_for_processes(self, seconds: float) -> None:
        """Give the processes that have reported in a moment to end."""
        deadline = time.monotonic() + seconds
        for log in self.folder.glob("*.log"):
            # A fork server stays for as long as the process that started it, and does no work.
            is_server = (self.folder / f"server-{log.stem.partition('-')[2]}").exists()
            while log.stem != MAIN and not is_server and _is_running(log):
                if time.monotonic() > deadline:
                    self._doubts.append(
                        "A Python process that the program started was still running at its end. "
                        "Make the program wait for it."
                    )
                    return
                time.sleep(0.02)

    def collect(self) -> None:
        """Read what has been sent. The main process comes first."""
        logs = sorted(self.folder.glob("*.log"), key=lambda log: (log.stem != MAIN, log.stem))
        self._messages = [
            Message(log.stem, *json.loads(line))
            for log in logs
            for line in log.read_bytes().split(b"\n")[:-1]
        ]

    def messages(self, topic: str) -> list[Message]:
        return [message for message in self._messages if message.topic == topic]

    def from_main(self, topic: str) -> list[Any]:
        return [message.data for message in self.messages(topic) if message.process == MAIN]

    @property
    def doubts(self) -> list[str]:
        """Sentences on the work that was cut short, or may have gone unseen."""
        found = [*self._doubts, *self._unseen()]
        for message in (*self.messages("crashed"), *self.messages("failed")):
            if message.process != MAIN:
                found.append(f"A Python process of the program {message.data}. Repair it first.")
            elif message.topic == "crashed":
                found.append(f"The program {message.data}. Repair it first.")
        for message in self.messages("unwatched"):
            found.append(f"A Python process of the program could not be watched: {message.data}.")
        return list(dict.fromkeys(found))

    def _unseen(self) -> Iterator[str]:
        working = {message.data for message in self.messages("working")}
        for pid, file, line in (message.data for message in self.messages("awaited")):
            if pid not in working:
                yield (
                    f"{file}:{line} started a worker that could not be watched. Leave PYTHONPATH "
                    "as it is, and start no fork server before the watching begins."
                )
        launched = [message.data for message in self.messages("program")]
        workers = working | {message.data for message in self.messages("worker")}
        ended = {message.process for message in self.messages("ended")}
        # Workers are left out, since they answer for no launch and a pool kills its own.
        parents = {
            name: parent
            for name, _, (pid, parent) in self.messages("started")
            if name != MAIN and pid not in workers
        }
        for name in parents:
            if name not in ended and not _is_running(self.folder / f"{name}.log"):
                yield "A Python process of the program was killed. Let it run to its end."
        launchers = {message.data for message in self.messages("launcher")}
        # All the Pythons that one shell starts answer for one launch.
        answered = {name if parent in launchers else parent for name, parent in parents.items()}
        if len(launched) > len(answered):
            places = dict.fromkeys(f"{name} at {file}:{line}" for name, file, line in launched)
            yield (
                f"The program started another process ({', '.join(list(places)[:3])}), which may "
                "have run Python unseen. Start Python with the program's own environment and "
                "without -I, -E or -S, and run other programs before or after this one."
            )


def _is_running(log: Path) -> bool:
    if sys.platform == "win32":
        return False
    with log.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextlib.contextmanager
def watching_here(probes: Probes) -> Iterator[tuple[Watch, Process]]:
    """Install probes in this process, and in those that it starts, until the block ends.

    To get the findings, call the process's `end` and the watch's `collect` inside the block.
    """
    folder, owner = Path(tempfile.mkdtemp(prefix="rfpad-")).absolute(), os.getpid()
    watch, process = Watch(folder, probes), Process(folder, MAIN)
    try:
        process.send("started", [owner, os.getppid()])
        if (workers := sys.modules.get("multiprocessing")) and workers.active_children():
            watch._doubts.append(
                "Worker processes were already running, and what they do cannot be seen. Start "
                "them inside the with block."
            )
        with process.undo, _passed_on(watch):
            process.start(owns_process=False)
            yield watch, process
    finally:
        if os.getpid() == owner:  # The child of a fork may leave the block too.
            shutil.rmtree(folder, ignore_errors=True)


_open_blocks: list[Watch] = []
_environment_before: dict[str, str | None] = {}


@contextlib.contextmanager
def _passed_on(watch: Watch) -> Iterator[None]:
    """Set the run's variables. Blocks may end in any order, so the last one restores them."""
    _open_blocks.append(watch)
    for name, value in watch.environment().items():
        _environment_before.setdefault(name, os.environ.get(name))
        os.environ[name] = value
    try:
        yield
    finally:
        _open_blocks.remove(watch)
        if not _open_blocks:
            set_variables(_environment_before)
            _environment_before.clear()
