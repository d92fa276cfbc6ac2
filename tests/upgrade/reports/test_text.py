import textwrap

import pytest

import rfpad
from tests.support.cli import POOL, SUBSAMPLE, config_file

DRAWINGS = {
    "windows that move": (
        SUBSAMPLE,
        (4, 5),
        """
        input        . a b c d .
        version 4     [a b c]
                          [c d .]
        version 5   [. a b]
                        [b c d]
        """,
    ),
    "padding that stops counting": (
        POOL | {"stride": 2},
        (2, 3),
        """
        input        . a b c .
        version 2   [0 a b]
                        [b c 0]
        version 3   [- a b]
                        [b c -]
        """,
    ),
    "cells past the length": (
        SUBSAMPLE | {"stride": 1},
        (3, 4),
        """
        input        . a b ? .
        version 3   [. a b]
                      [a b ?]
                        [b ? .]  tail
        version 4   [. a b]
                      [a b .]
                        [b . .]  tail, set to 0
        """,
    ),
    "a global pool": (
        {"op": "global_avg_pool", "padding": 1},
        (1, 2),
        """
        input        . a b c
        version 1   [. a b]
        version 2     [a b c]
        """,
    ),
}


@pytest.mark.parametrize("name", DRAWINGS)
def test_the_windows_are_drawn_before_and_after(tmp_path, name):
    layer, versions, drawing = DRAWINGS[name]
    text = str(rfpad.check(config_file(tmp_path, layer), *versions))
    assert textwrap.indent(textwrap.dedent(drawing), "    ") in text


def test_the_report_leads_with_the_answer(tmp_path):
    path = config_file(tmp_path, SUBSAMPLE, POOL, behavior_version=4)
    assert str(rfpad.check(path)).startswith(f"{path}: 1 of 2 layers changes from version 4 to 5\n")


def test_a_pin_is_spelt_as_the_file_would_spell_it(tmp_path):
    path = tmp_path / "model.yaml"
    path.write_text("behavior_version: 2\nlayers: [{op: avg_pool, kernel: 3, padding: 1}]")
    assert "To keep today's outputs: pool_ignore_pad: false" in str(rfpad.check(path))


def test_a_layers_name_cannot_steer_the_terminal_or_forge_a_line(tmp_path):
    text = str(rfpad.check(config_file(tmp_path, POOL | {"name": "a\x1b[2J\nunchanged"})))
    assert r"a\x1b[2J\nunchanged (line 3)" in text
