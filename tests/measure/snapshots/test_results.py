"""The results besides those of models: printed text, written files and kept values."""

import contextlib
import gzip
import json
import os
import pickle
import re
import shlex
import sys
import tempfile
import wave
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
import tqdm
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import rfpad
from rfpad.measure.snapshots.comparison import compare_snapshots
from rfpad.measure.snapshots.storage import read_snapshot
from tests.support.snapshots import Function, compare_runs


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compare(run, old, new, **options):
    return compare_runs(Path(), lambda: run(old), lambda: run(new), **options)


def advised(report):
    """The patterns that a report tells the user to ignore."""
    words = shlex.split(re.search(r"give (--ignore.*)\.$", report.doubts[0])[1])
    return words[1::2]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("score 0.9998", "score 8.469"),
        ("accuracy 0.91", "accuracy 0.92"),
        ("don't", "do n't"),
        ("well , I", "well, I"),
        ("ids [100001, 2]", "ids [100002, 2]"),
        ("loss 0.5", "loss nan"),
        ("took 1.2s, score 0.5", "took 1.3s, score 0.6"),
        ("a", "a\nb"),
        ("[-10000000.0, 0.5]", "[-10000000.0, 0.6]"),
    ],
)
def test_other_printed_text_is_a_change(old, new):
    report = compare(print, old, new)
    assert (report.verdict, report.cause) == ("changes", "printed")
    assert compare(print, old, new, ignore="took").verdict == "changes"


@pytest.mark.parametrize(
    "lines",
    [
        ("took 1.21s", "took 1.3s"),
        ("{'runtime': 0.41, 'steps_per_second': 9.7}", "{'runtime': 0.5, 'steps_per_second': 8.0}"),
        ("2026-01-02 10:59:59,120 done", "2026-01-02 11:00:01,004 done"),
        ("read in 12 ms", "read in 130 ms"),
        ("<Model at 0x7f3a2c1d90>", "<Model at 0x7f99e01c10>"),
        ("loss 0.12345678", "loss 0.12345681"),
        ("tensor([0.1726, 0.3, -0.0012, 0.5])", "tensor([0.1726, 0.3, -0.0013, 0.5])"),
    ],
)  # fmt: skip
def test_what_could_be_a_time_or_rounding_is_unknown_and_the_advice_settles_it(lines):
    old, new = (f"result 7\n{line}" for line in lines)
    report = compare(print, old, new)
    assert report.verdict == "unknown"
    assert "Line 2 of the standard output" in report.doubts[0]
    assert compare(print, old, new, ignore=advised(report)).verdict == "same"
    assert (
        compare(print, old, new.replace("7", "8", 1), ignore=advised(report)).verdict == "changes"
    )


def test_what_native_code_and_other_programs_print_counts_and_is_still_shown(capfd):
    assert compare(lambda text: os.write(1, text), b"1\n", b"2\n").verdict == "changes"
    assert compare(os.system, "echo 3", "echo 4").verdict == "changes"
    assert capfd.readouterr().out == "1\n2\n3\n4\n"


def test_standard_error_and_progress_bars_are_no_result_but_text_between_bars_is():
    def run(case):
        steps, value = case
        print(steps, file=sys.stderr)
        for step in tqdm.trange(steps, desc="train", file=sys.stdout, mininterval=0):
            if step == 1:
                print(value)
        list(tqdm.tqdm(iter(range(steps)), file=sys.stdout, leave=False, postfix={"lr": steps}))

    assert compare(run, (2, 0.5), (9, 0.5)).verdict == "same"
    assert compare(run, (2, 0.5), (2, 0.7)).verdict == "changes"


@pytest.mark.parametrize(
    ("versions", "line", "verdict"),
    [
        (("2.9.1", "2.10.0"), "running {}", "same"),
        (("1.0", "2.0"), "torch {}", "same"),
        (("1.0", "2.0"), "gain {}", "unknown"),
    ],
)
def test_the_version_of_an_upgraded_package_is_no_result(monkeypatch, versions, line, verdict):
    def run(version):
        monkeypatch.setattr(torch, "__version__", version)
        print(line.format(version))

    assert compare(run, *versions).verdict == verdict


