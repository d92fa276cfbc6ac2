"""`rfpad versions`."""

import argparse
import json

from behavior_versions.errors import printable
from rfpad.histories import DEFAULT, history_names, registry_named
from rfpad.upgrade.reports.registry import history_data, history_markdown, history_text


def run(args: argparse.Namespace) -> int:
    history = registry_named(args.history or DEFAULT)
    others = [name for name in history_names() if name != history.history.lower()]
    if args.format == "json":
        print(json.dumps({"format": 1, **history_data(history), "other_histories": others}))
    elif args.format == "markdown":
        print(history_markdown(history))
    else:
        print(f"{history_text(history)}\n\nOther histories: {printable(', '.join(others))}")
    return 0
