"""`rfpad explain`."""

import argparse
import json

from behavior_versions import ConfigError
from behavior_versions.errors import quote, suggest
from rfpad.histories import history_named, history_names
from rfpad.upgrade.reports.registry import flag_data, flag_text


def run(args: argparse.Namespace) -> int:
    name, _, spelling = args.flag.strip().lower().rpartition(":")
    histories = [history_named(each) for each in ([name] if name else history_names())]
    found = [
        (each, each.flag_named(spelling)) for each in histories if spelling in each.spellings()
    ]
    if not found:
        known = dict.fromkeys(spelt for each in histories for spelt in each.spellings())
        raise ConfigError(f"unknown flag {quote(spelling)}. {suggest(spelling, known)}")
    if args.format == "json":
        print(json.dumps({"format": 1, "flags": [flag_data(*pair) for pair in found]}))
        return 0
    print(flag_text(*found[0]))
    if others := [f"{history.history}:{spelling}" for history, _ in found[1:]]:
        print(f"\nIn other histories: {', '.join(others)}")
    return 0
