"""`check` and `migrate` on flags that have nothing to do with padding."""

import dataclasses
import enum
import json
import subprocess
import sys
import tomllib

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import rfpad
from behavior_versions import Behavior, ConfigError, Setting, flag
from rfpad import histories
from rfpad.histories import Plan, sliding_axis
from rfpad.upgrade.prover.coverage import covered_flags
from tests.support.cli import POOL, config_file, rfpad_cli

WORDS = {"off": "Off.", "on": "On.", "why": "Why."}


class Act(enum.Enum):
    RELU = "relu"
    GELU = "gelu"


class Plain(Behavior, history="Plain", versions=range(1, 7)):
    scale: bool = flag(since=2, **WORDS)
    eps: float = flag(since=3, old=1e-5, new=1e-6, why="Why.")
    act: Act = flag(since=3, old=Act.RELU, new=Act.GELU, why="Why.")
    clip: float | None = flag(since=4, old=None, new=1.0, why="Why.")
    bias: bool = flag(since=5, keep="Pass bias=False.", **WORDS)
    limit: float = flag(since=6, old=float("inf"), new=9.0, why="Why.")


SETTING = Setting(Plain, "PLAIN_BEHAVIOR")


class Planned(histories.Behavior, history="planned", versions=range(1, 7)):
    ignore_pad: bool = flag(since=2, **WORDS)
    attention_scale: bool = flag(since=3, **WORDS)
    shared: bool = flag(since=4, plan_only=False, **WORDS)
    only_kernel_11: bool = flag(since=5, **WORDS)

    def plan(self, layer):
        zeros = not (self.ignore_pad or self.shared) or self.version == 6
        zeros = self.only_kernel_11 if layer.kernel == (11,) else zeros
        return Plan(layer.op, tuple(map(sliding_axis, layer.windows, layer.padding)), zeros)


