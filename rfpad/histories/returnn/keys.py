"""The config keys of RETURNN's flags, and how a pin is spelt in a config."""

import dataclasses

from behavior_versions import Flag
from rfpad.histories.returnn.flags import OPTION_CLASSES, OPTION_DICTS, ReturnnFlags

NESTED_FLAGS = (*OPTION_DICTS, *OPTION_CLASSES)
"""The flags whose key stands inside a dict of the config."""

TOP_LEVEL_KEYS = tuple(
    field.name
    for field in dataclasses.fields(ReturnnFlags)
    if Flag in field.metadata
    and field.metadata[Flag].keep is None
    and field.name not in NESTED_FLAGS
)
"""The flags that a config sets with a key of the same name at its top level."""

FALLBACK_KEYS = {"rf_att_dropout_broadcast": "rf_dropout_broadcast"}
"""The keys that decide a flag when the flag's own key is not set."""


def option_value(name: str, value: bool) -> object:
    """Return what RETURNN's option takes for a value of its flag."""
    if name == "monotonic_data_keys":
        return ["complete_frac", "seq_idx"] if value else []
    return value


def pin_line(name: str, value: bool) -> str:
    """Spell a pin as a line of a RETURNN config, or as a comment that says where it goes."""
    if name in OPTION_CLASSES:
        return f'# In each {OPTION_CLASSES[name]}: "{name}": {option_value(name, value)}'
    if name in OPTION_DICTS:
        holder, *others = OPTION_DICTS[name]
        comment = f"  # or in {' or '.join(others)}" if others else ""
        return f'{holder}["{name}"] = {value}{comment}'
    return f"{name} = {value}"


def step_for_nested_key(name: str, value: bool = False) -> str:
    """Say how to set, by hand, a flag whose key stands inside a dict."""
    if name in OPTION_CLASSES:
        item = f'"{name}": {option_value(name, value)}'
        return f"Give each {OPTION_CLASSES[name]}, if there is one, {item}."
    holders = " or ".join(OPTION_DICTS[name])
    return f"If the config has {holders}, end it with this line: {pin_line(name, value)}"
