"""Snapshots: store the results of one run, and compare them with those of another."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator

from rfpad.measure.snapshots.report import CompareReport, ModuleChange

__all__ = ["CompareReport", "ModuleChange", "OpenSnapshot", "compare", "snapshot"]


class OpenSnapshot:
    """What `with rfpad.snapshot(path)` gives.

    Example:
        >>> for name, label in [("old.snapshot", "cat"), ("new.snapshot", "dog")]:
        ...     with rfpad.snapshot(name) as snapshot:
        ...         snapshot.keep("label", label)
        >>> rfpad.compare("old.snapshot", "new.snapshot").result
        'the kept value "label"'
    """

    def __init__(self) -> None:
        self._is_open = True

    def keep(self, name: str, value: object) -> None:
        """Make a value one of the run's results.

        Args:
            name: What the report calls it. A name may be used again, as in a loop.
            value: Tensors, arrays, numbers or text, in any nest of containers and objects.

        Raises:
            RuntimeError: If the `with` block has ended.
        """
        from rfpad.measure.snapshots.recorder import RECORDERS

        if not self._is_open:
            raise RuntimeError("the snapshot is already written. Call keep inside the with block.")
        for recorder in tuple(RECORDERS):
            recorder.keep(str(name), value)


@contextlib.contextmanager
def snapshot(path: str | os.PathLike[str]) -> Iterator[OpenSnapshot]:
    """Store the results of a `with` block, and what each module returns in it.

    The results are what the models return, their final weights, the printed text, the written
    files, and the values given to `keep`. It sees torch modules, Keras layers, RETURNN modules and
    ONNX Runtime sessions, in every thread and in the Python processes that the block starts. Keras
    runs eagerly meanwhile. Seed whatever is random, or no two runs will agree.

    Args:
        path: The file to write when the block ends. If the block raises, it stays as it was.

    Returns:
        A context manager. What it gives has the method `keep(name, value)`.

    Raises:
        ConfigError: If the file cannot be written, or exists and is no snapshot. This is checked
            before the block runs.

    Example:
        >>> import torch
        >>> with rfpad.snapshot("tanh.snapshot") as snapshot:
        ...     snapshot.keep("best", torch.nn.Tanh()(torch.ones(3)).argmax())
        >>> rfpad.compare("tanh.snapshot", "tanh.snapshot").verdict
        'same'
    """
    # These import NumPy.
    from rfpad.measure.snapshots.assembly import assemble
    from rfpad.measure.snapshots.files.search import FileSearch
    from rfpad.measure.snapshots.methods import paused
    from rfpad.measure.snapshots.recorder import PROBE
    from rfpad.measure.snapshots.target import Target
    from rfpad.runs import watching_here
    from rfpad.runs.output import printing_to

    target, opened = Target(path), OpenSnapshot()
    with watching_here({PROBE: None}) as (watch, process):
        with paused():
            search = FileSearch(sys.argv[1:], left_out=[str(watch.folder)])
        try:
            with printing_to(watch.folder) as printed:
                yield opened
        finally:
            opened._is_open = False
        if process.is_main:  # The child of a fork may leave the block too.
            process.end()
            process.undo.close()
            watch.collect()
            target.write(assemble(watch, search, printed).path)


def compare(
    old: str | os.PathLike[str],
    new: str | os.PathLike[str],
    *,
    ignore: str | Iterable[str] = (),
    padding: str | Iterable[str] = (),
) -> CompareReport:
    """Say whether two runs had the same results, and if not, where the change starts.

    Args:
        old: The snapshot from before the upgrade.
        new: The snapshot from after it.
        ignore: Regular expressions for text that is no result, such as a time. A pattern may also
            be the name of a file, a folder, a weight or a kept value, or a glob such as `*.log`.
        padding: The names of the models' arguments that are padding masks or lengths. The cells
            that they call padding do not count.

    Returns:
        A report with the `verdict`, the first `module` that differs, and its `error`.

    Raises:
        ConfigError: If a file is missing, damaged, oversized or no snapshot, or a pattern is
            no regular expression.

    Example:
        >>> import torch
        >>> for name, slope in [("old.snapshot", 0.1), ("new.snapshot", 0.2)]:
        ...     model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.LeakyReLU(slope))
        ...     with rfpad.snapshot(name):
        ...         y = model(-torch.ones(3))
        >>> report = rfpad.compare("old.snapshot", "new.snapshot")
        >>> report.verdict, report.module, round(report.error, 3)
        ('changes', '1', 1.0)
    """
    from rfpad.measure.snapshots.comparison import compare_snapshots
    from rfpad.measure.snapshots.storage import read_snapshot

    return compare_snapshots(read_snapshot(old), read_snapshot(new), ignore=ignore, padding=padding)
