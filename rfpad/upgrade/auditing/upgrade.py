"""Resolves `--from` and `--to`. Their history may be known only once the program runs."""

import dataclasses
import os
import subprocess
import sys
from typing import Any, Self

from behavior_versions import Behavior, ConfigError, registries
from behavior_versions.errors import near_miss
from behavior_versions.moves import is_latest
from rfpad import histories
from rfpad.core.source import Source
from rfpad.histories import history_in, history_names, parse_any_behavior, registry_named
from rfpad.histories.base import HISTORIES
from rfpad.upgrade.auditing.calls import ActiveBehavior, Flags
from rfpad.upgrade.checker.targets import move_for

Target = int | str | Behavior

_CHECK_APART = (
    "import os, sys; sys.path[:] = sys.argv[1].split(os.pathsep); "
    f"from {__name__} import _check_in_child; _check_in_child(*sys.argv[2:])"
)
_REFUSED = 78


@dataclasses.dataclass(frozen=True)
class Upgrade:
    """The upgrade that the user asks about."""

    old: Target | None
    new: Target | None

    def checked(self) -> Self:
        """Refuse a wrong behavior, as far as that can be known before the program runs."""
        if self.old is not None:
            _check(self.old, may_be_latest=False)
        if self.new is not None:
            _check(self.new, may_be_latest=True)
        return self

    @property
    def probes(self) -> dict[str, Any]:
        """What `rfpad.runs` has to install, to record a run for this upgrade."""
        ends = [None if end is None else str(end) for end in (self.old, self.new)]
        return {"rfpad.upgrade.auditing.probe:install": ends}

    def named_registry(self) -> type[Behavior] | None:
        """Return the registry that `new` names, or else the one that `old` names."""
        for given in (self.new, self.old):
            if isinstance(given, Behavior):
                return type(given)
            if isinstance(given, str) and (name := history_in(given)):
                return registry_named(name)
        return None

    def ends(self, active: ActiveBehavior, fixed: Flags = ()) -> tuple[Any, Any]:
        """Return the old and new behavior of a call. The `fixed` flags hold in both."""
        old, new, _ = move_for(_source(active), self.old, self.new)
        return _with(old, fixed), _with(new, fixed)

    def kept_pins(self, active: ActiveBehavior) -> dict[str, Any]:
        """Return the run's pins that the new behavior keeps."""
        return move_for(_source(active), self.old, self.new).kept_pins


def _source(active: ActiveBehavior) -> Source:
    return Source("", (), "run", active.behavior, dict(active.pins))


def _with(behavior: Behavior, fixed: Flags) -> Behavior:
    flags = {name: value for name, value in fixed if name in behavior.flags}
    return dataclasses.replace(behavior, **flags) if flags else behavior


def _check(given: Target, may_be_latest: bool) -> None:
    """Refuse a wrong behavior, without importing an installed toolkit into this process.

    A toolkit may read flags as it is imported. That must happen in the program, where it is seen.
    """
    if isinstance(given, Behavior):
        return
    name = history_in(str(given)).strip().lower()
    if name and name not in history_names() and not near_miss(name, HISTORIES):
        return  # the script may define that history
    defined = {each.history.lower() for each in registries()}
    waiting = set(history_names()) - defined
    try:
        if name not in waiting:
            _check_among([n for n in history_names() if n in defined], given, may_be_latest)
            return
    except ConfigError:
        if name or not waiting:
            raise
    arguments = [os.pathsep.join(sys.path), str(given), "latest" * may_be_latest]
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", _CHECK_APART, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if done.returncode == _REFUSED:
        raise ConfigError(done.stdout.rpartition(b"\0")[2].decode(errors="replace"))


def _check_in_child(given: str, may_be_latest: str) -> None:
    try:
        _check_among(history_names(), given, bool(may_be_latest))
    except ConfigError as error:
        print(f"\0{error}", end="")  # The toolkit may have printed something before it.
        sys.exit(_REFUSED)


def _check_among(names: list[str], given: int | str, may_be_latest: bool) -> None:
    name = history_in(str(given))
    if may_be_latest and is_latest(given):
        registry_named(name or histories.DEFAULT)
    elif name:
        parse_any_behavior(str(given))
    else:
        _check_bare_version(names, given)


def _check_bare_version(names: list[str], given: int | str) -> None:
    errors = []
    for name in names:  # it may be a version of the run's own history
        try:
            registry = registry_named(name)
            registry.parse(given) if isinstance(given, str) else registry.at(given)
        except ConfigError as error:
            errors.append(error)
        else:
            return
    raise ConfigError(f"{errors[0]} For a history that the script defines, write NAME:VERSION.")
