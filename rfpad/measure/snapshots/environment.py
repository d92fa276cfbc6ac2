"""What a snapshot notes of the process: its packages, its behaviors, and its child processes."""

import mmap
import os
import platform
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType

import behavior_versions
from behavior_versions.errors import printable
from rfpad.core.stack import frames_from, module_of
from rfpad.measure.capture import IN_ANOTHER_PROCESS
from rfpad.upgrade.auditing.children import ChildProcess, watch_children

_MOST_DOUBTS = 20
_HELPERS = ("torch.utils.data.", "torch._inductor.")
"""These start processes to load data, which is seen later as an input, or to build kernels."""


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


def watching_processes(miss: Callable[[str], None]) -> AbstractContextManager[None]:
    """Report each child process that could run a model. A fork reports by itself, if it does."""

    def on_child(child: ChildProcess) -> None:
        callers = map(module_of, frames_from(sys._getframe()))
        if child.kind == "program" and not any(each.startswith(_HELPERS) for each in callers):
            miss(
                f"The program started another process ({printable(child.name)}), whose modules "
                "cannot be seen. Run the model in one process, and other programs before or after."
            )

    return watch_children(on_child)
