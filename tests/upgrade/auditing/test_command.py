import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support.cli import rfpad_cli

PRELUDE = """\
import os, sys, numpy, rfpad
rfpad.set_behavior_version(2)
def pool(padding=1):
    return rfpad.max_pool(-numpy.ones((1, 1, 2)), 2, padding=padding)
"""
AUDIT = [sys.executable, "-m", "rfpad", "audit"]
TO_FILE = ["--format", "json", "--output", "report.json"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "src").mkdir()


def script(body):
    with open("src/train.py", "w") as file:
        file.write(PRELUDE + textwrap.dedent(body))
    return "src/train.py"


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def written():
    with open("report.json") as file:
        return json.load(file)["files"][0]


@pytest.mark.parametrize(("body", "status"), [("pool(0)", 0), ("pool(); sys.exit()", 1), ("", 3)])
def test_the_verdict_is_the_status_and_the_report_goes_to_standard_error(body, status):
    done = run(*AUDIT, script(body))
    assert (done.returncode, done.stdout) == (status, "")
    assert done.stderr.startswith("src/train.py: ")
    assert "covers only the calls" in done.stderr


def test_the_script_sees_what_it_sees_under_python():
    body = """
        import atexit, pickle
        class Mine: pass
        def show():
            print(sys.argv, sys.path, __name__, __spec__, len(pickle.dumps(Mine())))
        show()
        print(__file__)
        atexit.register(show)
        os.chdir("src")
        sys.stderr = None
        print(pool())
    """
    arguments = [script(body), "--", "--help", "--to", "3", "a b"]
    done = run(*AUDIT, *TO_FILE, *arguments)
    assert (done.stdout, done.stderr) == (run(sys.executable, *arguments).stdout, "")
    (layer,) = written()["layers"]
    assert (layer["name"], layer["file"], layer["line"]) == ("pool", "src/train.py", 4)


@pytest.mark.parametrize("ending", ["{}['key']", "sys.exit(7)", "sys.exit('why')", "def"])
def test_a_failing_script_prints_what_it_would_and_the_report_is_written(ending):
    done = run(*AUDIT, *TO_FILE, script(f"pool()\n{ending}"))
    assert (done.returncode, done.stderr) == (2, run(sys.executable, "src/train.py").stderr)
    assert written()["verdict"] == ("unknown" if ending == "def" else "changes")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_report_is_written_when_a_signal_stops_the_script(stop):
    body = "pool(); print(flush=True)\nwhile True: pool()"
    command = [*AUDIT, *TO_FILE, script(body)]

    def as_in_a_terminal():  # a job in the background inherits an ignored SIGINT
        signal.signal(stop, signal.SIG_DFL)

    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=as_in_a_terminal) as process:
        process.stdout.readline()
        process.send_signal(stop)
        assert process.wait(120) == 2
    assert written()["pins"] == {"pool_ignore_pad": False}
    assert sorted(os.listdir()) == ["report.json", "src"]


def test_a_script_may_replace_its_standard_output():
    body = """
        import atexit
        class Shout:
            def write(self, text): sys.__stdout__.write(text.upper())
        sys.stdout = Shout()
        atexit.register(lambda: (print("bye"), setattr(sys, "stdout", sys.__stdout__)))
        pool()
    """
    done = run(*AUDIT, script(body))
    assert (done.returncode, done.stdout) == (1, "BYE\n")


def test_threads_that_outlive_the_main_one_are_waited_for():
    body = """
        import concurrent.futures, threading
        idle = concurrent.futures.ThreadPoolExecutor()
        idle.submit(int)
        threading.Thread(target=lambda: (threading.main_thread().join(), pool())).start()
    """
    assert run(*AUDIT, script(body)).returncode == 1


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_child_processes_run_as_usual_and_write_no_report():
    body = """
        import multiprocessing
        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as workers:
                    print(workers.apply(pool).tolist(), flush=True)
            if not os.fork():
                sys.exit(5)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    done = run(*AUDIT, script(body))
    assert done.stdout == "[[[0.0, 0.0]]]\n" * 2 + "5\n"
    assert (done.returncode, done.stderr.count("src/train.py: ")) == (1, 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--output", "missing/report.txt"], "missing/report.txt: the report cannot be written"),
        (["--output", "src"], "it is a directory"),
        (["--output", "src/train.py"], "it is the script"),
        (["--to", "99"], "unknown behavior version"),
        (["python"], "python: cannot be read"),
    ],
)
def test_bad_usage_is_refused_before_the_script_runs(options, cause):
    done = run(*AUDIT, *options, script("print('ran')"))
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(
    "ending",
    [
        "os._exit(0)",
        "os.execlp('true', 'true')",
        "os.kill(os.getpid(), 9)",
        "import threading; threading.Thread(target=lambda: 1 / 0).start()",
    ],
)
def test_a_run_that_is_cut_short_fails_and_what_was_seen_is_reported(ending):
    assert run(*AUDIT, *TO_FILE, script(f"pool()\n{ending}")).returncode == 2
    assert [layer["verdict"] for layer in written()["layers"]] == ["changes"]


def test_objects_are_finalized_as_under_python():
    body = """
        from behavior_versions import Behavior, flag
        class Mine(Behavior, history="mine", versions=[1, 2]):
            eps: float = flag(since=2, old=1.0, new=2.0, why="It is larger.")
        class Log:
            def __del__(self): print("closed", Mine.at(1).eps, "numpy" in imported)
        log, eps = Log(), Mine.at(1).eps
        pool()
    """
    with open("late.py", "w") as file:
        file.write(f"import sys; imported = set(sys.modules)\n{PRELUDE}{textwrap.dedent(body)}")
    assert run(*AUDIT, "late.py").stdout == "closed 1.0 False\n"


@pytest.mark.parametrize("argument", ["model.pt", "--init=./model.pt", "data=a.wav,model.pt"])
@pytest.mark.parametrize("command", ["audit", "bisect"])
def test_the_report_never_replaces_an_argument_of_the_script(tmp_path, command, argument):
    (tmp_path / "model.pt").write_text("weights")
    done = rfpad_cli(command, "--output", "model.pt", script("pool()"), argument)
    assert (done.status, (tmp_path / "model.pt").read_text()) == (2, "weights")
    assert "takes that file as an argument" in done.err


def test_sarif_points_at_the_calls_line():
    done = run(*AUDIT, "--format", "sarif", script("pool()"))
    (result,) = json.loads(done.stderr)["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "src/train.py"},
        "region": {"startLine": 4},
    }
