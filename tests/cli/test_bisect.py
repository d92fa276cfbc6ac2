import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.support.cli import rfpad_cli
from tests.support.shared import shared

TOOLKIT = """\
import os, sys, time
from behavior_versions import Behavior, Setting, flag

class Toolkit(Behavior, history="mytk", versions=[1, 2, 3]):
    gain: float = flag(since=2, old=1.0, new=1.5, why="It is louder.")
    a: bool = flag(since=2, off="Off.", on="On.", why="It is better.")
    b: bool = flag(since=3, off="Off.", on="On.", why="It is better.")

SETTING = Setting(Toolkit, "MYTK_BEHAVIOR")
SETTING.set(1)
now = SETTING.current()
"""

POOLING = """\
import numpy as np, rfpad
with rfpad.behavior(2):
    print(rfpad.max_pool(-np.ones((1, 1, 2)), 2, padding=1{}))
"""


@pytest.fixture
def bisect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(code, *options, toolkit=TOOLKIT):
        (tmp_path / "run.py").write_text(toolkit + code)
        return rfpad_cli("bisect", "--format", "json", *options, tmp_path / "run.py")

    return run


def names(report):
    return [flag["name"] for flag in report["flags"]]


def test_a_toolkit_that_the_script_defines_is_bisected_by_what_it_prints(bisect):
    outcome = bisect("print('level', 2 * now.gain)", "--to", "mytk:3")
    report = outcome.json
    assert (outcome.status, report["from"], report["to"]) == (1, "mytk:1", "mytk:3")
    assert (names(report), report["flags"][0]["moves"]) == (["gain"], 0.5)
    assert (report["pins"], report["verified"]) == ({"gain": 1.0}, True)
    assert outcome.err.count("run ") == report["runs"]


def test_flags_that_matter_only_together_need_one_pin(bisect):
    report = bisect("print(now.a and now.b)").json
    assert (names(report), len(report["pins"])) == (["a", "b"], 1)


def test_from_replaces_the_scripts_own_version(bisect):
    outcome = bisect("print(now.gain)", "--from", "2")
    assert (outcome.status, outcome.json["verdict"], outcome.json["runs"]) == (0, "same", 4)


def test_a_model_is_compared_to_its_last_bit_and_its_module_is_named(bisect):
    code = """
import torch
model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.LayerNorm(3, eps=1e-6 * now.gain))
model(torch.tensor([-9.0, 0, 9]))
print(time.time())
"""
    (flag,) = bisect(code).json["flags"]
    assert (flag["name"], flag["module"]) == ("gain", "1")
    assert 0 < flag["moves"] < 1e-6


@pytest.mark.parametrize("fail", ["raise ValueError('no b')", "os._exit(9)"])
def test_a_failure_under_a_mixture_is_a_finding(bisect, fail):
    outcome = bisect(f"print(1)\nif now.b: {fail}")
    assert (outcome.status, outcome.json["pins"]) == (1, {"b": False})
    assert outcome.json["flags"][0]["failure"].startswith(("raised ValueError: no b", "quit with"))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("print('level', now.gain + time.time())", "nothing to compare"),
        (
            "os.path.exists('c') or open('c', 'w').write(str(now.gain))\nprint(open('c').read())",
            "read c, which an earlier run wrote",
        ),
        ("import pickle; pickle.dump(now.gain, open('y', 'wb'))", "rfpad cannot read it"),
        ("import subprocess; subprocess.run([sys.executable, '-Ic', '']); print(now.a * 0)", "-I"),
        ("now.gain", "prints nothing"),
        ("print(Toolkit.at(1).gain)", "fixed at mytk:1"),
    ],
)
def test_what_cannot_be_measured_is_unknown(bisect, code, words):
    outcome = bisect(code)
    assert (outcome.status, outcome.json["verdict"]) == (3, "unknown")
    assert words in " ".join(outcome.json["doubts"])


def test_words_that_differ_between_two_old_runs_are_skipped_and_listed(bisect):
    report = bisect("print('loss', now.gain, 'at', time.time_ns())").json
    assert (report["pins"], report["verified"]) == ({"gain": 1.0}, True)
    assert report["skipped"][0].endswith("in line 1 of the standard output")


