"""`rfpad migrate`."""

import argparse
import contextlib
import json
import re
import sys
from typing import Any

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from behavior_versions.migration import Migration
from rfpad.upgrade.migration import migrate
from rfpad.upgrade.reports.data import without_infinity


def run(args: argparse.Namespace) -> int:
    migration, unneeded = _migration(args)
    if args.write:
        migration = migration.write()
    diff = migration.diff
    if args.format == "json":
        result = {
            "format": 1,
            "path": str(args.file),
            "from": str(migration.old),
            "to": str(migration.new),
            "pins": migration.new.to_json(migration.pins),
            "unneeded_pins": migration.new.to_json(unneeded),
            "removed": migration.new.to_json(migration.removed),
            "diff": diff,
            "written": migration.written,
            "notes": migration.notes,
            "obstacles": [obstacle._asdict() for obstacle in migration.obstacles],
        }
        print(json.dumps(without_infinity(result)))
    elif diff and not args.write:
        # A pipe gets the file's own bytes, so that the diff applies.
        shown = re.sub(r"[^\t\r\n]+", lambda text: printable(text[0]), diff)
        print(shown if sys.stdout.isatty() else diff, end="", flush=True)
        summary, newline, notes = str(migration).partition("\n")
        where = " before --run" * bool(args.run)
        print(f"{summary} Add --write{where} to apply this.{newline}{notes}", file=sys.stderr)
    else:
        print(migration)
    return 0


def _migration(args: argparse.Namespace) -> tuple[Migration, dict[str, Any]]:
    """Return the migration, and the file's pins that the run of a script did not need."""
    if args.run is None:
        if args.prune:
            raise ConfigError("--prune removes pins that a run does not need. Add --run SCRIPT.")
        return migrate(args.file, args.new, accept=args.accept), {}
    from rfpad.runs import check_script
    from rfpad.upgrade.audited_migration import migrate_by_run

    if not args.run or args.run[0].startswith("-"):
        raise ConfigError("--run takes a script and its arguments, so put all other options first.")
    check_script(args.run[0])
    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the diff or the report.
        return migrate_by_run(args.file, args.new, args.run, accept=args.accept, prune=args.prune)
