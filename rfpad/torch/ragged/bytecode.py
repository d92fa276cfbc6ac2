"""What the code of a function names and does, as far as its instructions show."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_REACH = 12
"""How many instructions may lie between the name `type` and the type that it is compared with."""


class Reading(NamedTuple):
    """What is known of a function's code, with that of the functions inside it."""

    globals: frozenset[str]
    imports: frozenset[str]
    catches_errors: bool
    tests_exact_types: bool
    """Whether it compares `type(value)` with `int`, `float` or `Tensor`."""


@functools.lru_cache(maxsize=4096)
def read(code: CodeType) -> Reading:
    steps = [step for inner in _with_inner(code) for step in dis.get_instructions(inner)]
    kinds = [step.opname for step in steps]
    return Reading(
        frozenset(step.argval for step in steps if step.opname.endswith("_GLOBAL")),
        frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        "CHECK_EXC_MATCH" in kinds or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(kinds),
        _tests_exact_types(steps),
    )


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """Every global, attribute and imported name. This is much quicker than `read`."""
    return frozenset(name for inner in _with_inner(code) for name in inner.co_names)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _tests_exact_types(steps: list[dis.Instruction]) -> bool:
    loads = {place: step.argval for place, step in enumerate(steps) if step.opname == "LOAD_GLOBAL"}
    calls = [place for place, name in loads.items() if name == "type"]
    kinds = [place for place, name in loads.items() if name in ("int", "float")]
    kinds += [
        place
        for place, (step, after) in enumerate(itertools.pairwise(steps))
        if step.argval == "Tensor" and after.opname in ("IS_OP", "COMPARE_OP")
    ]
    return any(0 < kind - call <= _REACH for call in calls for kind in kinds)


def closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue
