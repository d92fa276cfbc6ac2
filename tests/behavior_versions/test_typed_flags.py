import enum
import math
import pickle
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field, PositiveFloat

from behavior_versions import Behavior, ConfigError, Setting, flag

WORDS = {"off": "Off.", "on": "On.", "why": "Why."}


class Activation(enum.Enum):
    RELU = "relu"
    GELU = "gelu"


class MyLib(Behavior, history="MyLib", versions=[1, 2]):
    eps: PositiveFloat = flag(since=2, old=1e-5, new=1e-6, why="Why.")
    heads: Literal[1, 2] = flag(since=2, old=1, new=2, why="Why.")
    act: Activation = flag(since=2, old=Activation.RELU, new="gelu", why="Why.")
    clip: float | None = flag(since=2, old=None, new=1.0, why="Why.")
    label: str = flag(since=2, old="a", new="b", why="Why.")
    sizes: tuple[int, ...] = flag(since=2, old=(1,), new=(1, 2), why="Why.")
    taps: list[Annotated[int, Field(ge=0)]] = flag(since=2, old=[], new=[0], why="Why.")
    share: bool = flag(since=2, old=True, new=False, why="Why.")


def test_a_flag_has_its_old_value_and_then_its_new_one():
    old, new = MyLib.at(1), MyLib.at(2)
    assert (old.eps, old.act, old.clip, old.share) == (1e-5, Activation.RELU, None, True)
    assert (new.eps, new.act, new.clip, new.share) == (1e-6, Activation.GELU, 1.0, False)


def test_pins_are_spelt_plainly():
    behavior = MyLib.at(2, eps=1e-5, act="relu", clip=None, sizes=[3, 4])
    assert str(behavior) == "MyLib:2,eps=1e-05,act=relu,clip=null,sizes=[3,4]"
    assert behavior.pins == {"eps": 1e-5, "act": Activation.RELU, "clip": None, "sizes": (3, 4)}
    assert MyLib.parse("mylib:2, eps = .5, label=3").pins == {"eps": 0.5, "label": "3"}


@given(
    eps=st.floats(min_value=0, exclude_min=True),
    clip=st.none() | st.floats(allow_nan=False),
    label=st.text('a,:="[]\\ \né') | st.sampled_from(["true", "null", "inf", "1"]),
    taps=st.lists(st.integers(0, 9)),
)
def test_any_values_survive_text_and_pickle(**flags):
    behavior = MyLib.at(1, **flags)
    assert {behavior} == {MyLib.parse(str(behavior)), pickle.loads(pickle.dumps(behavior))}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("eps", each) for each in (0, -1.0, "0.1", True, None)],
        *[("heads", each) for each in (3, True, "1")],
        ("clip", math.nan),
        ("act", "tanh"),
        ("label", 1),
        ("taps", [-1]),
        ("share", 0),
    ],
)
def test_an_invalid_value_is_refused_with_the_flags_name(name, value):
    with pytest.raises(ConfigError, match=f'flag "{name}" is'):
        Setting(MyLib, "MYLIB").scope(**{name: value})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", '[MyLib]\nbehavior_version = 2\neps = 1e-3\nact = "relu"\nsizes = [7]'),
        ("a.yaml", "mylib:\n  behavior_version: 2\n  eps: 1e-3\n  act: relu\n  sizes: [7]"),
        ("a.json", '{"behavior_version": 2, "eps": 1e-3, "act": "relu", "sizes": [7]}'),
    ],
)
def test_configs_hold_typed_values(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    pins = Setting(MyLib, "MYLIB").configure(tmp_path / name).pins
    assert pins == {"eps": 1e-3, "act": Activation.RELU, "sizes": (7,)}


@pytest.mark.parametrize(
    ("annotation", "arguments", "problem"),
    [
        (float, {"off": 1e-5, "on": 1e-6}, "old= and new="),
        (float, {}, "old= and new="),
        (float, {"old": 1.0}, "both old= and new="),
        (float, {"old": 1.0, "new": 1}, "are equal"),
        (bool, {"old": 1e-5, "new": 1e-6}, "no boolean"),
        (PositiveFloat, {"old": 0.0, "new": 1.0}, "greater than 0"),
        (type("Odd", (), {}), {"old": 1, "new": 2}, "cannot validate"),
        ("Missing", {"old": 1, "new": 2}, "Missing"),
        (bool, {"since": 3}, "add since=3"),
        (bool, {"part_of": "typo"}, "names no other flag"),
        (bool, {"part_of": "x"}, "names no other flag"),
        (bool, {"aliases": "y"}, "one text"),
        (bool, {"aliases": ("x",)}, "is taken"),
        (bool, {"umbrella": True}, "no flag has part_of"),
    ],
)
def test_a_wrong_flag_fails_where_it_is_declared(annotation, arguments, problem):
    with pytest.raises(TypeError, match=problem):

        class Wrong(Behavior, history="wrong", versions=[1, 2]):
            x: annotation = flag(**{"since": 2, **WORDS, **arguments})


@pytest.mark.parametrize(
    ("history", "versions"),
    [("a:b", [1]), ("", [1]), ("a", []), ("a", [1, 1]), ("a", [2, 1]), ("a", [1.1]), (None, [1])],
)
def test_a_wrong_history_fails_where_it_is_declared(history, versions):
    with pytest.raises(TypeError, match=r"history|version"):
        type("Wrong", (Behavior,), {}, history=history, versions=versions)


def test_a_flag_cannot_take_a_name_that_behaviors_use():
    with pytest.raises(TypeError, match="uses that name"):

        class Wrong(Behavior, history="wrong", versions=[1, 2]):
            pins: bool = flag(since=2, **WORDS)


def test_an_annotation_in_quotes_may_name_a_local_type():
    Mode = Literal["a", "b"]

    class Local(Behavior, history="local", versions=[1, 2]):
        mode: "Mode" = flag(since=2, old="a", new="b", why="Why.")

    with pytest.raises(ConfigError, match="'a' or 'b'"):
        Local.at(1, mode="c")
