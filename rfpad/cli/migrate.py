"""`rfpad migrate`."""

import argparse
import json
import re
import sys

from behavior_versions.errors import printable
from rfpad.upgrade.migration import migrate
from rfpad.upgrade.reports.data import without_infinity


def run(args: argparse.Namespace) -> int:
    migration = migrate(args.file, args.new, args.write, accept=args.accept)
    diff = migration.diff
    if args.format == "json":
        result = {
            "format": 1,
            "path": str(args.file),
            "from": str(migration.old),
            "to": str(migration.new),
            "pins": migration.new.to_json(migration.pins),
            "diff": diff,
            "written": migration.written,
            "notes": migration.notes,
            "obstacles": [each._asdict() for each in migration.obstacles],
        }
        print(json.dumps(without_infinity(result)))
    elif diff and not args.write:
        # A pipe gets the file's own bytes, so that the diff applies.
        shown = re.sub(r"[^\t\r\n]+", lambda text: printable(text[0]), diff)
        print(shown if sys.stdout.isatty() else diff, end="", flush=True)
        summary, newline, notes = str(migration).partition("\n")
        print(f"{summary} Add --write to apply this.{newline}{notes}", file=sys.stderr)
    else:
        print(migration)
    return 0
