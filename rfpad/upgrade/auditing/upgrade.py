"""What `--from` and `--to` mean for a call, whose history is not known until it is made."""

import contextlib
import dataclasses

from behavior_versions import ConfigError
from rfpad.core.settings import SETTING, BehaviorLike
from rfpad.core.source import Source
from rfpad.histories import Behavior, history_named, history_names
from rfpad.upgrade.auditing.calls import Flags, Origin
from rfpad.upgrade.checker.targets import is_latest, kept_pins, resolve_new, resolve_old


@dataclasses.dataclass(frozen=True)
class Upgrade:
    """The move that the user asks about. What no history knows is refused before the run."""

    old: BehaviorLike | None
    new: BehaviorLike | None

    def __post_init__(self) -> None:
        if self.old is not None:
            _check(self.old)
        if self.new is not None and not is_latest(self.new):
            _check(self.new)
        elif history := str(self.new or "").rpartition(":")[0]:
            history_named(history)

    def ends(self, origin: Origin, fixed: Flags = ()) -> tuple[Behavior, Behavior]:
        """The old and the new behavior of a call whose own arguments decide the `fixed` flags."""
        source = _source(origin)
        old = resolve_old(source, self.old)
        return _with(old, fixed), _with(resolve_new(source, old, self.new), fixed)

    def kept_pins(self, origin: Origin) -> dict[str, bool]:
        """The run's pins that the new behavior keeps."""
        if self.new is not None and not is_latest(self.new):
            return {}
        return kept_pins(_source(origin), type(self.ends(origin)[1]))


def _source(origin: Origin) -> Source:
    return Source("", (), "run", origin.behavior, dict(origin.pins))


def _with(behavior: Behavior, fixed: Flags) -> Behavior:
    return dataclasses.replace(
        behavior, **{name: on for name, on in fixed if name in behavior.flags}
    )


def _check(given: BehaviorLike) -> None:
    try:
        SETTING.resolve(given)
    except ConfigError:
        for name in history_names():  # a bare version may be one of the run's own history
            with contextlib.suppress(ConfigError):
                history = history_named(name)
                history.parse(given) if isinstance(given, str) else history.at(given)
                return
        raise
