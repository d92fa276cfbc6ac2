"""Recording the conv and pool calls of a running program, and checking each of them."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from behavior_versions import ConfigError
from rfpad.core.settings import BehaviorLike

if TYPE_CHECKING:
    from rfpad.upgrade.checker import Report

__all__ = ["audit"]

_PATH = "<audit>"


@contextlib.contextmanager
def audit(
    *, old: BehaviorLike | None = None, new: BehaviorLike | None = None
) -> Iterator["Report"]:
    """Check the conv and pool calls that any thread makes during a `with` block.

    It sees rfpad's ops and layers, and RETURNN's frontend, and leaves their results untouched.
    The report is filled in when the block ends, also if it raises.

    Args:
        old: The behavior to move from; by default, the one that each call ran at.
        new: The behavior to move to; by default the newest version, with the run's pins kept.
    """
    from rfpad.upgrade.auditing.recorder import Recorder
    from rfpad.upgrade.auditing.summary import summarize
    from rfpad.upgrade.auditing.upgrade import Upgrade
    from rfpad.upgrade.auditing.watching import watching
    from rfpad.upgrade.checker import Report

    recorder = Recorder(Upgrade(old, new))
    unfinished = "The audit has not finished. Read its report after the with block."
    report = Report(_PATH, None, None, (), doubts=(unfinished,), origin="run")

    def fill(failure: str | None) -> None:
        vars(report).update(vars(summarize(recorder, _PATH, failure)))

    try:
        with watching(recorder):
            yield report
    except BaseException as error:
        with contextlib.suppress(ConfigError):  # the program's own error comes first
            fill(f"raised {type(error).__name__}")
        raise
    fill(None)
