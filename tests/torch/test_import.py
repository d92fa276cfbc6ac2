"""Importing rfpad changes nothing in torch. Using it turns the check between ranks on."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.shared import ROOT

PICKLE = ROOT / "tests" / "fixtures" / "torch" / "0.1.0" / "model.pt"
PROGRAM = """
import functools, json, sys, torch
from pathlib import Path
from torch.nn.modules import module
from tests.support.forks import in_forks

def snapshot():
    hooks = [len(value) for name, value in vars(module).items() if name.endswith("_hooks")]
    classes = torch, torch.Tensor, torch.nn.Module, torch.nn.functional, torch.nn.Conv1d
    methods = [{n: id(v) for n, v in vars(each).items() if callable(v)} for each in classes]
    return hooks, methods, [type(each).__module__.startswith("rfpad") for each in sys.meta_path]

def use(name, code):
    before = snapshot()
    import rfpad, rfpad.torch
    is_unchanged = snapshot() == before
    exec(code)
    hooks = len(module._global_module_registration_hooks)
    Path(sys.argv[2], name).write_text(f"{is_unchanged} {hooks}")

uses = json.loads(sys.argv[1]).items()
in_forks(*[(variables, functools.partial(use, name, code)) for name, (code, variables) in uses])
"""
USES = {
    "built": "rfpad.torch.MaxPool1d(2); rfpad.torch.MaxPool1d(2)",
    "converted": "rfpad.torch.convert(torch.nn.MaxPool1d(2))",
    "unpickled": f"torch.load({str(PICKLE)!r}, weights_only=False)",
    "set": "rfpad.set_behavior_version(5)",
    "configured": "rfpad.configure({'rf_use_mask': True})",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each use, whether the import left torch as it was, and the number of hooks after it."""
    folder = tmp_path_factory.mktemp("uses")
    uses = {name: (code, {}) for name, code in USES.items()}
    uses |= {"unused": ("", {}), "environment": ("", {"RFPAD_BEHAVIOR": "5"})}
    environment = {name: value for name, value in os.environ.items() if name != "RFPAD_BEHAVIOR"}
    command = [sys.executable, "-c", PROGRAM, json.dumps(uses), folder]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    return {name: (folder / name).read_text().split() for name in uses}


def test_an_import_alone_adds_no_hook(outcomes):
    assert outcomes["unused"] == ["True", "0"]


@pytest.mark.parametrize("use", USES)
def test_importing_changes_nothing_and_the_first_use_adds_one_hook(outcomes, use):
    assert outcomes[use] == ["True", "1"]


def test_a_behavior_in_the_environment_counts_as_chosen(outcomes):
    assert outcomes["environment"][-1] == "1"
