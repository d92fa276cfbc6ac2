"""`--first`: which of the moved packages matter, and the first release of each that does."""

import bisect
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from packaging.version import InvalidVersion, Version

from behavior_versions.bisection import minimal
from rfpad.measure.upgrades.installers import InstallError
from rfpad.measure.upgrades.requirements import index_options, name_of, requirement_lines
from rfpad.measure.upgrades.sides import Side, Store

Outcome = Literal["same", "changes", "unknown", "fails"]


class FirstRelease(NamedTuple):
    package: str
    version: str
    """The first release that was seen to change the results."""
    last_same: str
    """The release before it that was seen to keep them."""
    skipped: dict[str, str]
    """The releases that could not be judged, each with the reason."""
    untried: list[str]
    """Those of them that lie between the two, so that one of them may be the first."""


class _SkippedError(Exception):
    pass


class FirstSearch:
    """Runs the script on sides between the old and the new one.

    Args:
        requirements: Those of the old side and of the new side.
        judge: Runs the script on a side, which the text describes.
        is_failure: The change is that the script fails.
    """

    def __init__(
        self,
        store: Store,
        sides: tuple[Side, Side],
        requirements: tuple[Sequence[str], Sequence[str]],
        judge: Callable[[Side, str], Outcome],
        *,
        is_failure: bool,
    ) -> None:
        self._store, self._judge = store, judge
        self._old, self._new = sides
        self._old_lines, self._new_lines = map(requirement_lines, requirements)
        self._changed: Outcome = "fails" if is_failure else "changes"
        self._outcomes: dict[object, Outcome] = {
            self._old.releases: "same",
            self._new.releases: self._changed,
        }
        self._asked = set(map(name_of, self._new_lines))
        moved = [n for n in self._old.differing(self._new) if all(s.version(n) for s in sides)]
        # What the user asked for is dropped first, so a dependency that suffices gets the blame.
        self._moved = sorted(moved, key=lambda name: name not in self._asked)

    def causes(self) -> Iterator[tuple[str, list[str]]]:
        """Each package that changes the results, with those that have to move too for that."""
        names = self._moved
        while names and self._mixed(names) == self._changed:
            needed = minimal(names, lambda moved: self._mixed(moved) != self._changed)
            # Without some packages the script does not run at all, which does not make them causes.
            causes = [name for name in needed if self._mixed({*needed} - {name}) == "same"]
            for name in causes or [name for name in needed if name in self._asked] or needed[:1]:
                yield name, [other for other in causes if other != name]
            names = [name for name in names if name not in needed] if needed else []

    def first_release(self, name: str, partners: Collection[str]) -> FirstRelease:
        start, end = self._old.version(name) or "", self._new.version(name) or ""
        between: list[str] = []
        with contextlib.suppress(InvalidVersion):
            low, high = sorted([Version(start), Version(end)])
            asked = [*self._old_lines, *self._new_lines]
            between = [str(v) for v in self._store.installer.versions(name, low, high, asked)]
            between = between if low == Version(start) else between[::-1]
        skipped: dict[str, str] = {}
        outcomes: dict[str, Outcome] = {}

        def changes(version: str) -> bool:
            if version not in outcomes:
                try:
                    side = self._side_at(name, version, partners)
                except InstallError:
                    skipped[version] = "cannot be installed"
                    raise _SkippedError from None
                outcomes[version] = self._outcome(side, f"{name} {version}")
            if outcomes[version] in ("same", self._changed):
                return outcomes[version] != "same"
            if outcomes[version] == "changes":  # it runs, and the first failure is looked for
                return False
            is_failure = outcomes[version] == "fails"
            skipped[version] = "the script fails" if is_failure else "the verdict is unknown"
            raise _SkippedError

        while True:
            usable = [version for version in between if version not in skipped]
            with contextlib.suppress(_SkippedError):
                position = bisect.bisect_left(usable, True, key=changes)
                break
        last_same, first = [start, *usable, end][position : position + 2]
        order = [start, *between, end]
        untried = order[order.index(last_same) + 1 : len(order) - order[::-1].index(first) - 1]
        return FirstRelease(name, first, last_same, skipped, untried)

    def _mixed(self, moved: Collection[str]) -> Outcome:
        """Run the old side, with these packages at their new releases."""
        if len(moved) in (0, len(self._moved)):
            return self._changed if moved else "same"
        held = set(self._moved) - set(moved)
        releases = {r.name: r for r in self._old.releases if r.name not in moved}
        releases |= {r.name: r for r in self._new.releases if r.name not in held}
        try:
            side = self._store.side_with(releases.values(), [*self._old_lines, *self._new_lines])
        except InstallError:
            return "unknown"
        return self._outcome(side, f"only {', '.join(sorted(moved))} upgraded")

    def _side_at(self, name: str, version: str, partners: Collection[str]) -> Side:
        pins = [f"{name}=={version}", *(f"{n}=={self._new.version(n)}" for n in partners)]
        lines = [line for line in self._old_lines if name_of(line) not in (name, *partners)]
        options = [
            line
            for line in dict.fromkeys([*self._old_lines, *self._new_lines])
            if index_options([line]) or line.startswith(("--pre", "--no-binary", "--only-binary"))
        ]
        try:
            return self._store.side([*lines, *options, *pins])
        except InstallError:
            if not lines:
                raise
        # The old side's other requirements rule it out, so they give way as far as they must.
        releases = {r.name: r for r in self._old.releases if r.name not in (name, *partners)}
        needed = self._store.installer.resolve([*options, *pins], newest=False)
        return self._store.side_with(
            (releases | {r.name: r for r in needed}).values(), options + pins
        )

    def _outcome(self, side: Side, label: str) -> Outcome:
        if side.releases not in self._outcomes:
            self._outcomes[side.releases] = self._judge(side, label)
        return self._outcomes[side.releases]
