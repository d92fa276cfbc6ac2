"""Random programs out of all of torch keep both rules, inside `lengths` and under `with_lengths`.

To search for longer, set `RFPAD_PROGRAMS` to the number of programs for each test.
"""

import math
import os
import random

import pytest

from tests.support.alone import compare_draws, compare_with_alone
from tests.support.engines import DeclinedError, eager, traced
from tests.support.programs import FUNCTIONS, WITH_RULES, random_program

COUNT = int(os.environ.get("RFPAD_PROGRAMS", "100"))
TRACED_COUNT = int(os.environ.get("RFPAD_PROGRAMS", "50"))

pytestmark = pytest.mark.filterwarnings("ignore")


def check(seed, engine):
    """Try the program of this seed. Return it, or `None` if it is refused or ambiguous."""
    source, is_eager = random.Random(seed), engine is eager
    is_finite = source.random() < 0.9
    length, largest = (4, math.inf) if is_eager else (3, 1e6)
    program = random_program(source, length, is_finite, largest)
    extra, side = source.choice([0, 2]), source.choice(["right", "right", "left"][: 2 + is_eager])
    try:
        compare_with_alone(
            *(program, program.rows, program.axes, [program.weight], extra, side),
            *(program.used_arguments, engine),
        )
        if program.draw:
            compare_draws(program, extra, side, engine)
    except DeclinedError:
        return None
    except BaseException as error:
        error.add_note(f"{seed=}, {extra=}, {side=}\n{program}")
        raise
    return program


def test_a_random_program_keeps_both_rules_inside_lengths(strategy):
    programs = [check(f"{strategy} {seed}", eager) for seed in range(COUNT)]
    programs = [program for program in programs if program is not None]
    assert len(programs) >= 0.9 * COUNT
    called = {line.partition("(")[0] for program in programs for line in program.lines}
    assert len(called & set(WITH_RULES)) >= 60
    assert len(called & set(FUNCTIONS) - set(WITH_RULES)) >= 20
    assert sum(bool(program.used_arguments) for program in programs) >= 15
    assert sum(bool(program.draw) for program in programs) >= 10


def test_a_random_program_keeps_both_rules_under_with_lengths_or_is_refused():
    programs = [check(f"traced {seed}", traced) for seed in range(TRACED_COUNT)]
    assert sum(program is not None for program in programs) >= TRACED_COUNT // 4
