"""Telling a RETURNN config from other Python and JSON files."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from behavior_versions.config import VERSION_KEY
from rfpad.histories.default import RfpadBehavior
from rfpad.histories.returnn.keys import TOP_LEVEL_KEYS
from rfpad.upgrade.readers.config import peek
from rfpad.upgrade.readers.returnn.syntax import is_json, without_comments

IGNORED_KEY = "rf_use_same_static_padding"

_UNIQUE_KEYS = {
    *("use_tensorflow", "extern_data", "num_outputs", "get_model", "torch_distributed"),
    *("learning_rate_control", "log_verbosity", "max_seqs"),
    *(key for key in TOP_LEVEL_KEYS if key not in RfpadBehavior.spellings()),
}
"""Keys that only a RETURNN config has."""
_COMMON_KEYS = {"backend", "task", "network", "train", "num_epochs", *TOP_LEVEL_KEYS}
"""Keys of RETURNN that another program's config may have too."""
_KEYS_OF_SCRIPTS = {"get_model", "num_outputs", "max_seqs"}
"""Those of RETURNN's own keys that are also likely names in a program."""
_SHEBANG = r"\A\s*#!.*\b(?:rnn\.py|returnn)(?:[ \t].*)?$"
_ASSIGNED = r"[ \t]*+(?::[^=\n]*+)?=(?!=)"
_IMPORTS = r"^[ \t]*+(?:from[ \t]++|import[ \t]++(?:[\w.]++(?: as \w++)?[ \t]*+,[ \t]*+)*)"


def has_marks_of_config(path: Path) -> bool:
    """Whether a file, even a broken one, has RETURNN's shebang or plainly sets one of its keys."""
    text = peek(path)
    if is_json(path.name, text):
        return f'"{VERSION_KEY}"' in text or is_json_config(path)
    keys = "|".join(("behaviou?r_version", IGNORED_KEY, *TOP_LEVEL_KEYS))
    pattern = rf"{_SHEBANG}|^(?:{keys}|[ \t]*+(?:\w++\.)++{VERSION_KEY}){_ASSIGNED}"
    return re.search(pattern, text, re.MULTILINE) is not None and not is_rfpad_script(text)


def may_set_keys(path: Path, text: str) -> bool:
    """Whether a file is worth parsing, to see which keys it sets."""
    words = (VERSION_KEY, "BehaviorVersion", IGNORED_KEY, *_UNIQUE_KEYS, *_COMMON_KEYS)
    return path.suffix.lower() == ".config" or any(word in text for word in words)


def are_keys_of_config(path: Path, keys: set[str]) -> bool:
    """Whether a file that sets these keys is RETURNN's. Any script may have a `task`."""
    if _has_any(keys, {VERSION_KEY, IGNORED_KEY, *TOP_LEVEL_KEYS}):
        return True
    known = keys & (_UNIQUE_KEYS | _COMMON_KEYS)
    if path.suffix.lower() == ".config":
        return bool(known)
    return _has_any(keys, _UNIQUE_KEYS - _KEYS_OF_SCRIPTS) or {"backend", "get_model"} <= known


def is_rfpad_script(text: str) -> bool:
    """Whether Python code imports rfpad, and shows no sign of being meant for RETURNN."""
    text = re.sub(r"\r\n?", "\n", text)
    if not re.search(rf"{_IMPORTS}(?:rfpad|behavior_versions)\b", text, re.MULTILINE):
        return False
    if re.search(rf"{_SHEBANG}|{_IMPORTS}returnn\b", text, re.MULTILINE):
        return False
    version = re.search(rf"^{VERSION_KEY}{_ASSIGNED}[ \t]*+(\d{{1,9}})\b", text, re.MULTILINE)
    keys = re.findall(rf"^(\w++){_ASSIGNED}", text, re.MULTILINE)
    return not (version and _is_not_an_rfpad_version(int(version[1])) and _COMMON_KEYS & set(keys))


def is_json_config(path: Path) -> bool:
    """Whether a JSON file is RETURNN's rather than one of rfpad's own configs."""
    try:
        root = json.loads(without_comments(peek(path)))
    except (ValueError, RecursionError):
        return False
    if not isinstance(root, dict) or {"rfpad", "layers"} & root.keys():
        return False
    version = root.get(VERSION_KEY)
    if isinstance(version, str):  # RETURNN takes only a number, so this is rfpad's or a mistake
        is_mistake = re.fullmatch(r"\d\d", version) and _is_not_an_rfpad_version(int(version))
        return bool(is_mistake) and _has_any(root, _UNIQUE_KEYS | _COMMON_KEYS)
    if _is_not_an_rfpad_version(version):
        return _has_any(root, _UNIQUE_KEYS | _COMMON_KEYS)
    network = root.get("network")
    is_net_dict = isinstance(network, dict) and any(
        isinstance(layer, dict) and "class" in layer for layer in network.values()
    )
    return is_net_dict or _has_any(root, _UNIQUE_KEYS)


def _is_not_an_rfpad_version(version: object) -> bool:
    return type(version) is int and version not in RfpadBehavior.versions


def _has_any(keys: Collection[str], wanted: set[str]) -> bool:
    return not wanted.isdisjoint(keys)
