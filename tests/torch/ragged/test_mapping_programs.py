"""Random programs out of all of torch give the loop's results under `batch_map`.

To search for longer, set `RFPAD_PROGRAMS` to the number of programs for each strategy.
"""

import os
import random
from unittest import mock

import pytest
import torch

from rfpad.torch import batch_map
from rfpad.torch.ragged.mapping import job
from tests.support.programs import random_program


def check(seed, *, has_batch_axis):
    """Try the program of this seed, and return whether a batch gave some of its results."""
    program = random_program(random.Random(seed))
    places = [0, 1, *range(len(program.rows))]
    inputs = [program.rows[place] if has_batch_axis else program.rows[place][0] for place in places]
    inputs = list(map(torch.clone, inputs))  # Inputs that the function can reach get the loop.
    used = program.used_arguments.items()
    others = [{name: argument.rows[place].clone() for name, argument in used} for place in places]

    def function(x, arguments):
        return program(x.clone() if has_batch_axis else x[None].clone(), **arguments)

    plain_call = job._Job._call_next
    with mock.patch.object(job._Job, "_call_next", autospec=True, side_effect=plain_call) as plain:
        results = batch_map(function, inputs, others)
    expected = list(map(function, inputs, others))
    torch.testing.assert_close(
        results, expected, equal_nan=True, msg=lambda text: f"{text}\n{seed=}\n{program}"
    )
    return plain.call_count < len(inputs)


@pytest.mark.filterwarnings("ignore")
def test_a_random_program_gives_the_loops_results(strategy):
    count = int(os.environ.get("RFPAD_PROGRAMS", "30"))
    batched = [check(f"map {strategy} {seed}", has_batch_axis=seed % 2) for seed in range(count)]
    assert sum(batched) > count / 2
