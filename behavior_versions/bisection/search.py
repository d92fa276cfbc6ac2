"""The search over mixtures of two behaviors.

A mixture is the new version with some flags held at their old values. The search has two halves.
The first releases as many flags as it can while the outputs stay the old ones; the flags that it
cannot release are the pins. The second holds back as many flags as it can while the outputs stay
the new ones; the flags that it cannot hold back matter only together with a pinned one.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal

from behavior_versions.bisection.halving import minimal, needed, without_spare
from behavior_versions.bisection.result import Bisection, Difference, Effect, Outcome, Progress
from behavior_versions.errors import ConfigError
from behavior_versions.registry import Behavior


def bisect(
    old: Behavior,
    new: Behavior,
    run: Callable[[Behavior], Outcome],
    compare: Callable[[Any, Any], Difference | None],
    progress: Callable[[Progress], object] | None = None,
) -> Bisection:
    """Find the flags that move a program's outputs, and the pins that keep them.

    The old behavior runs twice first, to see that the program is repeatable. A failure under any
    other behavior counts as a changed output. A `KeyboardInterrupt` ends the search, and the
    result then holds what was found so far.

    Args:
        old: The behavior whose outputs are to be kept.
        new: The behavior to move to, from the same registry.
        run: Runs the program under a behavior.
        compare: Takes the outputs of two runs, and returns `None` if they are the same.
        progress: It is called before each run.

    Returns:
        The verdict, the flags that matter, and pins of which none can be left out.

    Raises:
        ConfigError: The behaviors are from different registries.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     gain: float = flag(since=2, old=1.0, new=1.5, why="It is louder.")
        >>> run = lambda behavior: Outcome(behavior.gain)
        >>> bisect(Demo.at(1), Demo.at(2), run, lambda a, b: None if a == b else Difference()).pins
        {'gain': 1.0}
    """
    if type(old) is not type(new):
        raise ConfigError(
            f"{old} and {new} are from different histories, so their flags cannot be mixed. "
            f"Name a version of {old.history}."
        )
    search = _Search(old, new, run, compare, progress)
    try:
        search.complete()
    except KeyboardInterrupt:
        search.doubts.append("The search was interrupted, so more flags may matter.")
        return search.result(interrupted=True)
    return search.result(interrupted=False)


class _Search:
    def __init__(
        self,
        old: Behavior,
        new: Behavior,
        run: Callable[[Behavior], Outcome],
        compare: Callable[[Any, Any], Difference | None],
        progress: Callable[[Progress], object] | None,
    ) -> None:
        self.old, self.new = old, new
        self.run, self.compare, self.progress = run, compare, progress
        self.names = old.differing(new)
        self.outcomes: dict[Behavior, Outcome] = {}
        self.differences: dict[tuple[Behavior, Behavior], Difference | None] = {}
        self.runs = 0
        self.verdict: Literal["same", "changes", "unknown"] = "unknown"
        self.effects: dict[str, Effect] = {}
        self.held: list[str] = []
        self.verified = self.may_be_cached = False
        self.doubts: list[str] = []

    def complete(self) -> None:
        if not self._is_repeatable():
            return
        if not self._difference(self.old, self.new):
            self.verified = not self.may_be_cached
            self.verdict = "same" if self.verified else "unknown"
            return
        self.verdict = "changes"
        reference, suspects = self.old, self._suspects()
        held = self._find_pins(reference, suspects)
        if held is None and suspects != self.names:
            suspects = self.names
            held = self._find_pins(reference, suspects)
        if held is None:
            reference = self._mixture(self.names)
            self.doubts.append(
                f"No pins keep the old outputs: they differ at {reference} too. Some code looks at "
                "the version itself, or the run depends on an earlier one."
            )
            held = self._find_pins(reference, suspects) or []
        elif reference is self.old:
            self.held = held
        self._find_partners(reference, held, suspects)
        self._verify(reference, held)

    def result(self, interrupted: bool) -> Bisection:
        values, held = self.old.flag_values, [name for name in self.names if name in self.held]
        flags = {name: self.old.flag_between(name, self.new) for name in held}
        return Bisection(
            self.old,
            self.new,
            self.verdict,
            effects={name: self.effects[name] for name in self.names if name in self.effects},
            pins={name: values[name] for name in held if not flags[name].keep},
            steps={name: step for name in held if (step := flags[name].keep)},
            verified=self.verified,
            runs=self.runs,
            failures=[(each, out.failure) for each, out in self.outcomes.items() if out.failure],
            doubts=self.doubts,
            interrupted=interrupted,
        )

    def _is_repeatable(self) -> bool:
        first = self._outcome(self.old)
        if first.failure:
            self.doubts.append("The run fails at the old behavior, so there is nothing to compare.")
            return False
        second = self._run(self.old)
        if difference := self._compare(first, second):
            self._not_repeatable(self.old, difference, second)
        elif unread := set(first.reads or ()).difference(second.reads or ()) & set(self.names):
            self.doubts.append(
                f"The first run read {min(unread)}, and a second one at the same behavior did not, "
                "so it seems to use what the first one left behind. Switch that cache off."
            )
            self.may_be_cached = True
        return not difference

    def _not_repeatable(self, behavior: Behavior, difference: Difference, again: Outcome) -> None:
        where = f", first in {difference.where}" if difference.where else ""
        how = f": the second {again.failure}" if again.failure else where
        self.verdict, self.effects, self.held = "unknown", {}, []
        self.doubts.append(
            f"Two runs at {behavior} differ{how.rstrip('.')}. Make the run repeatable: seed its "
            "random numbers, let it start afresh, and leave times out of its outputs."
        )

    def _suspects(self) -> list[str]:
        reads = [self.outcomes[each].reads for each in (self.old, self.new)]
        return [n for n in self.names if any(each is None or n in each for each in reads)]

    def _find_pins(self, reference: Behavior, suspects: list[str]) -> list[str] | None:
        """Return the flags to hold back, or `None` if holding back all suspects is not enough."""

        def differs(held: Collection[str]) -> bool:
            return self._difference(reference, self._mixture(held)) is not None

        pins = []
        # Newer flags go first: one may rely on an older one, but hardly the other way round.
        for name, held in needed(suspects[::-1], differs):
            pins.append(name)
            self._note_effect(name, reference, self._mixture(held))
        if differs(pins):
            self.effects.clear()
            return None
        return without_spare(pins, differs)

    def _find_partners(self, reference: Behavior, pins: list[str], suspects: list[str]) -> None:
        self.effects = {}
        for name in pins:
            self._note_effect(name, reference, self._mixture(set(pins) - {name}))
        others = [name for name in suspects if name not in pins]

        def mixture(released: Collection[str]) -> Behavior:
            return self._mixture(set(others) - set(released))

        def differs(released: Collection[str]) -> bool:
            return self._difference(mixture(released), self.new) is not None

        if not differs([]):
            return
        partners = minimal(others, differs)
        for name in partners:
            self._note_effect(name, mixture(set(partners) - {name}), self.new)
        for name, effect in self.effects.items():
            alone = self._mixture(set(suspects) - {name})
            self.effects[name] = effect._replace(together=not self._difference(reference, alone))

    def _verify(self, reference: Behavior, pins: list[str]) -> None:
        pinned = self._mixture(pins)
        again = self._run(pinned)
        if difference := self._compare(self.outcomes[reference], again):
            self._not_repeatable(pinned, difference, again)
        else:
            self.verified = reference is self.old and not self.may_be_cached

    def _note_effect(self, name: str, before: Behavior, after: Behavior) -> None:
        moves, where = self._difference(before, after) or Difference()
        since = self.old.flag_between(name, self.new).since
        self.effects[name] = Effect(name, since, moves, where, failure=self.outcomes[after].failure)

    def _mixture(self, held: Iterable[str]) -> Behavior:
        values = self.old.flag_values
        return self.new.with_flags(**{name: values[name] for name in held})

    def _difference(self, first: Behavior, second: Behavior) -> Difference | None:
        if (first, second) not in self.differences:
            outcomes = self._outcome(first), self._outcome(second)
            self.differences[first, second] = None if first == second else self._compare(*outcomes)
        return self.differences[first, second]

    def _compare(self, first: Outcome, second: Outcome) -> Difference | None:
        if first.failure or second.failure:
            return None if first.failure and second.failure else Difference()
        return self.compare(first.output, second.output)

    def _outcome(self, behavior: Behavior) -> Outcome:
        if behavior not in self.outcomes:
            self.outcomes[behavior] = self._run(behavior)
        return self.outcomes[behavior]

    def _run(self, behavior: Behavior) -> Outcome:
        if self.progress is not None:
            found = [name for name in self.names if name in self.effects]
            self.progress(Progress(self.runs, behavior, found))
        outcome = self.run(behavior)
        self.runs += 1
        return outcome
