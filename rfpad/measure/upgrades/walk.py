"""The walk from a changed result back to the function in which the change starts.

It follows values. If a call's argument differs, it goes to the earlier call that produced just that
difference, and so passes over differences that never reach the result. Where code that cannot be
traced has transformed a value, it guesses the latest call whose result differs. A guess can only
misplace a change: the verdict and the pins rest on runs.
"""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Generic, NamedTuple, TypeVar

from rfpad.measure.upgrades.differences import Difference, Pair, Traces, UserPair, shared_values
from rfpad.measure.upgrades.source import has_same_code
from rfpad.measure.upgrades.tracing.records import EFFECT
from rfpad.measure.upgrades.tracing.tracer import CallKey

P = TypeVar("P", bound=Pair, covariant=True)

_MOST_OBJECTS = 4
"""How many times the walk goes from an object to the call that made it."""


class Step(NamedTuple, Generic[P]):
    """A call on the way, with those of its differing outputs that lead to the changed result."""

    call: P
    values: list[Difference]
    position: int
    is_guess: bool = False


class Location(NamedTuple):
    result: Step[UserPair]
    """The call that hands the changed result to the outside."""
    user_call: Step[UserPair]
    origin: Step[UserPair]
    """The user's call that differs first. It is `user_call`, or what made that call's object."""
    path: list[Step[Pair]]
    """The calls from `origin` down to the innermost one whose inputs do not differ."""
    passed: list[Difference]
    """The arguments that the innermost call passes on differently."""
    traced: list[Pair]
    """The user's calls that were traced inside."""


Inside = Callable[[Sequence[CallKey], bool], dict[CallKey, UserPair]]
"""Traces both sides again, inside these calls. The flag asks to remove noise in there too."""


def locate(traces: Traces, packages: Collection[str], trace_inside: Inside) -> Location | None:
    """Find where a change starts, or return None if no call is seen to differ."""
    calls = _Siblings(traces.calls)
    if (result := changed_result(traces)) is None:
        return None
    chain = _follow(calls, result)
    if chain[-1].call.newly_raises:  # the traceback says where
        return Location(result, result, result, [result], [], [])
    inside: dict[CallKey, UserPair] = {}
    for remaining in reversed(range(_MOST_OBJECTS)):
        origin = chain[-1]
        if origin.call.key not in inside:
            maker = calls.producer(origin.call.state, origin.position)
            inside |= trace_inside([step.call.key for step in (origin, maker) if step], False)
        path, passed = _descend(inside.get(origin.call.key, origin.call), origin.values)
        if any(step.is_guess for step in path):  # it may have picked a time, or a temporary name
            inside |= trace_inside([origin.call.key], True)
            path, passed = _descend(inside.get(origin.call.key, origin.call), origin.values)
        innermost, state = path[-1].call, origin.call.state
        is_upgraded = len(path) > 1 or origin.call.package in packages
        if is_upgraded:
            state = [] if innermost.defaults else _read_by(innermost, state)
        maker = calls.producer(state, origin.position)
        if maker is None and not is_upgraded:  # it only hands on a result, as a data loader does
            maker = _guess_user_call(traces.calls, origin.position)
        if maker is None or not remaining:
            break
        chain += _follow(calls, maker)
    user_call = _first_user(chain, packages)
    return Location(result, user_call, origin, path, passed, list(inside.values()))


def changed_result(traces: Traces) -> Step[UserPair] | None:
    """The call that hands a changed result to the outside.

    That is a call that now raises, the first `print` that differs, or the first other call that
    prints or writes something else. Failing that, it is the last statement that is given other
    values, or else the last call that differs.
    """
    numbered = list(enumerate(traces.calls))
    for position, call in numbered:
        if call.newly_raises:
            return Step(call, [], position)
    for position, call in numbered:
        if call.inputs and call.old.get("printed") != call.new.get("printed"):
            return Step(call, call.inputs, position)
    for position, call in numbered:
        if effects := [difference for difference in call.outputs if difference.root == EFFECT]:
            return Step(call, effects, position)
    for position, call in reversed(numbered):
        if call.site.is_statement and call.data and "printed" not in call.new:
            return Step(call, call.outputs, position)
    return _guess_user_call(traces.calls, len(traces.calls))


