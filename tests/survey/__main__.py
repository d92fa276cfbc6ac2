"""Prints a line for each architecture of the survey, and then the counts."""

import argparse
import sys
from collections import Counter

import transformers

from tests.survey import ARCHITECTURES, through_export, through_lengths


def verdict(trial, architecture):
    try:
        outcome = trial(architecture)
    except Exception as error:
        return "RAISES", f"{type(error).__name__}: {error}"
    if outcome.wrong:
        return "WRONG", outcome.wrong[0]
    if outcome.refused:
        return "refused", outcome.refused
    if outcome.one_by_one:
        module, reason = next(iter(outcome.one_by_one.items()))
        return "one by one", f"{len(outcome.one_by_one)} modules, such as {module!r}: {reason}"
    return "batched", ""


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.survey", description=__doc__)
    parser.add_argument("--export", action="store_true", help="use with_lengths and torch.export")
    parser.add_argument("names", nargs="*", metavar="NAME", help="the default is all")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in ARCHITECTURES]:
        parser.error(f"unknown {', '.join(unknown)}. Choose from {', '.join(ARCHITECTURES)}.")
    transformers.logging.set_verbosity_error()
    counts = Counter()
    for name in arguments.names or ARCHITECTURES:
        architecture = ARCHITECTURES[name]
        word, why = verdict(through_export if arguments.export else through_lengths, architecture)
        counts[word] += 1
        print(f"{name:22} {architecture.family:9} {word:10} {' '.join(why.split())[:300]}".rstrip())
        sys.stdout.flush()
    total = counts.total()
    print(f"\n{total} architectures of transformers {transformers.__version__}:")
    for word, count in counts.most_common():
        print(f"  {word}: {count} ({count / total:.0%})")
    return int(bool(counts["WRONG"] or counts["RAISES"]))


if __name__ == "__main__":
    sys.exit(main())
