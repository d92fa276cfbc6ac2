"""Notices the child processes of a run. The audit cannot see what they read or call."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, Literal, NamedTuple

from rfpad.core.hooks import hooked
from rfpad.core.stack import first_outside, line_of, module_of
from rfpad.upgrade.auditing.call_sites import LIBRARY_PACKAGES

_HARMLESS_PROGRAMS = re.compile(
    r"""(?: git | uname | hostname | date | true | echo | sleep | which | file | ldconfig
          | ls | cat | cp | mv | rm | mkdir | touch | df | du | tar | gzip | zcat | cf
          | head | tail | grep | sort | wc | cut | ps | free | nproc | lscpu | sysctl | getconf
          | nvidia-smi | rocm-smi | nvcc | cc | c\+\+ | gcc | g\+\+ | clang | clang\+\+ | ld
          | qstat | squeue | scontrol | ffmpeg | ffprobe | sox | flac | lame | espeak | espeak-ng
        ) (?:-\d+|\.exe)?""",
    re.VERBOSE,
)
"""Programs that are known to run no model."""
_MONITORS = (
    "returnn.util.multi_proc_manager_with_watchdog",
    "returnn.util.watch_memory",
    "returnn.util.watch_stall",
    "returnn.torch.util.diagnose_gpu",
)
"""The modules of RETURNN whose processes only monitor the run, or hold a shared counter."""
_SHELLS = ("sh", "bash", "dash", "zsh")
_PROCESS_LIBRARIES = (
    *LIBRARY_PACKAGES,
    "subprocess",
    "multiprocessing",
    "concurrent",
    "asyncio",
    "os",
)


class ChildProcess(NamedTuple):
    """A child process, and the line of the user's code that started it."""

    kind: Literal["fork", "returnn worker", "program"]
    """A fork inherits the audit's hooks, and RETURNN's workers report their version checks."""
    name: str
    file: str
    line: int


_callbacks: list[Callable[[ChildProcess], None]] = []
_is_listening = False


@contextlib.contextmanager
def watch_children(callback: Callable[[ChildProcess], None]) -> Iterator[None]:
    """Call back whenever any thread starts a process that could run a model."""
    global _is_listening
    if not _is_listening:  # Python cannot remove such a hook, so there is only ever one
        _is_listening = True
        sys.addaudithook(_on_event)
    hooks = {"multiprocessing.process": {"BaseProcess.start": _on_process_start}}
    _callbacks.append(callback)
    try:
        with hooked(hooks, lambda name: _report_child("program", name)):
            yield
    finally:
        _callbacks.remove(callback)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if not _callbacks or not event.startswith(("os.", "subprocess.")):
        return
    if event in ("os.fork", "os.forkpty"):
        _report_child("fork", "a fork")
    elif event == "os.system":
        _on_program(["sh", "-c", args[0]])
    elif event in ("subprocess.Popen", "os.posix_spawn", "os.exec", "os.spawn"):
        program, words = args[1:3] if event == "os.spawn" else args[:2]
        words = [words] if isinstance(words, str | bytes | os.PathLike) else list(words)
        _on_program([program or words[0], *words[1:]])


def _on_program(command: list[Any]) -> None:
    words = [os.fsdecode(word) for word in command]
    names = (os.path.basename(program) for program in _programs(words))
    if name := next((each for each in names if not _HARMLESS_PROGRAMS.fullmatch(each)), None):
        _report_child("program", name)


def _programs(words: list[str]) -> list[str]:
    """List the programs that a command runs, looking inside a simple `sh -c` script."""
    if os.path.basename(words[0]) not in _SHELLS or words[1:2] != ["-c"] or len(words) < 3:
        return words[:1]
    if re.search(r"[`\n(]", words[2]):
        return words[:1]
    lexer = shlex.shlex(words[2], posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        tokens = list(lexer)
    except ValueError:
        return words[:1]
    pairs = zip([";", *tokens], tokens, strict=False)
    return [token for before, token in pairs if set(before) <= set(";&|")]


def _on_process_start(original: FunctionType, process: Any) -> None:
    original(process)
    if module_of(first_outside(sys._getframe(), ["rfpad", "multiprocessing"])) in _MONITORS:
        return
    # Python has an audit event for a fork, but none for multiprocessing's other start methods.
    if getattr(process._popen, "method", None) != "fork":
        is_worker = hasattr(getattr(process, "pre_init_func", None), "behavior_version_state")
        _report_child("returnn worker" if is_worker else "program", "multiprocessing")


def _report_child(kind: Any, name: str) -> None:
    frame = first_outside(sys._getframe(), _PROCESS_LIBRARIES)
    for callback in tuple(_callbacks):
        callback(ChildProcess(kind, name, *line_of(frame)))
