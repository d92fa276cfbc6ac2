"""`rfpad migrate --run`."""

import json
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest

from tests.support.cli import POOL, SUBSAMPLE, config_file, rfpad_cli

pytestmark = pytest.mark.slow

PRELUDE = """\
import os, subprocess, sys, numpy, rfpad
rfpad.configure(sys.argv[1])
print(rfpad.max_pool(-numpy.ones((1, 1, 2)), 2, padding=1).tolist(), sys.argv[2:])
"""
POOL_PIN = {"pool_ignore_pad": False}
EVERY_PIN = {**POOL_PIN, "rf_use_mask": False, "rf_use_same_static_padding": False}
TOOLKIT = """\
from behavior_versions import Behavior, Setting, change, flag

class Mel(Behavior, history="melrun", versions=[1, 2, 3, 4], retired=[1]):
    floor: float = flag(since=2, old=1.0, new=2.0, why="A.", later=[change(since=4, new=3.0, why="B.")])
    dither: bool = flag(since=3, off="None.", on="Noise.", why="C.")
    layout: bool = flag(since=4, off="Rows.", on="Columns.", why="D.", keep="Pass rows=True.")

SETTING = Setting(Mel, "MELRUN_BEHAVIOR")
"""  # noqa: E501


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def migrate(path, *options, body="", prelude=PRELUDE, arguments=()):
    Path("run.py").write_text(prelude + textwrap.dedent(body))
    return rfpad_cli(
        "migrate", path, "--format", "json", *options, "--run", "run.py", path, *arguments
    )


def settings_in(path):
    return tomllib.loads(path.read_text())


def test_only_the_pin_that_the_run_needs_is_written(tmp_path):
    path = config_file(tmp_path, behavior_version=2)
    done = migrate(path, "--write", arguments=["--", "--prune"])
    assert (done.status, done.json["pins"]) == (0, POOL_PIN)
    assert settings_in(path) == {"behavior_version": 5, **POOL_PIN}
    assert done.err == "[[[0.0, 0.0]]] ['--', '--prune']\n"


def test_the_pins_cover_both_the_run_and_the_layers_that_the_file_lists(tmp_path):
    path = config_file(tmp_path, {**SUBSAMPLE, "lengths": False}, behavior_version=2)
    assert migrate(path).json["pins"] == {**POOL_PIN, "rf_use_same_static_padding": False}
    assert settings_in(path)["behavior_version"] == 2


def test_a_pin_that_the_run_did_not_need_is_listed_and_goes_only_with_prune(tmp_path):
    path = config_file(tmp_path, behavior_version=5, **EVERY_PIN)
    report = migrate(path, "--write").json
    assert (report["unneeded_pins"].keys(), report["removed"]) == (EVERY_PIN.keys() - POOL_PIN, {})
    assert settings_in(path) == {"behavior_version": 5, **EVERY_PIN}
    assert migrate(path, "--write", "--prune").json["removed"] == report["unneeded_pins"]
    assert settings_in(path) == {"behavior_version": 5, **POOL_PIN}


@pytest.mark.parametrize(
    ("body", "prelude"),
    [
        ("subprocess.run([sys.executable, '-I', '-c', ''])", PRELUDE),
        ("", PRELUDE.replace("configure(sys.argv[1])", "set_behavior_version(5)")),
        ("", ""),
    ],
    ids=["unseen process", "another version", "no call"],
)
def test_a_run_with_doubts_rules_nothing_out(tmp_path, body, prelude):
    path = config_file(tmp_path, POOL, behavior_version=2, rf_use_mask=False)
    report = migrate(path, "--prune", body=body, prelude=prelude).json
    assert (report["pins"].keys(), report["removed"]) == (EVERY_PIN.keys() - {"rf_use_mask"}, {})
    assert "rules nothing out" in " ".join(report["notes"])


def test_a_run_that_fails_leaves_the_file_alone(tmp_path):
    path = config_file(tmp_path, behavior_version=2)
    done = migrate(path, "--write", body="os._exit(0)")
    assert (done.status, settings_in(path)) == (2, {"behavior_version": 2})
    assert "rules nothing out" in done.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--prune"], "Add --run"),
        (["--run"], "takes a script"),
        (["--run", "missing.py"], "cannot be read"),
        (["--to", "1", "--run", "run.py"], "never lowers"),
    ],
)
def test_bad_usage_is_refused_before_the_script_runs(tmp_path, options, cause):
    Path("run.py").write_text("open('ran', 'w')")
    done = rfpad_cli("migrate", config_file(tmp_path, behavior_version=2), *options)
    assert (done.status, Path("ran").exists()) == (2, False)
    assert cause in done.err


@pytest.mark.parametrize(
    ("read", "reached"), [("floor", "melrun:4,floor=1.0"), ("layout", "melrun:3")]
)
def test_a_toolkits_retired_config_gets_the_pins_of_the_flags_that_are_read(read, reached):
    Path("melrun.py").write_text(TOOLKIT)
    Path("model.toml").write_text("[melrun]\nbehavior_version = 1\n")
    Path("run.py").write_text(f"from melrun import SETTING\nSETTING.configure('model.toml').{read}")
    options = ["--import", "melrun.py", "--format", "json", "--run", "run.py"]
    command = [sys.executable, "-m", "rfpad", "migrate", "model.toml", *options]
    assert json.loads(subprocess.run(command, capture_output=True).stdout)["to"] == reached


def test_the_config_of_a_toolkit_that_was_not_imported_gets_no_pins_of_rfpads():
    Path("melrun.py").write_text(TOOLKIT.replace('_BEHAVIOR"', '_BEHAVIOR", key="era"'))
    Path("model.toml").write_text("era = 2\n")
    prelude = "from melrun import SETTING\nSETTING.configure('model.toml').floor"
    done = migrate("model.toml", "--write", prelude=prelude)
    assert (done.status, settings_in(Path("model.toml"))) == (2, {"era": 2})
    assert "--to melrun:latest, and --import" in done.err
