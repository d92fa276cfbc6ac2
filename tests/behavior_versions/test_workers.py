"""Each test runs a script that prints the behavior of the processes that it starts."""

import multiprocessing
import os
import subprocess
import sys

import pytest

from behavior_versions import Setting
from tests.support.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

TOOLKIT = """
from behavior_versions import Behavior, Setting, flag
class Tk(Behavior, history="tk", versions=[1, 2, 3]):
    gain: float = flag(since=2, old=1.0, new=2.0, why="Why.")
S = Setting(Tk, "TK_BEHAVIOR")
def show():
    print(*S.choice(), flush=True)
"""
HEAD = """
import multiprocessing, os, subprocess, sys
from tk import S, show
def worker():
    process = multiprocessing.get_context(sys.argv[1]).Process(target=show)
    process.start()
    process.join()
def program(**variables):
    subprocess.run([sys.executable, "-c", "import tk; tk.show()"], env=os.environ | variables)
"""


@pytest.fixture
def run(tmp_path):
    def run(main, method="", top_level=""):
        (tmp_path / "tk.py").write_text(TOOLKIT)
        body = "".join(f"    {line}\n" for line in main)
        (tmp_path / "main.py").write_text(f"{HEAD}{top_level}\nif __name__ == '__main__':\n{body}")
        command = [sys.executable, "main.py", method]
        return subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()

    return run


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_worker_runs_at_the_behavior_in_force_when_it_starts(run, method):
    steps = {
        "S.set(3, gain=0.5); worker()": "tk:3,gain=0.5 True",  # this starts the forkserver
        "S.configure({'behavior_version': 2}); worker()": "tk:2 True",
        "with S.scope(gain=4.0): worker()": "tk:2,gain=4.0 True",
        "with S.override(1): S.set(3); worker()": "tk:1 True",
        "S.configure({'gain': 3.0}); worker()": "tk:1,gain=3.0 False",
        "S.reset(); worker()": "tk:1 False",
    }
    assert run(steps, method) == list(steps.values())


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_importing_the_script_again_does_not_bring_back_an_earlier_choice(run, method):
    assert run(["S.set(3); worker()"], method, top_level="S.set(2)") == ["tk:3 True"]


def test_a_subprocess_inherits_the_behavior_unless_it_is_given_another(run):
    steps = {
        "S.set(3); program()": "tk:3 True",
        "program(TK_BEHAVIOR='2')": "tk:2 True",
        "with S.override(1): S.set(2); program()": "tk:1 True",
        "program()": "tk:3 True",
        "S.reset(); program()": "tk:1 False",
    }
    assert run(steps) == list(steps.values())


def test_set_leaves_the_users_variable_and_other_settings_alone(monkeypatch):
    monkeypatch.delenv("TOK_BEHAVIOR", raising=False)
    first = Setting(Tokenizer, "TOK_BEHAVIOR")
    first.set(3)
    assert "TOK_BEHAVIOR" not in os.environ
    assert Setting(Tokenizer, "TOK_BEHAVIOR").choice() == (Tokenizer.at(1), False)
    first.reset()


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_worker_that_a_pool_replaces_stays_in_the_pools_scope(run, method):
    main = [
        "S.set(2); context = multiprocessing.get_context(sys.argv[1])",
        "with S.scope(3), context.Pool(1, maxtasksperchild=1) as pool:",
        "    pool.apply(show); pool.apply(show)",
        "with context.Pool(1) as pool: pool.apply(show)",
    ]
    assert run(main, method) == ["tk:3 True", "tk:3 True", "tk:2 True"]


def test_a_worker_that_an_executor_replaces_stays_in_the_executors_scope(run):
    main = [
        "from concurrent.futures import ProcessPoolExecutor",
        "with S.scope(3), ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:",
        "    [call.result() for call in [pool.submit(show), pool.submit(show)]]",
    ]
    assert run(main) == ["tk:3 True", "tk:3 True"]
