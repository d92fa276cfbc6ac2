"""Measure whole torch models under rfpad, beside the padded batch and a loop.

It prints three tables: what a call asks of an accelerator, the host's time, and the whole time.
"""

import argparse
import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import rfpad.torch
from benchmarks.counts import Counts, simulated_device
from benchmarks.measure import Clock, Spread, Step, in_turns, peak_memory
from benchmarks.models import MANY_SHORT, MODELS, NARROW, Model
from rfpad.torch.dependence.runner import without_tf32

PADDED, LOOP, RFPAD, MAP = "padded batch", "loop", "lengths", "batch_map"
TRACED = "with_lengths"
INFERENCE, TRAINING, FULL = "inference", "training step", "no padding"
TABLES = ["counts", "host", "times"]
CPU = torch.device("cpu")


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
    """The ways to run one batch on the model's device. The lengths stay on the host."""
    n, device = spec.lengths(fill), next(model.parameters()).device
    x, arguments = spec.input(n).to(device), spec.arguments(n, device)
    rows = [row.contiguous() for row in spec.sequences(x, n)]

    def first(y: Any) -> Tensor:
        return y if isinstance(y, Tensor) else y[0]  # type: ignore[no-any-return]

    def run(x: Tensor, **more: Tensor) -> Tensor:
        return first(model(x, **more))

    def inside_lengths() -> list[Tensor]:
        with rfpad.torch.lengths(model, n, fallback=False):
            return [run(x, **arguments)]

    traced = functools.cache(lambda: rfpad.torch.with_lengths(model, x, axes=spec.axes))
    return {
        PADDED: lambda: [run(x, **arguments)],
        LOOP: lambda: list(map(run, rows)),
        RFPAD: inside_lengths,
        MAP: lambda: rfpad.torch.batch_map(run, rows),
        TRACED: lambda: [first(traced()(x, n)[0])],
    }


