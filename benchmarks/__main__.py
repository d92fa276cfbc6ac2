"""Time rfpad against the bare native op, a hand-written mask and RETURNN, and check the results."""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import checker, layers
from benchmarks.layers import Options, Record
from benchmarks.report import report

_FRAMEWORKS = ("torch", "tensorflow")
_NAMES = (*layers.NAMES, checker.NAME)
# glibc hands large blocks back, and their page faults can cost more than a kernel does.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def main() -> None:
    parser = _parser()
    given = parser.parse_args()
    words = [word.lower() for word in given.only]
    names = [name for name in _NAMES if any(word in name.lower() for word in words)]
    if not names:
        parser.error(f"--only matches none of: {', '.join(_NAMES)}")
    if given.rounds < 2 or min(given.threads) < 1:
        parser.error("give at least 2 rounds and 1 thread")
    if given.chart and given.no_lengths:
        parser.error("the chart shows batches with lengths, so leave out --no-lengths")
    records = json.loads(given.load.read_text()) if given.load else _measure(given, names)
    if given.save:
        given.save.write_text(json.dumps(records))
    print(report(records))
    if given.chart and any("layout" in each for each in records):
        from benchmarks.chart import draw

        draw(records, given.chart)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="small inputs, two rounds: a test, not a measurement")
    add("--only", nargs="+", default=[""], metavar="WORD", help=f"of: {', '.join(_NAMES)}")
    add("--frameworks", nargs="+", default=_FRAMEWORKS, choices=_FRAMEWORKS)
    add("--threads", nargs="+", default=sorted({1, os.cpu_count() or 1}), type=int, metavar="N")
    add("--rounds", default=4, type=int, help="the least number of rounds (default: 4)")
    add("--cpu-time", action="store_true", help="measure CPU time, for one thread")
    add("--keep-memory", action="store_true", help="make glibc reuse memory: no page faults")
    scope = parser.add_mutually_exclusive_group().add_argument
    scope("--strategies", action="store_true", help="also time each strategy, forced")
    scope("--no-lengths", action="store_true", help="time only single layers without lengths")
    add("--save", type=Path, metavar="FILE.json")
    add("--load", type=Path, metavar="FILE.json", help="report a saved run")
    add("--chart", type=Path, metavar="FILE.svg")
    return parser


def _measure(given: argparse.Namespace, names: list[str]) -> list[Record]:
    rounds, seconds = (2, 0.0) if given.quick else (given.rounds, 1.0)
    records = (
        [checker.run(rounds, given.quick)] if checker.NAME in names and not given.no_lengths else []
    )
    if names == [checker.NAME]:
        return records
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.update(_KEEP_MEMORY if given.keep_memory else {})
    options = Options(
        names, rounds, seconds, given.quick, given.cpu_time, given.strategies, given.no_lengths
    )
    for threads in given.threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        for framework in given.frameworks:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                records += process.submit(layers.run, framework, threads, options).result()
    return records


if __name__ == "__main__":
    main()
