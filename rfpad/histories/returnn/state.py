"""The version and config keys of the real RETURNN in this process. This never imports it."""

import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from rfpad.histories import Behavior, history_named
from rfpad.histories.returnn.flags import OPTION_DICTS
from rfpad.histories.returnn.keys import FALLBACK_KEYS, TOP_LEVEL_KEYS
from rfpad.histories.returnn_tf import ReturnnTfBehavior
from rfpad.histories.returnn_torch import ReturnnTorchBehavior

_MISSING = object()

_overridden: dict[tuple[int, str], tuple[dict[str, Any], object, bool]] = {}
"""For each overridden key: its dict, the dict's earlier entry, and the flag's earlier value."""


class Configuration(NamedTuple):
    """The backend, the version and the pins that a program has set."""

    history: str
    version: int
    is_set: bool
    """The program has set the version. Otherwise it is RETURNN's default."""
    pins: tuple[tuple[str, bool], ...]

    def behavior(self) -> Behavior:
        return _behavior(self.history, self.version, self.pins)


@functools.lru_cache(64)
def _behavior(history: str, version: int, pins: tuple[tuple[str, bool], ...]) -> Behavior:
    return history_named(history).at(version, **dict(pins))


def _version_class() -> Any:
    return getattr(sys.modules.get("returnn.util.basic"), "BehaviorVersion", None)


def is_in_use() -> bool:
    """Whether a version has been set, or a backend has been selected."""
    return _version_class() is not None and _version_class()._get_state() != (None, 0)


def current_configuration(backend: str | None = None) -> Configuration:
    """Read the version and the pins that hold at this moment, as the program itself set them."""
    version, lowest = _version_class()._get_state()
    if backend is None and hasattr(sys.modules.get("returnn.frontend"), "get_selected_backend"):
        backend = sys.modules["returnn.frontend"].get_selected_backend()
    is_tf = backend in ("tf", "returnn_layers_tf") or (
        backend is None and "returnn.tf.network" in sys.modules
    )
    config = _global_config()
    pins = {flag: value for flag, _, value in _keys_set(config)} if config else {}
    return Configuration(
        (ReturnnTfBehavior if is_tf else ReturnnTorchBehavior).history,
        lowest if version is None else version,
        version is not None,
        tuple(pins.items()),
    )


def override_keys(config: Any, behavior: Behavior) -> list[str]:
    """Make the keys that a config sets agree with a behavior. Return the changed flags."""
    wanted, changed = behavior.flag_values, []
    for flag, holder, own in list(_keys_set(config)):
        parts = [name for name, each in behavior.flags.items() if each.part_of == flag]
        if differing := [name for name in parts or [flag] if wanted[name] != own]:
            _overridden.setdefault((id(holder), flag), (holder, holder.get(flag, _MISSING), own))
            holder[flag] = None if parts else wanted[flag]
            changed += differing
    return changed


def restore_keys() -> None:
    """Undo `override_keys`."""
    while _overridden:
        (_, key), (holder, before, _) = _overridden.popitem()
        if before is _MISSING:
            holder.pop(key, None)
        else:
            holder[key] = before


def apply_version_again() -> None:
    """Make RETURNN check for version 16 again. It caches that answer when the version is set."""
    if (versions := _version_class()) is not None:
        versions._reset(versions._get_state())


def _global_config() -> Any:
    module = sys.modules.get("returnn.config")
    if module is None or not hasattr(module, "get_global_config"):
        return None
    if "returnn.tf.compat" in sys.modules:
        return module.get_global_config(raise_exception=False)
    # RETURNN's own lookup would turn off the eager mode of a TensorFlow that it finds imported.
    mains = (sys.modules.get(name) for name in ("__main__", "returnn.__main__"))
    candidates = [module._global_config, *(getattr(main, "config", None) for main in mains)]
    return next((each for each in candidates if isinstance(each, module.Config)), None)


def _keys_set(config: Any) -> Iterator[tuple[str, dict[str, Any], bool]]:
    """Yield each flag that the config sets, with the dict that holds its key, and its value."""
    top = config.typed_dict
    places = [(flag, top) for flag in TOP_LEVEL_KEYS] + [
        (flag, top[name])
        for flag, names in OPTION_DICTS.items()
        for name in names
        if isinstance(top.get(name), dict)
    ]
    for flag, holder in places:
        value = holder.get(flag)
        if (id(holder), flag) in _overridden:
            value = _overridden[id(holder), flag][2]
        elif holder is top and value is None:
            keys = (
                key for key in (flag, FALLBACK_KEYS.get(flag)) if key in top or key in config.dict
            )
            value = next(
                (each for key in keys if (each := config.bool(key, None)) is not None), None
            )
        if value is not None:
            yield flag, holder, bool(value)