def built(spec: Model, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    model: nn.Module = spec.build().eval()
    return model.to(device)


@torch.no_grad()
def counts(spec: Model, device: torch.device) -> str:
    """A row of the first table. Without an accelerator, it counts on a simulated one."""
    is_real, cells = device.type not in ("cpu", "meta"), []
    with contextlib.nullcontext() if is_real else simulated_device():
        runs = contenders(spec, built(spec, device if is_real else torch.device("meta")), 0.6)
        for name in PADDED, RFPAD:
            runs[name]()  # a first call also learns about the model
            with Counts() as seen:
                runs[name]()
            cells += [seen.kernels, f"{seen.uploads} ({seen.waiting_uploads})", seen.reads]
    return table_row(spec.name, *(cells[place] for place in (0, 3, 1, 4, 2, 5)))


@torch.no_grad()
def host_time(spec: Model, device: torch.device, rounds: int, clock: Clock) -> str:
    """A row of the second table. The model is so narrow that its kernels take next to no time."""
    runs = contenders(spec, built(spec, device), 0.6)
    steps = {name: runs[name] for name in (PADDED, RFPAD, TRACED)}
    for step in steps.values():
        step()
    times = in_turns(steps, 5 * rounds, 0, clock)
    ratios = [cell(Spread.of_ratios(times[name], times[PADDED])) for name in (RFPAD, TRACED)]
    return table_row(spec.name, f"{1000 * statistics.median(times[PADDED]):.1f}", *ratios)


def memory_of(step: Step, device: torch.device) -> int | None:
    if device.type != "cuda":
        return peak_memory(step) if device == CPU else None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before


def check(rows: Sequence[Tensor], alone: list[Tensor]) -> None:
    for row, expected in zip(rows, alone, strict=True):
        error = (row[tuple(map(slice, expected.shape))] - expected).norm() / expected.norm()
        assert error < 1e-4, f"rfpad is wrong by {error:.1e}"


def measure(
    spec: Model, work: str, rounds: int, clock: Clock, device: torch.device = CPU
) -> Result:
    model = built(spec, device).train(work == TRAINING)
    runs = contenders(spec, model, 1.0 if work == FULL else 0.6)

    def step(run: Callable[[], list[Tensor]]) -> Step:
        def train() -> None:
            sum(y.square().sum() for y in run()).backward()  # type: ignore[union-attr]
            model.zero_grad()

        return train if work == TRAINING else torch.no_grad()(run)

    others = {INFERENCE: [LOOP, MAP], TRAINING: [LOOP], FULL: []}[work]
    others += [] if device == CPU else [TRACED]  # on a CPU it cannot beat the padded batch
    steps = {name: step(runs[name]) for name in (PADDED, RFPAD, *others)}
    if work == INFERENCE:
        with without_tf32():
            alone: Any = steps[LOOP]()
            for name in steps.keys() - {PADDED, LOOP}:
                found: Any = steps[name]()
                check(found if name == MAP else found[0].split(1), alone)
        del alone, found
    for warm_up in steps.values():
        warm_up()
    times = in_turns(steps, rounds, 0, clock)
    ratios = {name: Spread.of_ratios(own, times[PADDED]) for name, own in times.items()}
    own, padded = memory_of(steps[RFPAD], device), memory_of(steps[PADDED], device)
    memory = own / padded if own is not None and padded else math.nan
    seconds = statistics.median(times[PADDED])
    return Result(spec, work, torch.get_num_threads(), seconds, ratios, memory)


@torch.no_grad()
def map_against_loop(spec: Model, rounds: int, clock: Clock, device: torch.device) -> str:
    """A row of the table for `--batch-map`."""
    runs = contenders(spec, built(spec, device), 0.6)
    with without_tf32():
        check(runs[MAP](), runs[LOOP]())
    times = in_turns({name: runs[name] for name in (LOOP, MAP)}, rounds, 0, clock)
    seconds, ratio = statistics.median(times[LOOP]), Spread.of_ratios(times[MAP], times[LOOP])
    threads = torch.get_num_threads()
    return table_row(f"{spec.name}; {spec.batch}", threads, f"{seconds:.2f}", cell(ratio))


def cell(ratio: Spread | None) -> str:
    return f"{ratio.median:.2f} ±{(ratio.high - ratio.low) / 2:.2f}" if ratio else ""


def table_row(*cells: Any) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def print_table(header: str, rows: Iterable[str]) -> None:
    names = header.split("; ")
    print(f"\n{table_row(*names)}\n{'|---' * len(names)}|")
    for line in rows:
        print(line, flush=True)


def row(result: Result) -> str:
    cells = [cell(result.ratios.get(name)) for name in (LOOP, RFPAD, MAP, TRACED)]
    given = [result.model.name, result.work, result.threads, f"{result.seconds:.3f}"]
    return table_row(*given, *cells, f"{result.memory:.2f}")


def draw(results: list[Result], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    shown = [result for result in results if result.work == INFERENCE]
    threads = sorted({result.threads for result in shown})
    figure = Figure(figsize=(3 + 3 * len(threads), 3.6), layout="constrained")
    panels = figure.subplots(1, len(threads), sharex=True, sharey=True, squeeze=False)[0]
    for axes, count in zip(panels, threads, strict=True):
        own = [result for result in shown if result.threads == count]
        for offset, name, colour in (-0.2, RFPAD, "#0072b2"), (0.2, LOOP, "#e69f00"):
            widths = [result.ratios[name].median for result in own]
            axes.barh([i + offset for i in range(len(own))], widths, 0.4, color=colour, label=name)
        axes.axvline(1, color="black", lw=0.8)
        axes.set_yticks(range(len(own)), [result.model.name for result in own], size=9)
        axes.set(ylim=(len(own) - 0.5, -0.5), title=f"{count} thread{'s' * (count > 1)}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("inference time over that of the padded batch, 60% full", size=10)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rfpad"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_models", description=__doc__)
    add, works = parser.add_argument, [INFERENCE, TRAINING, FULL]
    add("--device", default="cpu", help="such as cuda; with meta, it only counts (default: cpu)")
    add("--tables", nargs="+", default=TABLES, choices=TABLES)
    add("--only", nargs="+", default=[""], metavar="WORD", help="a part of a model's name")
    add("--work", nargs="+", default=works, choices=works)
    add("--threads", nargs="+", type=int, metavar="N", help="default: 1 and 2 on a CPU, else 1")
    add("--scale", type=int, metavar="N", help="N times the batch (default: 1 on a CPU, else 4)")
    add("--rounds", default=5, type=int, help="at least 2 (default: 5)")
    add("--cpu-time", action="store_true", help="measure the process's CPU time, for one thread")
    add("--chart", type=Path, metavar="FILE.svg")
    add("--batch-map", action="store_true", help="time only batch_map, against the loop")
    given = parser.parse_args()
    try:
        given.device = torch.empty(0, device=given.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"torch cannot use --device {given.device}: {str(error).splitlines()[0]}")
    given.threads = given.threads or ([1, 2] if given.device == CPU else [1])
    given.scale = given.scale or (1 if given.device == CPU else 4)
    given.tables = ["counts"] if given.device.type == "meta" else given.tables
    return given


def main() -> None:
    given = parse()
    device, rounds, results = given.device, given.rounds, []

    def clock() -> float:
        if device != CPU:
            torch.accelerator.synchronize(device)
        return time.process_time() if given.cpu_time else time.perf_counter()

    def chosen(models: list[Model], scale: int = 1) -> list[Model]:
        found = [m for m in models if any(word.lower() in m.name.lower() for word in given.only)]
        return [spec.scaled(scale) for spec in found]

    def thread_counts() -> Iterator[int]:
        for threads in given.threads:
            torch.set_num_threads(threads)
            yield threads

    def timed(models: list[Model]) -> Iterator[str]:
        for work in given.work if models else ():
            for threads in thread_counts():
                for spec in models:
                    results.append(measure(spec, work, rounds, clock, device))
                    yield row(results[-1])
                ratios = [result.ratios[RFPAD].median for result in results[-len(models) :]]
                mean = f"{statistics.geometric_mean(ratios):.2f}"
                yield table_row("Geometric mean", work, threads, "", "", mean, "", "", "")

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"torch {torch.__version__} on {name}")
    torch.set_num_threads(given.threads[0])
    if given.batch_map:
        models = chosen([*MODELS, *MANY_SHORT], given.scale)
        print_table(
            "Model and inputs; Threads; Loop, s; batch_map over the loop",
            (
                map_against_loop(spec, rounds, clock, device)
                for _ in thread_counts()
                for spec in models
            ),
        )
        return
    if "counts" in given.tables:
        print_table(
            "Model; Kernels, stock; Kernels, lengths; Uploads (that wait), stock; "
            "Uploads (that wait), lengths; Reads, stock; Reads, lengths",
            (counts(spec, device) for spec in chosen(NARROW)),
        )
    if "host" in given.tables:
        print_table(
            "Model of tiny width; Stock, ms; lengths; with_lengths",
            (host_time(spec, device, rounds, clock) for spec in chosen(NARROW)),
        )
    if "times" in given.tables:
        print_table(
            "Model; Work; Threads; Padded, s; Loop; lengths; batch_map; with_lengths; "
            "Memory of lengths",
            timed(chosen(MODELS, given.scale)),
        )
    if given.chart and results:
        draw(results, given.chart)


if __name__ == "__main__":
    main()