def write_sound(y):
    with wave.open("y.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((y * 100).astype("<i2").tobytes())


def write_hdf5(y):
    with h5py.File("y.h5", "w") as file:
        file["layer/y"] = y


WRITERS = {
    "text": lambda y: np.savetxt("y.txt", y),
    "json": lambda y: Path("y.json").write_text(json.dumps({"a": [{"y": y.tolist()}]})),
    "gzip": lambda y: Path("y.gz").write_bytes(gzip.compress(str(y).encode())),
    "npy": lambda y: np.save("y.npy", y),
    "npz": lambda y: np.savez_compressed("y.npz", y=y),
    "torch": lambda y: torch.save({"model": {"y": torch.tensor(y)}, "epoch": 1}, "y.pt"),
    "safetensors": lambda y: safetensors.torch.save_file({"y": torch.tensor(y)}, "y.safetensors"),
    "hdf5": write_hdf5,
    "png": lambda y: Image.fromarray((y * 9).astype("uint8")[None]).save("y.png"),
    "wav": write_sound,
    "temporary": lambda y: np.save(f"{tempfile.mkdtemp(dir='.')}/y.npy", y),
}
Y = np.float32([1.1, 2.2, 3.3])


@pytest.mark.parametrize("kind", WRITERS)
def test_a_written_file_is_read(kind):
    report = compare(WRITERS[kind], Y, Y * 1.5)
    assert (report.verdict, report.cause) == ("changes", "file")
    rounded = compare(WRITERS[kind], Y, np.nextafter(Y, 9))
    assert rounded.verdict == ("unknown" if kind in ("text", "json", "gzip") else "same")
    assert compare(WRITERS[kind], Y, Y).compared["files"] == 1


class Trap:
    def __init__(self, name):
        self.name = name

    def __reduce__(self):
        return os.mkdir, (self.name,)


@pytest.mark.parametrize("save", [pickle.dump, torch.save, lambda y, file: np.save(file, y)])
def test_a_pickle_is_never_run_so_one_that_differs_is_unknown(save):
    def run(name):
        print("done")
        with open("y.bin", "wb") as file:
            save(Trap(name), file)

    report = compare(run, "a", "b")
    assert report.verdict == "unknown"
    assert not Path("a").exists()
    assert compare(run, "a", "b", ignore=advised(report)).verdict == "same"


def test_only_the_runs_own_part_of_a_log_counts():
    def run(text):
        with open("log.txt", "a") as file:
            print(text, file=file)

    assert [compare(run, "1", new).verdict for new in "12"] == ["same", "changes"]


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_run_that_reads_the_other_runs_cache_is_not_the_same(tmp_path_factory, is_elsewhere):
    cache = (tmp_path_factory.mktemp("cache") if is_elsewhere else Path()) / "features"

    def run(value):
        if not cache.exists():
            cache.write_text(value)
        print(cache.read_text())

    report = compare(run, "1", "2", ignore="features")
    assert report.verdict == "unknown"
    assert "read features, which an earlier run wrote" in report.doubts[0]


def taken(name, run):
    with rfpad.snapshot(name) as snapshot:
        run(snapshot)
    return read_snapshot(name)


def test_noise_is_skipped_and_listed_but_hides_nothing_beside_it():
    def run(job, score):
        def script(_):
            print("job", job, "score", score, "\nwaiting" * len(job))
            Path("out.json").write_text(json.dumps({"job": job, "score": score}))

        return taken("a", script)

    old, again = run("x", 1), run("yy", 1)
    report = compare_snapshots(old, run("zzz", 1), again)
    assert (report.verdict, len(report.skipped)) == ("same", 3), report
    assert len(compare_snapshots(old, run("zzz", 2), again).differences) == 2


def test_a_kept_value_that_differs_between_two_old_runs_is_unknown():
    old, again = (taken("a", lambda snapshot, y=y: snapshot.keep("y", y)) for y in (1, 2))
    assert compare_snapshots(old, old, again).verdict == "unknown"


def test_a_bad_pattern_and_a_late_keep_are_errors():
    with rfpad.snapshot("a") as snapshot:
        pass
    with pytest.raises(RuntimeError, match="inside the with block"):
        snapshot.keep("y", 1)
    with pytest.raises(rfpad.ConfigError, match="no regular expression"):
        rfpad.compare("a", "a", ignore="took (")


class Model(torch.nn.Linear):
    def predict(self, y):
        self(torch.ones(3))
        return y


def train(y):
    (model := Model(3, 1))(torch.ones(3))
    model.bias.data += float(y.sum())


STEPS = {
    **{name: lambda _, y, write=write: write(y) for name, write in WRITERS.items()},
    "print": lambda _, y: print("y:", y),
    "print beside a time": lambda _, y: print("time", y[0], y[1], y[2], "s"),
    "keep": lambda snapshot, y: snapshot.keep("y", {"boxes": [y]}),
    "keep text": lambda snapshot, y: snapshot.keep("text", str(y)),
    "call": lambda _, y: Function(lambda _, mask: y[None])(mask=torch.tensor([[1, 0, 0]])),
    "large call": lambda _, y: Function(lambda _: np.append(np.full(9999, -1e7), y))(),
    "method": lambda _, y: Model(3, 1).predict(y.tolist()),
    "weights": lambda _, y: train(y),
}


@settings(max_examples=120)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=5, unique=True), st.data())
def test_a_change_of_any_one_result_of_a_random_script_is_never_the_same(
    tmp_path_factory, names, data
):
    changed = Y.copy()
    changed[data.draw(st.integers(0, 2))] *= data.draw(st.sampled_from([1.2, 0.0, -1.0, 30.0]))

    def run(target):
        def script(snapshot):
            torch.manual_seed(0)
            for name in names:
                STEPS[name](snapshot, changed if name == target else Y)

        return taken("a", script)

    with contextlib.chdir(tmp_path_factory.mktemp("script")):
        old, again, new = run(None), run(None), run(data.draw(st.sampled_from(names)))
    assert compare_snapshots(old, again).verdict == "same"
    assert compare_snapshots(old, new).verdict != "same"
    assert compare_snapshots(old, new, again).verdict != "same"
