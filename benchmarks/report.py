"""Records as Markdown tables."""

import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence

from benchmarks import checker
from benchmarks.contest import BY_HAND, PASSES, RETURNN, RFPAD
from benchmarks.layers import DENSE, GROWTH, NEW_LENGTHS, Record
from benchmarks.workloads import LAYERS, TINY_LAYERS

FASTER_LAYOUT = "torch, faster layout"

_SETUPS = ("torch, contiguous", "torch, channels last", FASTER_LAYOUT, "TensorFlow")
_AVERAGED = [each.name for each in LAYERS if each not in TINY_LAYERS]
_OURS = [f"{RFPAD} {label}" for label in (DENSE, "60%", "90%", NEW_LENGTHS)]
_RIVALS = [f"{name} {label}" for name in (BY_HAND, RETURNN) for label in ("60%", "90%")]


def report(records: list[Record]) -> str:
    layers = [each for each in records if "layout" in each]
    sections = [_means(layers), *_details(layers), _overheads(layers), _passes(layers)]
    sections += [_memory(layers), _growth(records), _checker(records)]
    return "\n\n".join(each for each in sections if each)


def setups(layers: list[Record]) -> dict[tuple[str, int], list[Record]]:
    """By framework and layout, and by threads. For torch, also the layout that suits its own op."""
    found: dict[tuple[str, int], list[Record]] = {}
    for record in layers:
        found.setdefault((_setup(record), record["threads"]), []).append(record)
        if record["framework"] == "torch":
            found.setdefault((FASTER_LAYOUT, record["threads"]), [])
            same = ("framework", "threads", "workload", "backward")
            rivals = [each for each in layers if all(each[key] == record[key] for key in same)]
            if record is min(rivals, key=lambda each: each["native"]):
                found[FASTER_LAYOUT, record["threads"]].append(record)
    return {key: found[key] for key in sorted(found, key=lambda k: (k[1], _SETUPS.index(k[0])))}


def _measured_columns(layers: list[Record]) -> list[str]:
    return [name for name in (*_OURS, *_RIVALS) if all(name in row["ratios"] for row in layers)]


def _means(layers: list[Record]) -> str:
    rows, columns = [], _measured_columns(layers)
    for ((name, threads), records), backward in itertools.product(setups(layers).items(), (0, 1)):
        chosen = [r for r in records if r["backward"] == backward and r["workload"] in _AVERAGED]
        if chosen:
            medians = ([each["ratios"][column][1] for each in chosen] for column in columns)
            means = [f"{statistics.geometric_mean(each):.2f}" for each in medians]
            rows.append([name, str(threads), _pass(chosen[0]), *means])
    title = "Geometric means of the time over the native op's"
    return _table(title, ["Setup", "Threads", "Pass", *columns], rows)


def _details(layers: list[Record]) -> Iterator[str]:
    for (name, threads), records in setups(layers).items():
        if name == FASTER_LAYOUT:
            continue
        found = dict.fromkeys([*_measured_columns(records), *records[0]["ratios"]])
        columns = [column for column in found if column not in PASSES]
        rows = [
            [each["workload"], _pass(each), f"{each['native'] * 1e3:.3g}"]
            + [_spread(each["ratios"].get(column)) for column in columns]
            for each in records
        ]
        loads = [each["load"] for each in records if each["load"] is not None]
        load = f", load {min(loads):.1f} to {max(loads):.1f}" if loads else ""
        title = f"{name}, {threads} thread{'s' * (threads > 1)}{load}"
        yield _table(title, ["Workload", "Pass", "native ms", *columns], rows)


def _overheads(layers: list[Record]) -> str:
    rows = [
        [_setup(each), each["workload"], _spread([1e6 * value for value in each["extra"]], 1)]
        for each in layers
        if "extra" in each and each["threads"] == 1 and not each["backward"]
    ]
    return _table("A tiny dense call", ["Setup", "Workload", "µs over native"], rows)


def _passes(layers: list[Record]) -> str:
    rows = [
        [_setup(each), each["workload"], *(f"{each['ratios'][name][1]:.2f}" for name in PASSES)]
        for each in sorted(layers, key=_setup)
        if PASSES[0] in each["ratios"] and each["workload"] in _AVERAGED
    ]
    return _table(
        "Passes over memory, in native forward passes", ["Setup", "Workload", *PASSES], rows
    )


def _memory(layers: list[Record]) -> str:
    columns = [f"{name} {label}" for label in ("60%", "90%") for name in (RFPAD, BY_HAND)]
    rows = [
        [_setup(each), each["workload"], _pass(each)]
        + [f"{each['memory'][column] / 2**20:.0f}" for column in columns]
        for each in sorted(layers, key=_setup)
        if all(each["memory"].get(column) is not None for column in columns)
    ]
    return _table("Peak memory in MiB", ["Setup", "Workload", "Pass", *columns], rows)


def _growth(records: list[Record]) -> str:
    rows = [
        [each["framework"], _pass(each), *map(_spread, each["ratios"].values())]
        for each in records
        if each["workload"] == GROWTH
    ]
    return _table("Growth of the time", ["Framework", "Pass", "10 x length", "10 x batch"], rows)


def _checker(records: list[Record]) -> str:
    rows = [
        [label, f"{seconds:.2f}", _spread(each["ratios"][label])]
        for each in records
        if each["workload"] == checker.NAME
        for label, seconds in each["seconds"].items()
    ]
    return _table(checker.NAME, ["Process", "Seconds", "Over the first"], rows)


def _setup(record: Record) -> str:
    return f"torch, {record['layout']}" if record["framework"] == "torch" else "TensorFlow"


def _pass(record: Record) -> str:
    return "both" if record["backward"] else "forward"


def _spread(quartiles: Sequence[float] | None, digits: int = 2) -> str:
    """The median, and half the distance between the quartiles."""
    if quartiles is None:
        return ""
    low, median, high = quartiles
    return f"{median:.{digits}f} ±{(high - low) / 2:.{digits}f}"


def _table(title: str, head: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (head, ["---"] * len(head), *rows)]
    return "\n".join([f"### {title}", "", *lines]) if len(lines) > 2 else ""
