"""`rfpad check`."""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from rfpad.cli import status, terminal
from rfpad.upgrade import readers
from rfpad.upgrade.checker import Report, check_each_toolkit
from rfpad.upgrade.reports import render

_NOT_THE_USERS = ("node_modules", "site-packages", "__pycache__")


def run(args: argparse.Namespace) -> int:
    errors: list[str] = []
    paths: dict[Path, None] = {}
    for path in args.files:
        found = list(_walk(path, errors)) if path.is_dir() else [path]
        if not found:
            errors.append(
                f"{printable(str(path))}: no config or model is in this directory. A config is "
                "found by its behavior_version; name any other file itself."
            )
        paths.update(dict.fromkeys(found))
    if args.skip_unrelated:
        paths = {path: None for path in paths if not path.exists() or readers.is_of_interest(path)}

    reports: list[Report] = []
    for path in terminal.with_progress(list(paths), "Checking"):
        try:
            reports += check_each_toolkit(path, args.old, args.new)
        except ConfigError as error:  # one bad file must not hide the others' verdicts
            errors.append(str(error))
        except Exception as error:
            errors.append(f"{path}: the check failed: {type(error).__name__}: {error}")
    errors = list(dict.fromkeys(errors))
    if args.format != "text":
        print(render(reports, args.format, errors))
    elif reports:
        terminal.show_report(render(reports, "text"))
    sys.stdout.flush()  # the errors come last, also where both streams share a pipe
    for message in errors:
        terminal.show_error(message)
    return status.FAILURE if errors else status.exit_status(reports)


def _walk(root: Path, errors: list[str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        errors.append(f"{error.filename}: cannot be listed: {error.strerror}. Check its rights.")

    visited: set[str] = set()
    for directory, directories, names in os.walk(root, onerror=note, followlinks=True):
        if (real := os.path.realpath(directory)) in visited:  # links can form a loop
            directories.clear()
            continue
        visited.add(real)
        directories[:] = sorted(
            name for name in directories if not name.startswith(".") and name not in _NOT_THE_USERS
        )
        for file in (Path(directory, name) for name in sorted(names)):
            if file.is_file():
                if readers.is_of_interest(file):
                    yield file
            elif not file.exists() and not file.name.startswith("."):
                terminal.show_error(f"{file}: passed over, because this link leads nowhere.")
