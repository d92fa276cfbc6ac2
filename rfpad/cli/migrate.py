"""`rfpad migrate`."""

import argparse
import json
import re
import sys

from behavior_versions.errors import printable
from rfpad.upgrade.migration import migrate


def run(args: argparse.Namespace) -> int:
    migration = migrate(args.file, args.new)
    if args.write:
        migration.write()
    diff = migration.diff
    if args.format == "json":
        result = {"format": 1, "path": str(args.file), "from": str(migration.old)}
        pins = {name: pin.value for name, pin in migration.pins.items()}
        outcome = {"diff": diff, "written": args.write and bool(diff), "notes": migration.notes}
        print(json.dumps({**result, "to": str(migration.new), "pins": pins, **outcome}))
        return 0

    if not diff:
        summary = f"nothing to do: it is at {migration.new}."
    elif args.write:
        summary = f"now at {migration.new}."
    else:
        summary = f"would be at {migration.new}. Add --write to apply this."
        # A pipe gets the file's own bytes, so that the diff applies.
        shown = re.sub(r"[^\t\r\n]+", lambda text: printable(text[0]), diff)
        print(shown if sys.stdout.isatty() else diff, end="", flush=True)
    lines = [f"{args.file}: {summary}", *(f"note: {note}" for note in migration.notes)]
    print("\n".join(map(printable, lines)), file=sys.stderr if diff and not args.write else None)
    return 0
