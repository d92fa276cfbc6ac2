"""`rfpad explain`."""

import argparse
import json

from behavior_versions import Behavior, ConfigError
from behavior_versions.errors import printable, quote, suggest
from rfpad.cli.terminal import show_error
from rfpad.histories import history_names, registry_named
from rfpad.upgrade.reports.registry import flag_data, flag_text


def run(args: argparse.Namespace) -> int:
    name, _, spelling = args.flag.strip().rpartition(":")
    histories = [registry_named(name)] if name else _loadable_histories()
    found = [
        (history, history.flag_named(known))
        for history in histories
        for known in history.spellings()
        if known.lower() == spelling.lower()
    ]
    if not found:
        names = dict.fromkeys(spelt for each in histories for spelt in each.spellings())
        raise ConfigError(f"unknown flag {quote(spelling)}. {suggest(spelling, names)}")
    if args.format == "json":
        print(json.dumps({"format": 1, "flags": [flag_data(*pair) for pair in found]}))
        return 0
    print(flag_text(*found[0]))
    if others := [f"{history.history}:{spelling}" for history, _ in found[1:]]:
        print(f"\nIn other histories: {printable(', '.join(others))}")
    return 0


def _loadable_histories() -> list[type[Behavior]]:
    histories = []
    for name in history_names():
        try:
            histories.append(registry_named(name))
        except ConfigError as error:  # one broken package must not hide the others' flags
            show_error(error)
    return histories
