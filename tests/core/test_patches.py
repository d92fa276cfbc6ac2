"""Wrappers of one function come and go in any order, and leave the original behind."""

import contextlib
import itertools

import pytest

from rfpad.core.patches import Shared, wrapped


class Base:
    def name(self):
        return "f"


class Child(Base):
    pass


def adding(letter):
    return lambda original: lambda self: f"{letter}({original(self)})"


@pytest.mark.parametrize("owner", [Base, Child])
@pytest.mark.parametrize("order", itertools.permutations("abc"))
def test_wrappers_may_leave_in_any_order(owner, order):
    before, blocks = dict(vars(owner)), {letter: contextlib.ExitStack() for letter in "abc"}
    for letter, block in blocks.items():
        block.enter_context(wrapped(owner, "name", adding(letter)))
    for letter in order:
        assert Child().name().replace("(", "").strip(")") == "".join(reversed(blocks)) + "f"
        blocks.pop(letter).close()
    assert dict(vars(owner)) == before


def test_an_outermost_wrapper_stays_outside_later_ones():
    with wrapped(Base, "name", adding("a"), is_outermost=True), wrapped(Base, "name", adding("b")):
        assert Base().name() == "a(b(f))"


def test_blocks_with_one_wrap_share_their_wrapper():
    wrap = adding("a")
    with wrapped(Base, "name", wrap):
        with wrapped(Base, "name", wrap):
            assert Base().name() == "a(f)"
        assert Base().name() == "a(f)"


def test_a_change_by_another_package_stays():
    kind = type("Kind", (Base,), {})
    with wrapped(kind, "name", adding("a")):
        kind.name = adding("theirs")(kind.name)
    assert kind().name() == "theirs(a(f))"


def test_a_group_that_fails_halfway_leaves_nothing_behind():
    @Shared
    def group(undo):
        undo.enter_context(wrapped(Base, "name", adding("a")))
        undo.enter_context(wrapped(Base, "gone", adding("b")))

    with pytest.raises(AttributeError), group():
        pass
    assert Base().name() == "f"
