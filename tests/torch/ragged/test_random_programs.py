"""Random programs out of all of torch give each sequence its values and gradients alone.

To search for longer, set `RFPAD_PROGRAMS` to the number of programs for each strategy.
"""

import os
import random

import pytest
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

from tests.support.alone import compare_with_alone
from tests.support.programs import FUNCTIONS, WITH_RULES, random_program

COUNT = int(os.environ.get("RFPAD_PROGRAMS", "100"))


@pytest.mark.filterwarnings("ignore")
def test_a_random_program_gives_each_sequence_its_result_alone(strategy):
    called = set()

    @settings(max_examples=COUNT)
    @given(st.sampled_from(range(COUNT)))
    def check(seed):
        source = random.Random(f"{strategy} {seed}")
        program = random_program(source)
        assume(program.lines)
        extra, side = source.choice([0, 2]), source.choice(["right", "right", "left"])
        note(f"{program}\n{extra=}, {side=}")
        compare_with_alone(program, program.rows, program.axes, [program.weight], extra, side)
        called.update(line.partition("(")[0] for line in program.lines)

    check()
    assert len(called & set(WITH_RULES)) >= 60
    assert len(called & set(FUNCTIONS) - set(WITH_RULES)) >= 20
