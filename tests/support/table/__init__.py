"""The one table of cases for `lengths` and `with_lengths`.

A case must run on the whole batch in both, unless one of the two lists below names it. A case that
is listed must do as its list says, so the lists cannot go stale.
"""

from collections.abc import Callable
from typing import NamedTuple

from tests.support.table import narrow, wide


class Case(NamedTuple):
    function: Callable
    channels: int
    lengths: list[list[int]]
    """The ragged sizes of each input."""


def _cases(prefix, functions, channels, lengths):
    return {f"{prefix}: {name}": Case(f, channels, lengths) for name, f in functions.items()}


CASES = {
    **_cases("wide", wide.OPS, wide.SIZE, [[n] for n in wide.N]),
    **_cases("reduction", wide.REDUCTIONS, wide.SIZE, [[n] for n in wide.N]),
    **_cases("narrow", narrow.STEPS | narrow.OTHERS, 4, [[13], [22], [7], [16]]),
    **_cases("image", narrow.IMAGES, 4, [[9, 6], [4, 11], [7, 7], [10, 4]]),
}


def _named(**groups):
    return {
        f"{group}: {name.strip()}" for group, text in groups.items() for name in text.split(";")
    }


ONE_BY_ONE = _named(
    wide="""
        cat of chunks; max pool with indices; pool as wide as the input; sorted;
        top three; one variance for each frame; logsumexp of booleans; scaled product of integers;
        quantile; numpy; list; frame by frame; crop by int; crop by len; pad by int;
        divided by float; linspace; window; branch
    """,
    reduction="""
        norms; ranks
    """,
    narrow="""
        linear; argmax; sort; attention over channels;
        linspace; gather
    """,
    image="""
        avg pool with a divisor; bicubic by little; bilinear by little
    """,
)
"""The cases in which `lengths` runs an op or the function once per sequence."""

REFUSED = _named(
    wide="""
        cat of chunks; pool as wide as the input; top three; one variance for each frame;
        fft; fft of real cells; fft on two axes; quantile; numpy;
        list; pieces; frame by frame; crop by int; crop by len; pad by int; divided by float;
        window; branch; durations; distances; area
    """,
    reduction="""
        norms; ranks
    """,
)
"""The cases that `with_lengths` refuses."""
