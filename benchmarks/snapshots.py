"""The time, the memory and the file size of a snapshot: `python -m benchmarks.snapshots`."""

import contextlib
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch

import rfpad
from examples.upgrade_transformers import load

REPEATS = 5


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "run.snapshot")
        for name in ("wav2vec2", "resnet"):
            model, x = load(name)
            times: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
            for is_recorded in [False, True] * REPEATS:
                start = time.perf_counter(), time.process_time()
                with rfpad.snapshot(path) if is_recorded else contextlib.nullcontext():
                    model(x)
                times[is_recorded].append(
                    (time.perf_counter() - start[0], time.process_time() - start[1])
                )
            for index, clock in enumerate(("wall", "CPU")):
                plain, recorded = (min(each[index] for each in times[key]) for key in times)
                print(f"{name}: {plain:.2f} s, {recorded:.2f} s recorded ({clock} time)")
            print(f"{name}: {path.stat().st_size / 1e6:.1f} MB")
        for count in (100, 1000):
            layers = [torch.nn.Linear(8, 8) for _ in range(count)]
            start = time.process_time()
            with rfpad.snapshot(path):
                x = torch.ones(1, 8)
                for layer in layers:
                    x = layer(x)
            print(f"{count} layers, called directly: {time.process_time() - start:.2f} s")
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh())
        for steps in (2_000, 10_000):
            tracemalloc.start()
            with rfpad.snapshot(path):
                for _ in range(steps):
                    model(torch.randn(64, 64))
                peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(
                f"{steps} calls: {peak / 1e6:.1f} MB held, {path.stat().st_size / 1e6:.1f} MB file"
            )


if __name__ == "__main__":
    main()
