"""`rfpad.audit`: records a running program's calls and flag reads, and judges an upgrade."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from behavior_versions import Behavior, ConfigError

if TYPE_CHECKING:
    from rfpad.upgrade.reports.report import Report

__all__ = ["audit"]

_PATH = "<audit>"
_GRACE_SECONDS = 2


@contextlib.contextmanager
def audit(
    *, old: int | str | Behavior | None = None, new: int | str | Behavior | None = None
) -> Iterator["Report"]:
    """Say what an upgrade would change in the code that runs during a `with` block.

    The audit sees the calls of rfpad's ops and layers, RETURNN's version checks, and each read
    of a flag of any registry, in all threads and in the Python processes that the block starts. It
    leaves the program's results untouched. Build the model inside the block, because a flag that
    was read earlier is not seen.

    Workers that were running before the block make the verdict `unknown`. A history with a plan is
    judged only if a module defines it, and not the script itself. A RETURNN call with `use_mask=`
    is judged with that masking on both sides.

    An axis with lengths is judged at every size, and the others at the sizes that the run had, or
    at every size after 32 different ones. Calls are `unknown` after 128 different layers at one
    line, or 4,096 in all. To measure how far a layer moves, the audit runs it twice more.

    Args:
        old: The behavior to move from. By default it is the one that each call or read ran at.
        new: The behavior to move to, such as `5` or `"mytk:3"`. By default it is the newest
            version, with the run's pins kept.

    Returns:
        A context manager that gives the report. The report is filled in when the block ends, also
        if the block raises. It has `verdict`, `flags`, `layers` and `pins`, and can be printed.

    Raises:
        ConfigError: `old` or `new` is not a behavior of any history.

    Example:
        >>> import numpy as np, rfpad
        >>> with rfpad.behavior(2), rfpad.audit(new=3) as report:
        ...     y = rfpad.max_pool(-np.ones((1, 1, 2)), 2, padding=1)
        >>> report.verdict, report.pins
        ('changes', {'pool_ignore_pad': False})
    """
    from rfpad.runs import watching_here
    from rfpad.upgrade.auditing.findings import gather
    from rfpad.upgrade.auditing.summary import summarize
    from rfpad.upgrade.auditing.upgrade import Upgrade
    from rfpad.upgrade.reports.report import Report

    upgrade, directory = Upgrade(old, new).checked(), os.getcwd()
    unfinished = "The audit has not finished. Read its report after the with block."
    report = Report(_PATH, None, None, (), doubts=(unfinished,), origin="run")

    def fill(failure: str | None) -> None:
        if process.is_main:  # The child of a fork may leave the block too.
            process.end()
            watch.wait_for_processes(_GRACE_SECONDS)
            watch.collect()
            process.undo.close()  # The prover reads many flags, and the probe would trace each.
            vars(report).update(vars(summarize(gather(watch, upgrade, directory), _PATH, failure)))

    with watching_here(upgrade.probes) as (watch, process):
        try:
            yield report
        except BaseException as error:
            with contextlib.suppress(ConfigError):  # the program's own error comes first
                fill(f"raised {type(error).__name__}")
            raise
        fill(None)
