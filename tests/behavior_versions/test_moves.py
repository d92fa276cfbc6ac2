import pytest

from behavior_versions import Behavior, ConfigError, flag
from behavior_versions.moves import resolve_move


class Mine(Behavior, history="mine", versions=[1, 2, 3]):
    eps: float = flag(since=2, old=0.5, new=0.25, why="It is more exact.")


class Theirs(Behavior, history="theirs", versions=[1, 2, 3, 4]): ...


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (None, None, "mine:2,eps=0.5 mine:3,eps=0.5"),
        (None, " Mine:Latest", "mine:2,eps=0.5 mine:3,eps=0.5"),
        (1, None, "mine:1 mine:3,eps=0.5"),
        ("1,eps=0.1", None, "mine:1,eps=0.1 mine:3,eps=0.5"),
        (None, 3, "mine:2,eps=0.5 mine:3"),
        (None, "3", "mine:2,eps=0.5 mine:3"),
        (None, Mine.at(3), "mine:2,eps=0.5 mine:3"),
        (None, "3,eps=0.1", "mine:2,eps=0.5 mine:3,eps=0.1"),
        (None, 1, "mine:2,eps=0.5 mine:1"),
    ],
)
def test_a_version_means_what_it_says_and_only_latest_keeps_the_programs_pins(old, new, expected):
    move = resolve_move(Mine.at(2, eps=0.5), old, new)
    assert f"{move.old} {move.new}" == expected


@pytest.mark.parametrize(
    ("new", "expected"),
    [(3, "mine:3"), (4, "theirs:4"), (1, "theirs:1"), ("mine:1", "mine:1")],
)
def test_a_bare_version_is_a_port_if_it_is_unknown_or_a_step_back(new, expected):
    assert str(resolve_move(Mine.at(2), new=new, port_to=Theirs).new) == expected


@pytest.mark.parametrize("new", ["theirs:4", "theirs:latest", Theirs.at(4)])
def test_another_history_is_only_reached_if_the_tool_can_look_it_up(new):
    own = Mine.at(2, eps=0.5)
    assert resolve_move(own, new=new, find=lambda _: Theirs) == (own, Theirs.at(4), {})
    with pytest.raises(ConfigError, match=r"--to: .* Name a version of mine"):
        resolve_move(own, new=new)
