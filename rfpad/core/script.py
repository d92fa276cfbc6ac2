"""Running a script in this process, as `python SCRIPT ARG...` would."""

import atexit
import builtins
import os
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, TextIO

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from rfpad.core.exit_handlers import ExitHandlers


class _Context(NamedTuple):
    """What a script sees of how it was started, and may replace."""

    main: ModuleType
    argv: list[str]
    path: list[str]
    stdout: TextIO
    stderr: TextIO

    def enter(self) -> "_Context":
        """Put this context in place, and return the one that was."""
        before = _Context(sys.modules["__main__"], sys.argv, sys.path, sys.stdout, sys.stderr)
        sys.modules["__main__"], sys.argv, sys.path, sys.stdout, sys.stderr = self
        return before


def read_script(script: str) -> bytes:
    try:
        return Path(script).read_bytes()
    except OSError as error:
        raise ConfigError(
            f"{printable(script)}: cannot be read: {error.strerror}. Name a Python script, "
            "without `python` in front."
        ) from None


def run_script(script: str, source: bytes, arguments: Sequence[str]) -> str | None:
    """Return `None` if it succeeds; otherwise, the end of the sentence "The program ..."."""
    file, main = os.path.abspath(script), ModuleType("__main__")
    loader = SourceFileLoader("__main__", file)
    vars(main).update(__file__=file, __cached__=None, __loader__=loader, __builtins__=builtins)
    path = list(sys.path)
    if not sys.flags.safe_path:
        path[:1] = [os.path.dirname(os.path.realpath(file))]
    ours = _Context(main, [script, *arguments], path, sys.stdout, sys.stderr).enter()
    threads, process = set(threading.enumerate()), os.getpid()
    handlers = ExitHandlers()
    try:
        try:
            exec(compile(source, file, "exec", dont_inherit=True), vars(main))
            failure = None
        except BaseException as error:
            if os.getpid() != process:  # a forked child ends with its own status
                raise
            failure = _show(error)
        if os.getpid() != process:
            sys.exit()
        if any(not thread.daemon for thread in set(threading.enumerate()) - threads):
            # As at Python's own exit: a plain join would wait for ever for an idle thread pool.
            threading._shutdown()  # type: ignore[attr-defined]
        handlers.run()
    except KeyboardInterrupt as error:
        failure = _show(error)
    finally:
        handlers.stop_collecting()
        atexit.register(ours.enter().enter)  # the remaining exit handlers get the script's context
    return failure


def _show(error: BaseException) -> str | None:
    """Print what Python prints when this ends a script."""
    if isinstance(error, SystemExit):
        if isinstance(error.code, int | None):
            return f"exited with status {int(error.code)}" if error.code else None
        print(error.code, file=sys.stderr)
        return "exited with status 1"
    frames = error.__traceback__.tb_next if error.__traceback__ else None  # without this module's
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    is_interrupt = isinstance(error, KeyboardInterrupt)
    return "was interrupted" if is_interrupt else f"raised {type(error).__name__}"
