"""Starting the process of each run, and ending it."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rfpad.measure.bisection.messages import Request, Response, RunFiles

_START = (
    "import os, sys; sys.path[:] = sys.argv[1].split(os.pathsep); "
    "from rfpad.measure.bisection.child import main; main(*sys.argv[2:])"
)
_TAIL_BYTES = 4000
_LONGEST_FAILURE = 200


class ScriptRun(NamedTuple):
    files: RunFiles
    response: Response

    def error_output(self) -> list[str]:
        """The last lines that the script wrote to its standard error."""
        with self.files.stderr.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return file.read().decode(errors="replace").strip().splitlines()


def run_in_child(command: Sequence[str], request: Request, folder: Path) -> ScriptRun:
    """Run a script with its arguments. Nothing that it started outlives this call."""
    files = RunFiles(Path(tempfile.mkdtemp(dir=folder)))
    files.request.write_text(request.model_dump_json(), encoding="utf-8")
    start = [sys.executable, "-c", _START, os.pathsep.join(sys.path), str(files.request.parent)]
    with files.stdout.open("wb") as stdout, files.stderr.open("wb") as stderr:
        child = subprocess.Popen(
            [*start, *command],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env={"PYTHONHASHSEED": "0", **os.environ},  # The order of a set is then repeatable.
            start_new_session=True,
        )
        try:
            status = child.wait()
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
            child.wait()
    if files.response.exists():
        run = ScriptRun(files, Response.model_validate_json(files.response.read_bytes()))
    else:
        how = f"was ended by signal {-status}" if status < 0 else f"quit with status {status}"
        run = ScriptRun(files, Response(failure=f"{how} before its outputs were stored"))
    failure = run.response.failure
    if failure and (lines := run.error_output()):
        last = lines[-1][:_LONGEST_FAILURE]
        is_its_message = last.startswith(failure.removeprefix("raised "))
        run.response.failure = f"raised {last}" if is_its_message else f"{failure}: {last}"
    return run
