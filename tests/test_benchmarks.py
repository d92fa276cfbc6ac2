import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks import contest
from benchmarks.workloads import LAYERS, RESNET, TINY


def test_the_quick_benchmark_reports_both_frameworks_and_draws_its_chart(tmp_path):
    only = ["streaming", "ResNet pool", "growth", "check"]
    options = ["--quick", "--threads", "1", "--chart", tmp_path / "chart.svg", "--only", *only]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *options],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for title in (
        "torch, contiguous",
        "torch, channels last",
        "TensorFlow",
        "Growth",
        "rfpad check",
    ):
        assert f"### {title}" in done.stdout
    assert done.stdout.count("\n| ResNet pool |") == 6
    assert "ResNet pool" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("fault", ["no mask", "gradient"])
def test_a_wrong_result_stops_the_benchmark(fault):
    from benchmarks import in_torch

    layer, lengths = in_torch.contest(TINY, "contiguous"), TINY.lengths(0.6)
    contenders = layer.contenders(lengths)
    del contenders[contest.RETURNN]
    contest.check(layer, contenders, lengths, backward=True)
    right = contenders[contest.RFPAD]
    faults = {"no mask": contenders[contest.NATIVE], "gradient": lambda: 2 * right() - right().data}
    with pytest.raises(AssertionError, match="rfpad is wrong"):
        contest.check(layer, contenders | {contest.RFPAD: faults[fault]}, lengths, backward=True)


@pytest.mark.parametrize("fill", [0.6, 0.9])
@pytest.mark.parametrize("workload", [*LAYERS, RESNET], ids=lambda each: each.name)
def test_batches_are_as_full_as_they_are_called(workload, fill):
    lengths, sizes = workload.lengths(fill), workload.shape[2 : 2 + workload.ragged]
    assert tuple(lengths.max(0)) == sizes
    assert (lengths / sizes).prod(1).mean() == pytest.approx(fill, abs=0.011)


def test_the_benchmark_of_whole_models_checks_times_and_draws(tmp_path):
    from torch import nn

    from benchmarks import whole_models
    from benchmarks.models import Model

    spec = Model("tiny", "3 inputs", lambda: nn.Conv1d(2, 2, 3, padding=1), (3, 2, 20), (2,))
    result = whole_models.measure(spec, whole_models.INFERENCE, 2, time.perf_counter)
    assert whole_models.row(result).startswith("| tiny | inference |")
    whole_models.draw([result], tmp_path / "chart.svg")
    assert "tiny" in (tmp_path / "chart.svg").read_text()
    runs = whole_models.contenders(spec, nn.GroupNorm(1, 2), 0.6)
    with pytest.raises(AssertionError, match="rfpad is wrong"):
        whole_models.check(runs[whole_models.PADDED]()[0].split(1), runs[whole_models.LOOP]())


@pytest.mark.parametrize("work", ["inference", "training step"])
def test_the_benchmark_of_whole_models_runs_on_a_simulated_accelerator(work):
    import torch

    from benchmarks import whole_models
    from benchmarks.counts import simulated_device
    from benchmarks.models import Model

    spec = Model("tiny", "3 inputs", lambda: torch.nn.Conv1d(2, 2, 3, padding=1), (3, 2, 20), (2,))
    device = torch.device("meta")
    with simulated_device():
        result = whole_models.measure(spec.scaled(2), work, 2, time.perf_counter, device)
    assert {"loop", "lengths", "with_lengths"} <= set(result.ratios)
    assert whole_models.counts(spec, device).startswith("| tiny | 1 | ")