def test_a_result_in_a_file_counts_unless_it_is_ignored(bisect):
    code = "open('out.txt', 'w').write(str(now.gain)); print('at', now)"
    assert bisect(code).json["flags"][0]["module"] == "line 1 of the file out.txt"
    options = "--ignore", "*.txt", "--ignore", "mytk:.*"
    assert "nothing to compare" in bisect(code, *options).json["doubts"][0]
    assert bisect(f"{code}; print('done')", *options).status == 0


@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_a_worker_that_sets_its_own_version_is_steered(bisect, start):
    code = f"""
import multiprocessing
def work(): return SETTING.set(1).gain
if __name__ == "__main__":
    with multiprocessing.get_context({start!r}).Pool(1) as pool: print(pool.apply(work))
"""
    report = bisect(code, "--to", "2").json
    assert (report["pins"], report["doubts"]) == ({"gain": 1.0}, [])


def test_the_command_and_the_library_agree_on_the_move_and_its_size(bisect):
    code = "SETTING.set(1, gain=3.0)\ndef run(): return [4.0, SETTING.current().gain]\n"
    report = bisect(code + "print(run())", "--to", "2").json
    exec(TOOLKIT + code, names := {})
    result = names["SETTING"].bisect(names["run"], new=2)
    assert report["to"] == str(result.new) == "mytk:2"
    assert report["flags"][0]["moves"] == result.effects["gain"].moves == pytest.approx(1.5 / 5)


def test_a_script_that_no_behavior_reaches_is_unknown(bisect):
    assert bisect("print(1)", toolkit="").status == 3


def test_rfpads_own_scope_follows_the_search_and_a_fixed_argument_does_not(bisect):
    assert bisect(POOLING.format(""), toolkit="").json["pins"] == {"pool_ignore_pad": False}
    assert bisect(POOLING.format(", behavior=2"), toolkit="").status == 3
    assert bisect(POOLING.format(", behavior=5"), "--from", "2", toolkit="").status == 3


@pytest.mark.parametrize(
    ("code", "options", "words"),
    [
        ("1 / 0", [], "raised ZeroDivisionError"),
        ("now.a", ["--to", "mytk:9"], "has versions 1 to 3"),
        ("now.a", ["--to", "other:9"], 'unknown history "other"'),
        ("now.a", ["--from", "rfpad:1", "--to", "mytk:3"], "two histories"),
        (POOLING.format("") + "now.a", [], "--to mytk:latest"),
    ],
)
def test_bad_input_names_its_cause(bisect, code, options, words):
    outcome = bisect(code, *options)
    assert (outcome.status, outcome.out) == (2, "")
    assert words in outcome.err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_the_child_and_reports_what_was_found(tmp_path, stop):
    code = """
print(now.gain, now.b)
if (now.version, now.gain, now.b) == (3, 1.5, False):
    open("draft", "w").write(str(os.getpid()))
    os.rename("draft", "pid")
    time.sleep(600)
"""
    (tmp_path / "run.py").write_text(TOOLKIT + code)
    start = (
        "import signal as s, sys; s.signal(2, s.default_int_handler); from rfpad.cli import main"
    )
    command = [sys.executable, "-c", f"{start}; sys.exit(main())", "bisect", "--format", "json"]
    with subprocess.Popen([*command, "run.py"], cwd=tmp_path, stdout=subprocess.PIPE) as search:
        while search.poll() is None and not (tmp_path / "pid").exists():
            time.sleep(0.05)
        search.send_signal(stop)
        report = json.loads(search.stdout.read())
    assert (search.returncode, report["interrupted"], names(report)) == (2, True, ["b"])
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


@pytest.mark.survey
def test_the_pins_for_a_conformer_in_training_keep_its_output_in_the_real_returnn(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    script = shared("samples/returnn_conformer.py")
    report = rfpad_cli("bisect", "--to", 38, "--format", "json", script, 21, "train=true").json
    assert [flag["since"] for flag in report["flags"]] == [23, 23, 24, 29]
    assert report["flags"][-1]["module"] == "layers.0.conv_block.norm"
    assert report["runs"] <= 15

    def output(*arguments):
        command = [sys.executable, script, *arguments, "train=true", "out=y.npy"]
        subprocess.run(command, cwd=tmp_path, check=True)
        return np.load(tmp_path / "y.npy")

    pins = [f"{name}={value}" for name, value in report["pins"].items()]
    np.testing.assert_array_equal(output("38", *pins), output("21"))