@pytest.fixture
def write(tmp_path):
    def run(text, name="model.toml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return run


def test_the_prover_covers_the_flags_that_plans_read():
    assert covered_flags(Planned) == {"ignore_pad"}
    assert covered_flags(Plain) == set()
    for name in ("rfpad", "mxnet", "aidge"):
        assert covered_flags(histories.history_named(name)) == set(
            histories.history_named(name).flags
        )


@pytest.mark.parametrize("unpack", [dataclasses.asdict, lambda behavior: behavior.flag_values])
def test_a_plan_that_takes_all_flags_at_once_covers_none_by_that(unpack):
    class Unpacking(histories.Behavior, history="unpacking", versions=[1, 2]):
        ignore_pad: bool = flag(since=2, **WORDS)
        attention_scale: bool = flag(since=2, **WORDS)

        def plan(self, layer):
            unpack(self)
            return Plan(layer.op, (), not self.ignore_pad)

    assert covered_flags(Unpacking) == {"ignore_pad"}


@pytest.mark.parametrize(
    ("old", "kernel", "verdict", "pins"),
    [
        (1, 3, "unchanged", {}),
        (2, 3, "unknown", {"attention_scale": False}),
        (3, 3, "unknown", {"shared": False}),
        (4, 3, "unknown", {"only_kernel_11": False}),
        (4, 11, "unchanged", {}),
    ],
)
def test_a_flag_that_the_prover_does_not_cover_is_unknown_and_pinned(
    tmp_path, old, kernel, verdict, pins
):
    layer = POOL | {"padding": 0, "kernel": kernel}
    path = config_file(tmp_path, layer, behavior_version=f"planned:{old}")
    report = rfpad.check(path, new=old + 1)
    assert (report.verdict, report.pins) == (verdict, pins)
    assert rfpad.migrate(path, old + 1, write=True).pins == pins
    assert rfpad.check(path, new=f"planned:{old + 1}").pins == pins


def test_a_plan_that_looks_at_the_version_is_compared_although_no_flag_differs(tmp_path):
    path = config_file(tmp_path, POOL, behavior_version="planned:5")
    assert rfpad.check(path).verdict == "changes"
    with pytest.raises(ConfigError, match="no pins are known"):
        rfpad.migrate(path)


@pytest.mark.parametrize(
    ("text", "new"),
    [
        ("[Plain]\nbehavior_version = 2\nown_key = 1", None),
        ("[tool.plain]\nbehavior_version = 2", None),
        ('behavior_version = "plain:2"\nlayers = 12', None),
        ("behavior_version = 2", "plain:latest"),
        ("[rfpad]\nbehavior_version = 5\n[plain]\nbehavior_version = 2", "plain:latest"),
    ],
)
def test_a_plain_registrys_config_is_found_wherever_its_version_stands(write, text, new):
    report = rfpad.check(write(text), new=new)
    assert (report.verdict, report.old, report.new) == ("unknown", Plain.at(2), Plain.at(6))
    assert report.pins == {"eps": 1e-5, "act": Act.RELU, "clip": None, "limit": float("inf")}
    assert "Pass bias=False." in str(report)


def test_the_command_checks_every_toolkit_in_a_file(write):
    path = write("[rfpad]\nbehavior_version = 5\n[plain]\nbehavior_version = 2")
    done = rfpad_cli("check", path, "--format", "json")
    assert done.status == 3
    ours, theirs = done.json["files"]
    assert (ours["verdict"], theirs["from"]) == ("unchanged", "Plain:2")
    assert theirs["pins"] == {"eps": 1e-5, "act": "relu", "clip": None, "limit": "inf"}


@pytest.mark.parametrize("migrate", [rfpad.migrate, SETTING.migrate])
@pytest.mark.parametrize(
    ("name", "text", "load"),
    [
        ("a.toml", "[plain]\nbehavior_version = 1\n", tomllib.loads),
        ("a.toml", 'plain = {behavior_version = "Plain:1,scale=true"}', tomllib.loads),
        ("a.yaml", "plain:\n  behavior_version: 1\n", yaml.safe_load),
        ("a.json", '{"plain": {"behavior_version": 1}}', json.loads),
    ],
)
def test_after_a_migration_any_reader_gets_the_old_values(write, migrate, name, text, load):
    path = write(text, name)
    before = SETTING.configure(path).flag_values
    assert migrate(path, write=True, accept=[5]).written
    for config in (path, load(path.read_text())):
        after = SETTING.configure(config)
        assert (after.version, after.flag_values) == (6, before | {"bias": True})
    assert not migrate(path, write=True).written


@settings(max_examples=30)
@given(st.text('a"\\\n#: é😀\x85', max_size=5), st.floats(allow_nan=False), st.booleans())
def test_any_old_value_can_be_pinned(tmp_path_factory, text, number, is_toml):
    class Any(Behavior, history="any", versions=[1, 2]):
        value: dict[str, tuple[str, float]] = flag(
            since=2, old={text: (text, number)}, new={}, why="Why."
        )

    path = tmp_path_factory.mktemp("pins") / ("a.toml" if is_toml else "a.yaml")
    path.write_text("behavior_version = 1" if is_toml else "behavior_version: 1")
    after = Setting(Any, "ANY_BEHAVIOR").migrate(path).after
    assert (tomllib.loads if is_toml else yaml.safe_load)(after)["value"] == {text: [text, number]}


def test_a_change_without_a_key_is_crossed_only_when_it_is_accepted(write):
    path = write("[plain]\nbehavior_version = 3\n")
    status, out, _ = rfpad_cli("migrate", path, "--write")
    assert (status, SETTING.configure(path).version) == (0, 4)
    assert "Pass bias=False." in out
    assert "--accept 5" in out
    status, _, err = rfpad_cli("migrate", path, "--to", 6, "--accept", 6)
    assert (status, "Pass bias=False." in err, "--accept 5" in err) == (2, True, True)
    done = rfpad_cli("migrate", path, "--write", "--accept", 5, "--format", "json").json
    assert (done["to"], done["obstacles"]) == ("Plain:6,clip=null,limit=Infinity", [])


def test_the_toolkits_own_variable_is_a_doubt_for_a_file_without_a_version(write, monkeypatch):
    monkeypatch.setenv("PLAIN_BEHAVIOR", "3")
    with pytest.raises(ConfigError, match="PLAIN_BEHAVIOR runs it at Plain:3"):
        rfpad.migrate(write("[plain]\neps = 0.1"))


def test_a_plain_registry_runs_no_op_and_takes_part_in_no_port(write):
    with pytest.raises(ConfigError, match="has no plan"):
        rfpad.set_behavior_version("plain:1")
    with pytest.raises(ConfigError, match="has no plan"):
        rfpad.check(write("[plain]\nbehavior_version = 2"), new="rfpad:5")


def test_versions_and_explain_show_values_and_steps():
    assert "3     eps: 1e-05 becomes 1e-06" in rfpad_cli("versions", "plain").out
    assert "Pass bias=False." in rfpad_cli("explain", "plain:bias").out
    (found,) = rfpad_cli("explain", "plain:act", "--format", "json").json["flags"]
    assert (found["old"], found["new"]) == ("relu", "gelu")


INSTALLED = """
from behavior_versions import Behavior, Setting, flag
class Gain(Behavior, history="gain", versions=[1, 2]):
    level: float = flag(since=2, old=1.0, new=2.0, why="Why.")
SETTING = Setting(Gain, "GAIN_BEHAVIOR")
"""


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gain:SETTING", "gain:Gain"])
def test_an_entry_point_names_a_plain_registry_or_its_setting(write, tmp_path, target):
    (tmp_path / "gain-2.dist-info").mkdir()
    write("Name: gain\nVersion: 2\n", "gain-2.dist-info/METADATA")
    write(f"[rfpad.histories]\nGain = {target}\n", "gain-2.dist-info/entry_points.txt")
    write(INSTALLED, "gain.py")

    def run(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True)

    path = write("behavior_version = 1\n")
    assert b"--to gain:latest" in run("-m", "rfpad", "migrate", "model.toml").stderr
    run("-m", "rfpad", "migrate", "model.toml", "--write", "--to", "gain:latest")
    assert run("-m", "rfpad", "check", "model.toml").returncode == 0
    assert path.read_text().startswith('behavior_version = "gain:2"\n')
    predict = "import gain; print(gain.SETTING.configure('model.toml').level)"
    assert run("-c", predict).stdout == b"1.0\n"
