"""What a snapshot notes of the process: its packages, its behaviors, and its seeds."""

import contextlib
import hashlib
import platform
import random
import sys
from collections.abc import Iterable
from types import ModuleType

import behavior_versions
from rfpad.measure.frameworks.base import Framework

_UNUSED = 623
"""A Mersenne Twister that has drawn nothing stands at the end of its key."""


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
    found = []
    for setting in behavior_versions.settings():
        # A toolkit whose default is retired has none, until the program chooses.
        with contextlib.suppress(behavior_versions.ConfigError, Warning):
            found.append(str(setting.current()))
    if (basic := sys.modules.get("returnn.util.basic")) and basic.BehaviorVersion.is_set():
        found.append(f"returnn:{int(basic.BehaviorVersion.get_if_set())}")
    return found


def behavior_of(module: object) -> str:
    """The behavior of one of rfpad's own layers, or else no text."""
    is_own = type(module).__module__.startswith("rfpad.")
    return str(getattr(module, "behavior", "")) if is_own else ""


def random_states(frameworks: Iterable[Framework]) -> dict[str, str]:
    """For each global generator that may have been used, what tells its seed from another."""
    states = {each.packages[0]: state for each in frameworks if (state := each.random_state())}
    twisters = {"random": random.getstate()[1]}
    if numpy_random := sys.modules.get("numpy.random"):
        state = numpy_random.get_state(legacy=False)["state"]
        twisters["numpy"] = (*state.get("key", ()), state.get("pos", _UNUSED))
    for name, (*key, position) in twisters.items():
        if position < _UNUSED:
            states[name] = hashlib.sha256(repr((key[:8], position)).encode()).hexdigest()[:12]
    return states
