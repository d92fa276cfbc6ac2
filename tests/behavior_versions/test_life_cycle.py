import abc
import json
import re
import tomllib
import warnings
from typing import Protocol

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rfpad
from behavior_versions import (
    Behavior,
    ConfigError,
    DeprecatedVersionWarning,
    Setting,
    change,
    flag,
)
from behavior_versions.bisection import describe, stand_in
from behavior_versions.config import Entry, load


class Mel(Behavior, history="mel", versions=[1, 2, 3, 4], deprecated=[2], retired=[1]):
    floor: float = flag(
        since=2, old=1e-5, new=1e-6, why="First.", later=[change(since=4, new=1e-7, why="Second.")]
    )
    dither: bool = flag(
        since=2,
        off="Clean.",
        on="Noisy.",
        why="Why.",
        later=[change(since=3, new=False, why="No.")],
    )


@pytest.fixture
def setting(monkeypatch):
    monkeypatch.delenv("MEL_BEHAVIOR", raising=False)
    setting = Setting(Mel, "MEL_BEHAVIOR")
    yield setting
    setting.reset()


@pytest.mark.parametrize("registry", [Mel, stand_in(json.loads(json.dumps(describe(Mel))))])
def test_a_default_can_change_again_and_change_back(registry):
    values = [(each.floor, each.dither) for each in map(registry.at, registry.versions)]
    assert values == [(1e-5, False), (1e-6, True), (1e-6, False), (1e-7, False)]
    assert str(registry.at(4, floor=1e-6, dither=False)) == "mel:4,floor=1e-06"
    assert (registry.deprecated, registry.retired) == ((2,), (1,))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("1", "3", (2, 1e-5, 1e-6, "First.")),
        ("2", "4", (4, 1e-6, 1e-7, "Second.")),
        ("1", "4", (2, 1e-5, 1e-7, "First. Second.")),
        ("4,floor=0.1", "4", (4, 1e-6, 1e-7, "Second.")),
    ],
)
def test_a_move_is_described_by_the_changes_that_it_crosses(old, new, expected):
    found = Mel.parse(old).flag_between("floor", Mel.parse(new))
    assert (found.since, found.old, found.new, found.why) == expected


def test_a_value_that_returns_has_its_earlier_description():
    back = Mel.flags["dither"].steps[1]
    assert (back.off, back.on) == ("Noisy.", "Clean.")


def test_a_flag_that_is_declared_twice_raises():
    with pytest.raises(TypeError, match=r"floor: the flag is declared twice.*later="):

        class Twice(Behavior, history="twice", versions=[1, 2, 3]):
            floor: float = flag(since=2, old=1.0, new=2.0, why="Why.")
            floor: float = flag(since=3, old=2.0, new=3.0, why="Why.")


@pytest.mark.parametrize(
    ("later", "problem"),
    [
        ([change(since=2, new=3.0, why="Why.")], "a newer version"),
        ([change(since=9, new=3.0, why="Why.")], "add since=9"),
        ([change(since=3, new=2.0, why="Why.")], "the value it has"),
        ([change(since=3, new="3", why="Why.")], "valid number"),
        ([change(since=3, new=3.0, why="Why.", keep="Pass it.")], "keep="),
        (change(since=3, new=3.0, why="Why."), "takes a list"),
    ],
)
def test_a_wrong_later_change_is_refused(later, problem):
    with pytest.raises(TypeError, match=problem):

        class Wrong(Behavior, history="wrong", versions=[1, 2, 3]):
            floor: float = flag(since=2, old=1.0, new=2.0, why="Why.", later=later)


@pytest.mark.parametrize(
    ("lists", "problem"),
    [
        ({"retired": [0]}, "Keep it there"),
        ({"deprecated": [2]}, "newest"),
        ({"deprecated": [1], "retired": [1]}, "once"),
        ({"retired": 1}, "takes a list"),
    ],
)
def test_a_wrong_list_of_old_versions_is_refused(lists, problem):
    with pytest.raises(TypeError, match=problem):

        class Wrong(Behavior, history="wrong", versions=[1, 2], **lists): ...


@pytest.fixture(params=["set", "scope", "mapping", "file", "variable"])
def choose(request, setting, monkeypatch, tmp_path):
    def run(version):
        (path := tmp_path / "a.toml").write_text(f"behavior_version = {version}")
        if request.param == "variable":
            monkeypatch.setenv("MEL_BEHAVIOR", str(version))
        elif request.param == "scope":
            return setting.scope(version)(setting.current)()
        elif request.param == "set":
            setting.set(version)
        else:
            setting.configure(path if request.param == "file" else {"behavior_version": version})
        return setting.current()

    return run


def test_a_deprecated_version_works_and_warns_once_at_the_users_line(choose):
    with pytest.warns(DeprecatedVersionWarning, match="mel:2 is deprecated.*rfpad migrate") as seen:
        assert [choose(2).floor, choose(2).floor, choose(4).floor] == [1e-6, 1e-6, 1e-7]
    assert [warning.filename for warning in seen] == [__file__]


