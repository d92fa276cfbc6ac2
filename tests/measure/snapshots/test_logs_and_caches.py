"""Ordinary logs, caches and containers, which must neither hide a change nor look like one."""

import contextlib
import gzip
import json
import pickle
import re
import shlex
import sqlite3
import subprocess
import types
from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest
import safetensors.numpy

import rfpad
from rfpad.measure.snapshots.comparison import compare_snapshots
from rfpad.measure.snapshots.storage import read_snapshot


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def compare(run, old, new, *, again=None, **options):
    """With `again`, the old side runs twice, as it does in `bisect` and `upgrade`."""

    def taken(case):
        with rfpad.snapshot("a") as snapshot:
            print("started")
            if (kept := run(case)) is not None:
                snapshot.keep("result", kept)
        return read_snapshot("a")

    before, second = taken(old), again and taken(again)
    return compare_snapshots(before, taken(new), second, **options)


def advised(report):
    return shlex.split(re.search(r"give (--ignore.*)\.$", report.doubts[0])[1])[1::2]


def log(text):
    Path("log").write_text(text)


@pytest.mark.parametrize(
    ("line", "pattern"),
    [
        ("10:11:12 predicted duration {}", r"^\S+"),
        ("10:11:12 INFO duration {}", r"^\S+ INFO"),
        ("took 1.2s, the word starts at {} s", "took"),
        ("time domain loss {}", "time"),
        ("took 1.2s, duration {}", r"took \S+"),
        ("job a1b2: loss 0.5, delay {}ms", r"job \w+"),
    ],
)
def test_a_pattern_excuses_no_other_number_that_looks_like_a_time(line, pattern):
    assert compare(print, line.format(3.2), line.format(4.5), ignore=pattern).verdict == "unknown"


@pytest.mark.parametrize(("old", "new"), [("well , I", "well, I"), ("a b", "a  b")])
def test_the_spaces_of_a_text_count_beside_a_time(old, new):
    old, again, new = f"10:01 {old}", f"10:02 {old}", f"10:03 {new}"
    assert compare(print, old, new, again=again).verdict == "changes"
    assert compare(print, old, new, ignore=r"\d+:\d+").verdict == "changes"


@pytest.mark.parametrize(("line", "pattern"), [("pid is {}", "pid"), ("time taken: {}", "time")])
def test_a_pattern_for_a_label_reaches_past_a_filler(line, pattern):
    assert compare(print, line.format(3), line.format(4), ignore=pattern).verdict == "same"


def test_the_spaces_that_align_a_time_do_not_count():
    old, again, new = (f"| step 1 | {time:6} | loss 0.5 |" for time in (9.5, 10.25, 100.5))
    assert compare(print, old, new, again=again).verdict == "same"


@pytest.mark.parametrize(
    "text",
    [
        "epoch,loss,seconds\n1,0.7,2.5\n2,{loss},{time}\n",
        "epoch;loss;seconds\n1;0.7;2.5\n2;{loss};{time}\n",
        "epoch\ttime\tloss\n1\t{time}\t{loss}\n",
        "| epoch | time | loss |\n|---|---|---|\n| 1 | {time} | {loss} |\n",
        '{{"loss": {loss}, "epoch_times": [0.5, 0.75, {time}]}}',
        '{{"loss":{loss},"time":{time}}}\n{{"loss":0.1}}\n',
        "f1:{loss} time:{time}\n",
        '{{"stamp": 176714846{time}, "loss": {loss}}}\n{{}}\n',
        "{time} s for {loss} score\n",
        "loss={loss};time={time};\n",
        "step 0, ce {loss}, {time} sec/step, complete 50.00%\n",
        "ce {loss} ({time}% computing time, 38.9% padding)\n",
    ],
)
@pytest.mark.parametrize("write", [print, log])
def test_a_time_in_a_log_is_no_change_and_hides_none(text, write):
    old, again, new, changed = (
        text.format(loss=loss, time=time)
        for loss, time in [(0.5, 1.25), (0.5, 1.5), (0.5, 2.75), (0.6, 2.75)]
    )
    report = compare(write, old, new)
    assert report.verdict == "unknown", report
    assert compare(write, old, new, ignore=advised(report)).verdict == "same"
    assert compare(write, old, changed, ignore=advised(report)).verdict == "changes"
    assert compare(write, old, new, again=again).verdict == "same"
    assert compare(write, old, changed, again=again).verdict == "changes"


def test_a_local_version_in_a_file_is_no_result(monkeypatch):
    def run(version):
        monkeypatch.setattr(np, "__version__", version)
        log(json.dumps({"numpy": version}))

    assert compare(run, "2.1.0+cu121", "2.2.0.dev0").verdict == "same"


@pytest.mark.parametrize(
    "text",
    [
        '{"password": "correct horse battery"}',
        '{"secret_key": "horse"}',
        "AWS_SECRET_ACCESS_KEY=horse",
        "password:horse",
        "token: 'correct horse'",
        "python train.py --password horse",
    ],
)
def test_a_secret_made_of_ordinary_words_is_not_stored(text):
    assert compare(log, text.replace("horse", "mule"), text).verdict == "changes"
    assert b"horse" not in gzip.decompress(Path("a").read_bytes())


