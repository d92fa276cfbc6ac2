"""Importing rfpad changes nothing in torch. Using it turns the check between ranks on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PICKLE = Path(__file__).parents[1] / "fixtures" / "torch" / "0.1.0" / "model.pt"
PROGRAM = """
import sys, torch
from torch.nn.modules import module

def snapshot():
    hooks = [len(value) for name, value in vars(module).items() if name.endswith("_hooks")]
    classes = torch, torch.Tensor, torch.nn.Module, torch.nn.functional, torch.nn.Conv1d
    methods = [{n: id(v) for n, v in vars(each).items() if callable(v)} for each in classes]
    return hooks, methods, [type(each).__module__.startswith("rfpad") for each in sys.meta_path]

before = snapshot()
import rfpad, rfpad.torch
print(snapshot() == before)
exec(sys.argv[1])
print(len(module._global_module_registration_hooks))
"""


def run(code, **variables):
    command = [sys.executable, "-c", PROGRAM, code]
    return subprocess.check_output(command, env=os.environ | variables, text=True).split()


@pytest.mark.parametrize(
    "use",
    [
        "rfpad.torch.MaxPool1d(2); rfpad.torch.MaxPool1d(2)",
        "rfpad.torch.convert(torch.nn.MaxPool1d(2))",
        f"torch.load({str(PICKLE)!r}, weights_only=False)",
        "rfpad.set_behavior_version(5)",
        "rfpad.configure({'rf_use_mask': True})",
    ],
    ids=["built", "converted", "unpickled", "set", "configured"],
)
def test_importing_changes_nothing_and_the_first_use_adds_one_hook(use):
    assert run(use) == ["True", "1"]


def test_a_behavior_in_the_environment_counts_as_chosen():
    assert run("", RFPAD_BEHAVIOR="5")[-1] == "1"
