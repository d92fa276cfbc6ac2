"""Time whole torch models under `lengths` and `batch_map`, beside the padded batch and a loop."""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import rfpad.torch
from benchmarks.measure import Spread, Step, in_turns, peak_memory
from benchmarks.models import MANY_SHORT, MODELS, Model

PADDED, LOOP, RFPAD, MAP = "padded batch", "loop", "lengths", "batch_map"
INFERENCE, TRAINING, FULL = "inference", "training step", "no padding"


class Result(NamedTuple):
    model: Model
    work: str
    threads: int
    seconds: float
    """The padded batch's time."""
    ratios: dict[str, Spread]
    memory: float
    """rfpad's peak over the padded batch's."""


def contenders(spec: Model, model: nn.Module, fill: float) -> dict[str, Callable[[], list[Tensor]]]:
    n = spec.lengths(fill)
    x = spec.input(n)
    rows = [each.contiguous() for each in spec.sequences(x, n)]
    mask = {"attention_mask": (torch.arange(x.shape[1]) < n).long()} if spec.takes_mask else {}

    def run(x: Tensor, **more: Tensor) -> Tensor:
        y = model(x, **more)
        first: Tensor = y if isinstance(y, Tensor) else y[0]
        return first

    def with_lengths() -> list[Tensor]:
        with rfpad.torch.lengths(model, n, fallback=False):
            return [run(x, **mask)]

    return {
        PADDED: lambda: [run(x, **mask)],
        LOOP: lambda: list(map(run, rows)),
        RFPAD: with_lengths,
        MAP: lambda: rfpad.torch.batch_map(run, rows),
    }


def check(rows: Sequence[Tensor], alone: list[Tensor]) -> None:
    for row, expected in zip(rows, alone, strict=True):
        error = (row[tuple(map(slice, expected.shape))] - expected).norm() / expected.norm()
        assert error < 1e-4, f"rfpad is wrong by {error:.1e}"


def measure(spec: Model, work: str, rounds: int, clock: Callable[[], float]) -> Result:
    torch.manual_seed(0)
    model = spec.build().train(work == TRAINING)
    runs = contenders(spec, model, 1.0 if work == FULL else 0.6)

    def step(run: Callable[[], list[Tensor]]) -> Step:
        def train() -> None:
            sum(each.square().sum() for each in run()).backward()  # type: ignore[union-attr]
            model.zero_grad()

        return train if work == TRAINING else torch.no_grad()(run)

    names = {INFERENCE: [*runs], TRAINING: [PADDED, LOOP, RFPAD], FULL: [PADDED, RFPAD]}[work]
    steps = {name: step(runs[name]) for name in names}
    first: dict[str, Any] = {name: each() for name, each in steps.items()}
    if work == INFERENCE:
        check(first[RFPAD][0].split(1), first[LOOP])
        check(first[MAP], first[LOOP])
    del first
    times = in_turns(steps, rounds, 0, clock)
    ratios = {name: Spread.of_ratios(each, times[PADDED]) for name, each in times.items()}
    own, padded = peak_memory(steps[RFPAD]), peak_memory(steps[PADDED])
    memory = own / padded if own is not None and padded else math.nan
    seconds = statistics.median(times[PADDED])
    return Result(spec, work, torch.get_num_threads(), seconds, ratios, memory)


@torch.no_grad()
def map_against_loop(spec: Model, rounds: int, clock: Callable[[], float]) -> str:
    """A row of the table for `--batch-map`."""
    torch.manual_seed(0)
    runs = contenders(spec, spec.build().eval(), 0.6)
    check(runs[MAP](), runs[LOOP]())
    times = in_turns({name: runs[name] for name in (LOOP, MAP)}, rounds, 0, clock)
    seconds, ratio = statistics.median(times[LOOP]), Spread.of_ratios(times[MAP], times[LOOP])
    threads = torch.get_num_threads()
    return f"| {spec.name}; {spec.batch} | {threads} | {seconds:.2f} | {cell(ratio)} |"


def cell(ratio: Spread | None) -> str:
    return f"{ratio.median:.2f} ±{(ratio.high - ratio.low) / 2:.2f}" if ratio else ""


def row(result: Result) -> str:
    cells = [cell(result.ratios.get(name)) for name in (LOOP, RFPAD, MAP)]
    given = [result.model.name, result.work, result.threads, f"{result.seconds:.2f}"]
    return "| " + " | ".join(map(str, [*given, *cells, f"{result.memory:.2f}"])) + " |"


def draw(results: list[Result], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    shown = [each for each in results if each.work == INFERENCE]
    threads = sorted({each.threads for each in shown})
    figure = Figure(figsize=(3 + 3 * len(threads), 3.6), layout="constrained")
    panels = figure.subplots(1, len(threads), sharex=True, sharey=True, squeeze=False)[0]
    for axes, count in zip(panels, threads, strict=True):
        own = [each for each in shown if each.threads == count]
        for offset, name, colour in (-0.2, RFPAD, "#0072b2"), (0.2, LOOP, "#e69f00"):
            widths = [each.ratios[name].median for each in own]
            axes.barh([i + offset for i in range(len(own))], widths, 0.4, color=colour, label=name)
        axes.axvline(1, color="black", lw=0.8)
        axes.set_yticks(range(len(own)), [each.model.name for each in own], size=9)
        axes.set(ylim=(len(own) - 0.5, -0.5), title=f"{count} thread{'s' * (count > 1)}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("inference time over that of the padded batch, 60% full", size=10)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rfpad"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_models", description=__doc__)
    add, works = parser.add_argument, [INFERENCE, TRAINING, FULL]
    add("--only", nargs="+", default=[""], metavar="WORD", help="a part of a model's name")
    add("--work", nargs="+", default=works, choices=works)
    add("--threads", nargs="+", default=[1, 2], type=int, metavar="N")
    add("--rounds", default=5, type=int, help="at least 2 (default: 5)")
    add("--cpu-time", action="store_true", help="for one thread on a busy machine")
    add("--chart", type=Path, metavar="FILE.svg")
    add("--batch-map", action="store_true", help="time only batch_map, against the loop")
    given = parser.parse_args()
    every = [*MODELS, *MANY_SHORT] if given.batch_map else MODELS
    models = [m for m in every if any(word.lower() in m.name.lower() for word in given.only)]
    clock = time.process_time if given.cpu_time else time.perf_counter
    if given.batch_map:
        print(
            "| Model and inputs | Threads | Loop, s | batch_map over the loop |\n|---|---|---|---|"
        )
        for threads in given.threads:
            torch.set_num_threads(threads)
            for spec in models:
                print(map_against_loop(spec, given.rounds, clock), flush=True)
        return
    print("| Model | Work | Threads | Padded, s | Loop | lengths | batch_map | Memory of lengths |")
    print("|---" * 8 + "|")
    results = []
    for work in given.work:
        for threads in given.threads:
            torch.set_num_threads(threads)
            for spec in models:
                results.append(measure(spec, work, given.rounds, clock))
                print(row(results[-1]), flush=True)
            mean = statistics.geometric_mean(
                r.ratios[RFPAD].median for r in results[-len(models) :]
            )
            print(f"| Geometric mean | {work} | {threads} | | | {mean:.2f} | | |")
    if given.chart:
        draw(results, given.chart)


if __name__ == "__main__":
    main()