def test_the_advice_for_a_short_label_leaves_other_words_alone():
    patterns = advised(compare(print, "time (s): 1.2\ncats", "time (s): 1.4\ncats"))
    assert compare(print, "a cat", "a cats", ignore=patterns).verdict == "changes"


def test_a_repeated_key_hides_no_value():
    assert compare(log, '{"a": 1, "a": 2}', '{"a": 3, "a": 2}').verdict == "changes"


def test_every_array_of_a_file_counts():
    def run(value):
        with open("y.npy", "wb") as file:
            np.save(file, np.ones(3))
            np.save(file, np.full(3, value))

    assert [compare(run, 1.0, new).verdict for new in (1.0, 2.0)] == ["same", "changes"]


def test_a_file_that_is_tried_for_appending_and_then_rewritten_counts_whole():
    def run(value):
        open("score", "a").close()
        Path("score").write_text(value)

    Path("score").write_text("0.1")
    assert compare(run, "0.5", "0.6").verdict == "changes"


def test_an_unreadable_file_that_differs_in_every_run_may_hide_a_change():
    def run(case):
        Path("y.pkl").write_bytes(pickle.dumps({"time": case[0], "score": case[1]}))

    cases = {"old": (1, 0.5), "again": (2, 0.5), "new": (3, 0.9)}
    report = compare(run, **cases)
    assert report.verdict == "unknown"
    assert compare(run, **cases, ignore=advised(report)).verdict == "same"


def test_a_folder_that_a_helper_module_enters_is_searched(tmp_path):
    helper = types.ModuleType("helper")
    exec("import os\ndef enter(folder): os.chdir(folder)", vars(helper))

    def run(value):
        helper.enter(tmp_path)
        Path("score").write_text(value)
        helper.enter("work")

    assert compare(run, "1", "2").verdict == "changes"


def mapped(path, value):
    if not path.exists():
        np.full(1, value).tofile(path)
    return np.array(np.memmap(path, float))  # It opens the file for writing too.


def touched(path, value):
    path.touch()
    if not path.stat().st_size:
        path.write_text(str(value))
    return path.read_text()


def by_another_program(path, value):
    if not path.exists():
        subprocess.run(f"echo {value} > {path}", shell=True, check=True)
    return path.read_text()


def tried_first(path, value):
    try:
        return path.read_bytes()
    except FileNotFoundError:
        subprocess.run(f"printf {value} > {path}", shell=True, check=True)
        return str(value).encode()


def in_sqlite(path, value):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(f"create table if not exists t as select {value}")
        return database.execute("select * from t").fetchall()


def in_hdf5(path, value):
    with h5py.File(path, "r" if path.exists() else "w") as file:
        return file.require_dataset("y", (), float, data=value)[()]


def in_safetensors(path, value):
    if not path.exists():
        safetensors.numpy.save_file({"y": np.full(1, value)}, path)
    return safetensors.numpy.load_file(path)


@pytest.mark.parametrize(
    "cached", [mapped, touched, by_another_program, tried_first, in_sqlite, in_hdf5, in_safetensors]
)
def test_a_cache_is_noticed_however_it_is_written_and_opened(tmp_path, cached):
    report = compare(lambda value: cached(tmp_path / "cache", value), 1.0, 2.0)
    assert report.verdict == "unknown"
    assert "read cache, which an earlier run wrote" in report.doubts[0]

    def afresh(value):
        (tmp_path / "cache").unlink()
        return cached(tmp_path / "cache", value)

    assert compare(afresh, 1.0, 1.0).verdict == "same"
    if cached is not touched:  # Neither run writes it now.
        assert compare(lambda value: cached(tmp_path / "cache", value), 1, 1).verdict == "same"


def test_a_file_that_is_only_looked_for_to_replace_it_is_no_cache():
    def run(_):
        if Path("y.npy").exists():
            Path("y.npy").unlink()
        np.save("y.npy", np.ones(3))

    assert compare(run, 1, 1).verdict == "same"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((50000, 0.5), (50001, 0.5)),
        (["a", "b"], ["a", "b", "c"]),
        ([["a"], [], []], [["a"], []]),
        ({"n": 1, "boxes": []}, {"n": 1, "boxes": [[1, 2]]}),
        ([None, None], [None]),
        ([KeyError("x")], [ValueError("x")]),
        (np.array([["a", "b"]]), np.array([["a"], ["b"]])),
        (np.array([5], "m8[ns]"), np.array([5], "m8[ps]")),
    ],
)
def test_a_kept_container_that_differs_is_a_change(old, new):
    assert compare(lambda value: value, old, new).verdict == "changes"
    assert compare(lambda value: value, old, old).verdict == "same"


def test_the_order_and_the_repeated_labels_of_a_tables_rows_count():
    def run(case):
        return pandas.DataFrame({"score": case[0]}, index=case[1])

    old = [1.0, 2.0, 3.0], [0, 0, 1]
    assert compare(run, old, old).verdict == "same"
    assert compare(run, old, ([9.0, 2.0, 3.0], [0, 0, 1])).verdict == "changes"
    assert compare(run, old, ([3.0, 1.0, 2.0], [1, 0, 0])).verdict == "changes"