def test_a_retired_version_raises_every_time(choose):
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"mel:1 is retired.*rfpad migrate"):
            choose(1)


def test_a_user_who_chose_no_version_is_not_moved_off_a_retired_one(setting, monkeypatch):
    for unset in (setting.current, lambda: setting.configure({"floor": 0.1}), setting.scope):
        with pytest.raises(ConfigError, match="no behavior version is set") as refusal:
            unset()
    monkeypatch.setenv(*re.search(r"set (\w+)=(\S+);", str(refusal.value)).groups())
    assert setting.current().flag_values == {"floor": 1e-5, "dither": False}


@pytest.mark.parametrize(("version", "pins"), [(1, "floor=1e-05"), (2, "floor=1e-06,dither=true")])
def test_an_old_version_is_checked_bisected_and_migrated_in_silence(
    setting, tmp_path, version, pins
):
    (path := tmp_path / "a.toml").write_text(f"[mel]\nbehavior_version = {version}\n")
    with warnings.catch_warnings(action="error"):
        result = setting.bisect(lambda: setting.configure(path).floor, old=version)
        assert result.pins == {"floor": Mel.at(version).floor}
        setting.migrate(path, write=True)
        assert str(setting.configure(path)) == f"mel:4,{pins}"


class Config(pydantic.BaseModel):
    behavior: Mel
    padding: rfpad.Behavior | None = None


@pytest.mark.parametrize(
    "value",
    ["mel:4,floor=1e-6", "4,floor=1e-6", Mel.at(4, floor=1e-6), {"version": 4, "floor": 1e-6}],
)
def test_a_pydantic_field_reads_a_behavior_and_writes_its_text(value):
    config = Config(behavior=value, padding=3)
    assert config.behavior == Mel.at(4, floor=1e-6)
    assert config.model_dump() == {"behavior": "mel:4,floor=1e-06", "padding": "rfpad:3"}


@given(st.sampled_from(Mel.versions), st.floats(allow_nan=False), st.booleans())
def test_any_behavior_survives_json(version, floor, dither):
    config = Config(behavior=Mel.at(version, floor=floor, dither=dither), padding="mxnet:1.2")
    assert Config.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize("value", ["latest", 9, True, None, "rfpad:2", "4,flor=1", {"floor": 1.0}])
def test_a_pydantic_field_refuses_what_is_no_behavior(value):
    with pytest.raises(pydantic.ValidationError, match="behavior"):
        Config(behavior=value)


def test_the_json_schema_of_a_field_is_text_or_a_number():
    assert Config.model_json_schema()["properties"]["behavior"]["type"] == [
        "string",
        "integer",
        "object",
    ]


def test_a_registry_may_inherit_from_an_abstract_class_and_a_protocol():
    class Scaled(abc.ABC):
        @abc.abstractmethod
        def scale(self): ...

    class HasGain(Protocol):
        def gain(self): ...

    class Mixed(Behavior, Scaled, HasGain, history="mixed", versions=[1, 2]):
        eps: float = flag(since=2, old=1.0, new=2.0, why="Why.")

        def scale(self):
            return 3 * self.eps

    class Unfinished(Behavior, Scaled, history="unfinished", versions=[1]): ...

    assert (Mixed.at(2).scale(), isinstance(Mixed.at(2), Scaled)) == (6, True)
    with pytest.raises(TypeError, match="abstract"):
        Unfinished.at(1)


def test_a_users_key_outside_the_table_may_resemble_a_short_flag():
    class Image(Behavior, history="image", versions=[1, 2]):
        mode: str = flag(since=2, old="nearest", new="linear", why="Why.")
        mean: float = flag(since=2, old=0.0, new=0.5, why="Why.")

    setting = Setting(Image, "IMAGE_BEHAVIOR", key="compat", table="data.image")
    config = {"model": {}, "data": {"name": "a", "compact": True, "image": {"compat": 2}}}
    assert setting.read(load(config)).behavior == Image.at(2)
    with pytest.raises(ConfigError, match="Move it into that table"):
        setting.read(load({**config, "Mode": "nearest"}))


def test_a_pin_of_null_is_shown_in_a_form_that_a_toml_file_can_hold():
    class Clip(Behavior, history="clip", versions=[1, 2]):
        limit: float | None = flag(since=2, old=None, new=1.0, why="Why.")

    advice = Entry("limit", None).spelt("toml")
    assert tomllib.loads(advice) == {}
    setting = Setting(Clip, "CLIP_BEHAVIOR")
    assert advice in str(setting.bisect(lambda: str(setting.current().limit)))
    assert Clip.parse("2" + advice.rpartition("ends in ")[2]).limit is None


def test_a_table_that_migrate_cannot_know_gets_the_behavior_to_write_in(setting, tmp_path):
    (path := tmp_path / "a.toml").write_text(f"[encoder]\n{setting.key} = 1\n")
    with pytest.raises(ConfigError, match="choose mel:4,floor=1e-05"):
        setting.configure(path, table="encoder")
