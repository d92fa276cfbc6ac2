"""Snapshots: store what each module returned in one run, and compare it with another run."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from behavior_versions.files import check_replaceable, replace_file
from rfpad.measure.snapshots.report import CompareReport, ModuleChange

if TYPE_CHECKING:
    from rfpad.measure.snapshots.recorder import Recorder

__all__ = ["CompareReport", "ModuleChange", "compare", "snapshot"]


@contextlib.contextmanager
def snapshot(path: str | os.PathLike[str]) -> Iterator[None]:
    """Store what each module returns during a `with` block.

    It sees torch modules, Keras layers, RETURNN modules and ONNX Runtime sessions, in every thread.
    Keras runs eagerly meanwhile. Seed whatever is random, or no two runs will agree.

    Args:
        path: The file to write when the block ends. If the block raises, it stays as it was.

    Returns:
        A context manager.

    Raises:
        ConfigError: If the file cannot be written. This is checked before the block runs.

    Example:
        >>> import torch
        >>> with rfpad.snapshot("tanh.snapshot"):
        ...     y = torch.nn.Tanh()(torch.ones(3))
        >>> rfpad.compare("tanh.snapshot", "tanh.snapshot").verdict
        'same'
    """
    with recording_to(path):
        yield


@contextlib.contextmanager
def recording_to(path: str | os.PathLike[str]) -> Iterator["Recorder"]:
    """`snapshot`, for callers that want to ask the recorder what it saw."""
    from rfpad.measure.snapshots.recorder import recording  # It imports NumPy and pydantic.

    @contextlib.contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"{printable(os.fsdecode(path))}: the snapshot cannot be written there: "
                f"{error.strerror}. Name another file."
            ) from None

    target = Path(path).absolute()  # The program may change its directory.
    with explained():
        check_replaceable(target)
    with tempfile.TemporaryFile() as draft:
        with recording(draft) as recorder:
            yield recorder
        with explained():
            recorder.finish()
            draft.seek(0)
            replace_file(target, draft.read())


def compare(old: str | os.PathLike[str], new: str | os.PathLike[str]) -> CompareReport:
    """Say whether the models of two runs gave the same outputs, and if not, which module changed.

    Args:
        old: The snapshot from before the upgrade.
        new: The snapshot from after it.

    Returns:
        A report with the `verdict`, the first `module` that differs, and its `error`.

    Raises:
        ConfigError: If a file is missing, damaged, oversized or no snapshot.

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

    return compare_snapshots(read_snapshot(old), read_snapshot(new))
