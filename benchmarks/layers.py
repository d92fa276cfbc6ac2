"""Check and time the workloads in one framework, on a fixed number of threads."""

import importlib
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks import measure
from benchmarks.contest import BY_HAND, NATIVE, RFPAD, Contest, check
from benchmarks.measure import Spread, Step
from benchmarks.workloads import LAYERS, RESNET, TINY_LAYERS, WHISPER, Workload

DENSE, NEW_LENGTHS = "dense", "new lengths"
FILLS = {DENSE: None, "60%": 0.6, "90%": 0.9}
GROWTH = "growth"
NAMES = (*(each.name for each in LAYERS), RESNET.name, GROWTH)

Record = dict[str, Any]


class Options(NamedTuple):
    names: list[str]
    rounds: int
    seconds: float
    """Quick workloads get more rounds, until this time is used up."""
    small: bool
    cpu_time: bool
    strategies: bool
    no_lengths: bool
    """Time only the native op and rfpad's, both without lengths."""

    def in_turns(self, steps: dict[str, Step]) -> dict[str, list[float]]:
        clock = time.process_time if self.cpu_time else time.perf_counter
        return measure.in_turns(steps, self.rounds, self.seconds, clock)


def run(framework: str, threads: int, options: Options) -> list[Record]:
    """Call this in a new process: TensorFlow takes its number of threads only once."""
    sys.stdout = sys.stderr  # RETURNN talks
    module = importlib.import_module(f"benchmarks.in_{framework}")
    module.start(threads)
    records = []
    for record in _records(module, framework, threads, options):
        print(f"{framework}, {threads} thread(s): {record['workload']}")
        load = os.getloadavg()[0] if hasattr(os, "getloadavg") else None
        records.append(record | {"framework": framework, "threads": threads, "load": load})
    return records


def _records(module: Any, framework: str, threads: int, options: Options) -> Iterator[Record]:
    workloads = (*LAYERS, RESNET) if framework == "torch" and not options.no_lengths else LAYERS
    for workload in (each for each in workloads if each.name in options.names):
        if options.small:
            workload = workload.resized(2, min(workload.shape[2], 40))
        for layout in module.LAYOUTS:
            contest = module.contest(workload, layout)
            for backward in (False, True):
                yield _compare(contest, backward, options, profile=threads == 1)
    if GROWTH in options.names and threads == 1 and not options.no_lengths:
        layout = next(iter(module.LAYOUTS))
        for backward in (False, True):
            yield _growth(lambda each: module.contest(each, layout), backward, options)


def _compare(contest: Contest, backward: bool, options: Options, profile: bool) -> Record:
    """Every contender at every fill, in the same rounds. The native op ignores the lengths."""
    steps: dict[str, Step] = {}
    for label, fill in ({DENSE: None} if options.no_lengths else FILLS).items():
        lengths = None if fill is None else contest.workload.lengths(fill)
        contenders = contest.contenders(lengths)
        if options.no_lengths:
            contenders = {name: contenders[name] for name in (NATIVE, RFPAD)}
        check(contest, contenders, lengths, backward)  # which also warms them up
        steps.setdefault(NATIVE, contest.step(contenders.pop(NATIVE), backward))
        steps |= {f"{name} {label}": contest.step(f, backward) for name, f in contenders.items()}
    if not options.no_lengths:
        steps[f"{RFPAD} {NEW_LENGTHS}"] = _on_new_lengths(contest, backward)
    if profile and not backward and not options.no_lengths:
        steps |= contest.passes()
    if options.strategies:
        steps |= _forced_strategies(steps)
    times = options.in_turns(steps)
    native = times.pop(NATIVE)
    record: Record = {
        "workload": contest.workload.name,
        "layout": contest.layout,
        "backward": backward,
        "rounds": len(native),
        "native": statistics.median(native),
        "ratios": {name: Spread.of_ratios(each, native) for name, each in times.items()},
    }
    # Microseconds take more rounds to see.
    if contest.workload.name in [tiny.name for tiny in TINY_LAYERS] and not backward:
        pair = options.in_turns({name: steps[name] for name in (NATIVE, f"{RFPAD} {DENSE}")})
        record["extra"] = Spread.of([ours - own for own, ours in zip(*pair.values(), strict=True)])
    weighed = [name for name in times if name.startswith((RFPAD, BY_HAND)) and name.endswith("%")]
    record["memory"] = {name: measure.peak_memory(steps[name]) for name in weighed if profile}
    return record


def _on_new_lengths(contest: Contest, backward: bool) -> Step:
    """Kernels keep code for each shape that they have seen, and real lengths seldom repeat."""
    seeds = range(1 + 32 * backward, 33 + 32 * backward)
    batches = [contest.contenders(contest.workload.lengths(0.6, seed))[RFPAD] for seed in seeds]
    steps = itertools.cycle([contest.step(forward, backward) for forward in batches])
    return lambda: next(steps)()


def _forced_strategies(steps: dict[str, Step]) -> dict[str, Step]:
    from tests.support.strategies import STRATEGY_NAMES, forced

    found = {
        f"{strategy} {label}": forced(strategy)(steps[f"{RFPAD} {label}"])
        for label, fill in FILLS.items()
        for strategy in (STRATEGY_NAMES if fill else ())
    }
    for step in found.values():
        step()
    return found


def _growth(contest_of: Callable[[Workload], Contest], backward: bool, options: Options) -> Record:
    batch, length = (2, 10) if options.small else (8, 100)
    sizes = {"base": (batch, length), "length": (batch, 10 * length), "batch": (10 * batch, length)}
    steps: dict[str, Step] = {}
    for label, size in sizes.items():
        contest = contest_of(WHISPER.resized(*size))
        lengths = contest.workload.lengths(0.6)
        contenders = contest.contenders(lengths)
        check(contest, contenders, lengths, backward)
        steps[label] = contest.step(contenders[RFPAD], backward)
    times = options.in_turns(steps)
    base = times.pop("base")
    ratios = {label: Spread.of_ratios(each, base) for label, each in times.items()}
    return {"workload": GROWTH, "backward": backward, "ratios": ratios}
