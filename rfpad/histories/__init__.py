"""The histories, and what another package needs to add one."""

from typing import TYPE_CHECKING

from behavior_versions import ConfigError, flag
from behavior_versions.errors import printable, quote, suggest
from rfpad.core.axes import GlobalAxis, SlidingAxis, Split, TransposedAxis, sliding_axis
from rfpad.core.layer import Layer
from rfpad.core.plan import NotModelledError, PastLength, Plan
from rfpad.histories import aidge, default, mxnet, returnn_tf, returnn_torch  # noqa: F401
from rfpad.histories.base import HISTORIES, Behavior

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

__all__ = [
    "Behavior",
    "GlobalAxis",
    "Layer",
    "NotModelledError",
    "PastLength",
    "Plan",
    "SlidingAxis",
    "Split",
    "TransposedAxis",
    "flag",
    "sliding_axis",
]

DEFAULT = "rfpad"
ENTRY_POINT_GROUP = "rfpad.histories"


def history_names() -> list[str]:
    """Every history's name, the default first. Those of other packages are not imported."""
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINT_GROUP).names
    return [DEFAULT, *sorted((set(HISTORIES) | installed) - {DEFAULT})]


def history_named(name: str) -> type[Behavior]:
    """The history of this name, from rfpad or from an installed package."""
    name = name.strip().lower()
    if name not in HISTORIES:
        from importlib.metadata import entry_points

        for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
            _load(entry_point)
    if name not in HISTORIES:
        raise ConfigError(f"unknown history {quote(name)}. {suggest(name, history_names())}")
    return HISTORIES[name]


def _load(entry_point: "EntryPoint") -> None:
    name, fault = entry_point.name, "it defines no history of that name"
    try:
        entry_point.load()
    except Exception as error:  # another package's code
        fault = f"{type(error).__name__}: {error}"
    else:
        if name in HISTORIES:
            return
    raise ConfigError(
        f"history {quote(name)} cannot be loaded from {quote(entry_point.value)}: "
        f"{printable(fault)}. Repair or reinstall the package that has this entry point."
    )


def parse_behavior(text: str) -> Behavior:
    """Read a behavior of any history, such as `"3"` or `"mxnet:1.0"`."""
    name, colon, _ = text.partition(":")
    return history_named(name if colon else DEFAULT).parse(text)