class _Siblings(Generic[P]):
    """Calls that ran one after the other."""

    def __init__(self, calls: Sequence[P]) -> None:
        self.calls = calls
        self._producers = collections.defaultdict(list)
        for position, call in enumerate(calls):
            for value in {difference[1:] for difference in call.outputs}:
                self._producers[value].append(position)

    def producer(self, values: Sequence[Difference], before: int) -> Step[P] | None:
        """The latest call before a position that has one of these differences as an output."""
        found = {position for value in values for position in self._producers.get(value[1:], ())}
        for position in sorted((p for p in found if p < before), reverse=True):
            if shared := shared_values(self.calls[position].outputs, values):
                return Step(self.calls[position], shared, position)
        return None


def _follow(calls: _Siblings[UserPair], step: Step[UserPair]) -> list[Step[UserPair]]:
    """Go back through the user's code, up to a call whose arguments are equal."""
    chain = [step]
    while True:
        call, position = chain[-1].call, chain[-1].position
        values = call.inputs if call.is_pythons and not call.data else call.data
        earlier = calls.producer(values, position)
        if earlier is None and values:
            earlier = _guess_user_call(calls.calls, position)
        elif earlier is None and call.is_pythons:  # as in `sum(f(x) for x in xs)`
            earlier = _guess_user_call(calls.calls, position, position - call.new["nested"])
        if earlier is None:
            return chain
        chain.append(earlier)


def _guess_user_call(
    calls: Sequence[UserPair], before: int, start: int = 0
) -> Step[UserPair] | None:
    for accepts_state in (False, True):
        for position in reversed(range(max(start, 0), before)):
            call = calls[position]
            values = [
                difference
                for difference in call.outputs
                if (accepts_state or not difference.is_state)
                and not (
                    call.site.is_statement and difference.root == "return" and not accepts_state
                )
            ]
            if values:
                return Step(call, values, position, is_guess=True)
    return None


def _descend(root: Pair, values: list[Difference]) -> tuple[list[Step[Pair]], list[Difference]]:
    """Return the calls down to the innermost one to blame, and what that passes on differently."""
    path = [Step(root, values, 0)]
    parent, siblings = root, _Siblings(root.children)
    end = len(root.children)
    step = siblings.producer(values, end) or _guess_child(parent, values, end)
    while step is not None:
        call = step.call
        # A function often hands its own default on to one that has the same default.
        passed = call.data + (
            shared_values(call.defaults, parent.defaults) if _is_inner(parent) else []
        )
        if passed:
            earlier = siblings.producer(passed, step.position)
            step = earlier or _guess_child(parent, passed, step.position)
            if step is None:
                return path, passed
            continue
        inner, passed = _descend(call, step.values)
        earlier = siblings.producer(_read_by(inner[-1].call, call.state), step.position)
        if earlier is None:
            return [*path, step, *inner[1:]], passed
        step = earlier
    return path, []


def _is_inner(call: Pair) -> bool:
    return not isinstance(call, UserPair)


def _guess_child(parent: Pair, values: Sequence[Difference], before: int) -> Step[Pair] | None:
    """If the parent's own code changed, only a value of the same sort is a likelier cause."""
    if _is_inner(parent) and parent.defaults:
        return None
    is_unchanged = not _is_inner(parent) or (parent.functions and has_same_code(*parent.functions))
    sorts = {(value.is_array, value.is_numeric) for value in values}
    for position in reversed(range(before)):
        call = parent.children[position]
        likely = [d for d in call.outputs if (d.is_array, d.is_numeric) in sorts and not d.is_state]
        if found := likely or (call.outputs if is_unchanged else []):
            return Step(call, found, position, is_guess=_is_inner(parent))
    return None


def _read_by(call: Pair, state: Sequence[Difference]) -> list[Difference]:
    names = call.names_read() if state else set()
    return [difference for difference in state if difference.name in names]


def _first_user(chain: Sequence[Step[UserPair]], packages: Collection[str]) -> Step[UserPair]:
    """If the origin only changed an object, find the call in which that first shows."""
    origin, later = chain[-1], chain[-2::-1]
    if any(not value.is_state for value in origin.values):
        return origin
    later = [step for step in later if not step.call.is_pythons]
    users = [step for step in later if shared_values(step.call.state, origin.values)]
    users += [step for step in later if step.call.site.is_call and step.call.package in packages]
    return users[0] if users else origin
