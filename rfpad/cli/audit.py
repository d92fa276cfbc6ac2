"""`rfpad audit`."""

import argparse
import sys

from rfpad.cli import status
from rfpad.cli.output import unwritable, writable, write
from rfpad.runs import check_script
from rfpad.upgrade.auditing.script import watch_script
from rfpad.upgrade.auditing.summary import summarize
from rfpad.upgrade.auditing.upgrade import Upgrade
from rfpad.upgrade.reports import render


def run(args: argparse.Namespace) -> int:
    # All that can be refused is refused first: the run may take hours.
    script, upgrade = args.script[0], Upgrade(args.old, args.new).checked()
    check_script(script)
    output = None if args.output is None else writable(args.output, *args.script)

    findings, failure = watch_script(args.script, upgrade)
    report = summarize(findings, script, failure)
    text = render([report], args.format, [f"{script} {failure}"] if failure else [])
    if output is None:
        print(text, file=sys.stderr, flush=True)
    else:
        try:
            write(output, text + "\n")
        except OSError as error:
            print(text, file=sys.stderr, flush=True)
            raise unwritable(args.output, error.strerror) from None
    return status.FAILURE if failure else status.exit_status([report])
