"""The history is held against the source of the installed RETURNN."""

import ast
import functools
import importlib.util
import runpy
from pathlib import Path

import pytest

from rfpad.histories import history_named
from rfpad.histories.returnn.flags import CHECKS, OPTION_CLASSES, OPTION_DICTS
from rfpad.histories.returnn.keys import FALLBACK_KEYS
from rfpad.histories.returnn.runtime import running_under
from tests.support.returnn_frontend import returnn_at
from tests.support.shared import shared

HISTORY = history_named("returnn-torch")
PACKAGE = Path(importlib.util.find_spec("returnn").origin).parent
TAKE_THE_VERSION = ("util.basic:BehaviorVersion.require", "frontend.dims:use_mask_default")
"""These compare with a version that their callers name."""


@functools.cache
def sources():
    return {file: file.read_text() for file in PACKAGE.rglob("*.py")}


def nodes_in(node, names=()):
    """Yield each node with its parent and the name of the function that it is in."""
    for child in ast.iter_child_nodes(node):
        is_named = isinstance(child, ast.FunctionDef | ast.ClassDef)
        yield child, node, ".".join(names)
        yield from nodes_in(child, (*names, child.name) if is_named else names)


def version_checked(node, parent):
    """The first version that a node's check lets through, `None` if it is no check."""
    if isinstance(node, ast.keyword) and node.arg == "default_false_for_behavior_version_up_to":
        return node.value.value + 1
    name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    if name.endswith("BehaviorVersion.require"):
        return next(each.value.value for each in node.keywords if each.arg == "version")
    if not name.endswith(("BehaviorVersion.get", "BehaviorVersion.get_if_set")):
        return None
    if isinstance(parent, ast.FormattedValue):  # it is part of a message
        return None
    assert isinstance(parent, ast.Compare), f"a use that cannot be watched: {ast.unparse(parent)}"
    (op,), (number,) = parent.ops, parent.comparators
    return number.value + {ast.GtE: 0, ast.Lt: 0, ast.Gt: 1, ast.LtE: 1}[type(op)]


def test_the_history_has_every_version_check_of_the_installed_returnn_and_no_other():
    found = set()
    for file, text in sources().items():
        if "BehaviorVersion" in text or "behavior_version_up_to" in text:
            module = ".".join(file.relative_to(PACKAGE).with_suffix("").parts)
            for node, parent, function in nodes_in(ast.parse(text)):
                place = f"{module}:{function}"
                if place not in TAKE_THE_VERSION and (version := version_checked(node, parent)):
                    found.add((version, place))
    assert found == {(version, place) for version, places in CHECKS.items() for place in places}


def test_each_version_up_to_returnns_newest_has_a_flag():
    newest = HISTORY.versions[-1]
    assert f"_latest_behavior_version = {newest}\n" in sources()[PACKAGE / "util/basic.py"]
    assert {each.since for each in HISTORY.flags.values()} == {*range(1, newest + 1)} == {*CHECKS}


@pytest.mark.parametrize("name", [name for name, each in HISTORY.flags.items() if not each.keep])
def test_each_key_is_one_that_returnn_reads(name):
    words = [
        f'"{each}"' for each in (name, FALLBACK_KEYS.get(name, name), *OPTION_DICTS.get(name, ()))
    ]
    if name in OPTION_CLASSES:
        words = [f"class {OPTION_CLASSES[name]}(", f":param {name}:"]
    elif HISTORY.flags[name].part_of:
        words = [f'func_name="{name.removeprefix("rf_use_mask_")}"']
    assert all(any(word in text for text in sources().values()) for word in words)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_running_under_a_mixture_gives_what_returnn_gives_with_those_keys(tensorflow_hidden):
    conformer = runpy.run_path(str(shared("samples/returnn_conformer.py")))["run"]

    def output(version, **keys):
        with returnn_at("returnn-torch", version, **keys):
            return conformer(train=True)[0].tobytes()

    outputs = set()
    for name in ("rf_use_mask_conv", "rf_use_mask_pool", "rf_conformer_conv_norm_use_mask"):
        with running_under(HISTORY.at(21, **{name: True})) as run:
            mixed = output(21, **{name: False})
        assert (str(run.behavior), run.pins, run.doubts) == ("returnn-torch:21", {name: False}, [])
        assert name in run.reads
        assert mixed == output(21, **{name: True})
        outputs.add(mixed)
    with running_under(HISTORY.at(38)):
        outputs.add(newest := output(21))
    assert newest == output(38)
    assert len(outputs | {output(21)}) == 5
