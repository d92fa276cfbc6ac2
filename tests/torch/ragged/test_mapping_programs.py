"""Random programs out of all of torch give the loop's results under `batch_map`.

To search for longer, set `RFPAD_PROGRAMS` to the number of programs for each strategy.
"""

import os
import random
from unittest import mock

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

from rfpad.torch import batch_map
from rfpad.torch.ragged.mapping import job
from tests.support.programs import random_program


@pytest.mark.filterwarnings("ignore")
def test_a_random_program_gives_the_loops_results(strategy):
    count, batched = int(os.environ.get("RFPAD_PROGRAMS", "40")), []

    @settings(max_examples=count)
    @given(st.sampled_from(range(count)))
    def check(seed):
        program = random_program(random.Random(f"map {strategy} {seed}"))
        note(repr(program))
        inputs = [*program.rows[:2], *program.rows]
        if seed % 2:  # Without the axis of size 1, any axis can come first.
            function, inputs = lambda x: program(x[None].clone()), [x[0] for x in inputs]
        else:
            function = lambda x: program(x.clone())  # noqa: E731
        expected = list(map(function, inputs))
        with mock.patch.object(
            job._Job, "_call_next", autospec=True, side_effect=job._Job._call_next
        ) as plain:
            torch.testing.assert_close(batch_map(function, inputs), expected, equal_nan=True)
        batched.append(plain.call_count < len(inputs))

    check()
    assert sum(batched) > len(batched) / 2
