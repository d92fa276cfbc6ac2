"""What a snapshot notes of the process: its packages, its behaviors, and its child processes."""

import contextlib
import mmap
import multiprocessing.process
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import behavior_versions
from rfpad.core.stack import first_outside, module_of
from rfpad.measure.capture import IN_ANOTHER_PROCESS
from rfpad.measure.frameworks.base import wrap_method

_MOST_DOUBTS = 20
_DATA_LOADERS = ("torch.utils.data.", "returnn.")
_PYTHON = re.compile(r"(^|[\s/\\])(python[\d.]*|torchrun)(\.exe)?\s")


class Doubts:
    """Sentences on what the snapshot may have missed. A forked child can add to them too."""

    def __init__(self) -> None:
        self._sentences: dict[str, None] = {}
        self._process, self._from_child = os.getpid(), mmap.mmap(-1, 1)

    def add(self, sentence: str) -> None:
        if os.getpid() != self._process:
            self._from_child[0] = 1
        elif len(self._sentences) < _MOST_DOUBTS:
            self._sentences[sentence] = None

    def sentences(self) -> list[str]:
        return list(self._sentences | ({IN_ANOTHER_PROCESS: None} if self._from_child[0] else {}))


def packages() -> dict[str, str]:
    """The version of Python, and of each imported package that states one."""
    versions = {"python": platform.python_version()}
    for name, module in sorted(sys.modules.copy().items()):
        is_package = issubclass(type(module), ModuleType) and "." not in name and name[:1] != "_"
        if is_package and name not in sys.stdlib_module_names:
            # A lazy module answers an ordinary lookup by importing, even one of `__dict__`.
            attributes = object.__getattribute__(module, "__dict__")
            lazy = attributes.get("_objects")  # as in transformers
            version = (lazy if isinstance(lazy, dict) else attributes).get("__version__")
            version = version or attributes.get("__version__")
            if isinstance(version, str):
                versions[name] = str(version)
    return versions


def behaviors() -> list[str]:
    """The behavior in force, for each toolkit that has one."""
    found = [str(setting.current()) for setting in behavior_versions.settings()]
    if (basic := sys.modules.get("returnn.util.basic")) and basic.BehaviorVersion.is_set():
        found.append(f"returnn:{int(basic.BehaviorVersion.get_if_set())}")
    return found


@contextlib.contextmanager
def watching_processes(miss: Callable[[str], None]) -> Iterator[None]:
    """Report new Python interpreters. A forked child reports by itself, if it calls a module."""

    def on_start(original: Any, process: Any) -> Any:
        method = process._start_method or multiprocessing.get_start_method(allow_none=True)
        is_forked = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
        code = getattr(process._target, "__module__", None) or type(process).__module__
        if not is_forked and not code.startswith(_DATA_LOADERS):
            miss(IN_ANOTHER_PROCESS)
        return original(process)

    def on_popen(original: Any, popen: Any, /, *args: Any, **kwargs: Any) -> None:
        original(popen, *args, **kwargs)
        words = popen.args if isinstance(popen.args, list | tuple) else [popen.args]
        caller = first_outside(sys._getframe(), ("subprocess", "rfpad"))
        # torch's compiler starts interpreters of its own, to build and to try kernels.
        is_compiler = module_of(caller).startswith("torch._inductor.")
        if not is_compiler and _PYTHON.search(" ".join(map(os.fsdecode, words))):
            miss(IN_ANOTHER_PROCESS)

    with contextlib.ExitStack() as undo:
        wrap_method(undo, multiprocessing.process.BaseProcess, "start", on_start)
        wrap_method(undo, subprocess.Popen, "__init__", on_popen)
        yield
