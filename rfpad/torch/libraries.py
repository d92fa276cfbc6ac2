"""Tells the code of a model from the code that it runs on.

No type says who wrote a function or a class, so this goes by the module that defines it.
"""

import functools
import sys
import sysconfig
from typing import Any

_FOUNDATIONS = frozenset({"torch", "numpy", "sympy", "rfpad", "rfpad_torch", "behavior_versions"})
_MODEL_FRAMEWORKS = frozenset({"torch", "keras", "transformers", "rfpad"})
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def package_of(value: Any) -> str:
    """The top-level package that defines a function or a class."""
    return str(getattr(value, "__module__", "")).partition(".")[0]


@functools.cache
def is_foundation(module: str | None) -> bool:
    """Whether a module, given by its name, is a part of Python, torch, NumPy or rfpad."""
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _FOUNDATIONS
    # A user's own `wave.py` or `code.py` takes the place of Python's.
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith(STANDARD_LIBRARY)


def is_from_framework(value: Any) -> bool:
    """Whether a hook or a class belongs to a framework, whose hooks and calls compute nothing."""
    return package_of(value) in _MODEL_FRAMEWORKS
