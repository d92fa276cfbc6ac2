import signal
import threading
import time

import pytest

from rfpad.runs import run_script
from tests.support.shared import ROOT

PROBE = """\
import builtins
def install(process, greeting):
    builtins.note = lambda value: process.send("note", [greeting, value])
    process.at_end(lambda: process.is_main and note("end"))
"""


@pytest.fixture
def run(tmp_path):
    def run(code):
        (tmp_path / "probe.py").write_text(PROBE)
        (script := tmp_path / "run.py").write_text(f"import os, subprocess, sys, threading\n{code}")
        return run_script(
            [str(script)], {"probe:install": "hi"}, tmp_path, first_on_path=[str(tmp_path)]
        )

    return run


def notes(done):
    return [message.data[1] for message in done.watch.messages("note")]


def test_a_probe_ends_after_the_threads_and_exit_handlers(run):
    done = run("""
import atexit
atexit.register(note, "handler")
threading.Timer(0.1, note, ["thread"]).start()
print(__name__, sys.path[0] == os.path.dirname(__file__))
""")
    assert (done.failure, done.watch.doubts) == (None, [])
    assert notes(done) == ["thread", "handler", "end"]
    assert done.stdout.read_text() == "__main__ True\n"


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        ("1 / 0", "raised ZeroDivisionError: division by zero"),
        ("sys.exit(4)", "exited with status 4"),
        ("os._exit(0)", "quit with status 0"),
        ("import posix; posix._exit(0)", "quit before its end"),
        ("os.execvp('true', ['true'])", "replaced itself"),
        ("os.kill(os.getpid(), 9)", "was ended by signal 9"),
        ("os.kill(os.getpid(), 15)", "was terminated"),
        (
            "threading.excepthook = id; threading.Thread(target=lambda: 1 / 0, name='t').start()",
            "had a thread (t) that raised ZeroDivisionError",
        ),
    ],
)
def test_a_run_that_is_cut_short_never_looks_whole(run, code, failure):
    assert run(code).failure.startswith(failure)


@pytest.mark.parametrize("output", ["shown", "untouched"])
def test_a_script_that_catches_the_signal_which_stops_it_is_not_whole(tmp_path, output):
    (script := tmp_path / "run.py").write_text("""
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
os.kill(os.getppid(), signal.SIGTERM)
time.sleep(60)
""")

    def say_when_the_signal_is_handled():  # Before that, it would end this process.
        while signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            time.sleep(0.01)
        (tmp_path / "handled").touch()

    threading.Thread(target=say_when_the_signal_is_handled, daemon=True).start()
    command = [str(script), str(tmp_path / "handled")]
    assert run_script(command, {}, tmp_path, output=output).failure == "was interrupted"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_has_the_probes(run, method):
    done = run(f"""
import multiprocessing
def work(value): note(value)
if __name__ == "__main__":
    with multiprocessing.get_context({method!r}).Pool(2) as pool: pool.map(work, [7])
""")
    assert (done.failure, done.watch.doubts, notes(done)) == (None, [], ["end", 7])


@pytest.mark.parametrize(
    "code",
    [
        "subprocess.run([sys.executable, '-c', 'note(7)'])",
        "subprocess.Popen([sys.executable, '-c', 'note(7)'], close_fds=False).wait()",
        "os.system(f'cd . && A=1 {sys.executable} -c \"note(7)\" | cat')",
        f"subprocess.run(['git', 'status'], cwd={str(ROOT)!r}); os.fork() or (note(7), os._exit(0))"
        "; os.wait()",
    ],
)
def test_a_python_subprocess_has_the_probes_and_a_tool_needs_none(run, code):
    done = run(code)
    assert (done.failure, done.watch.doubts, notes(done)) == (None, [], ["end", 7])


@pytest.mark.parametrize(
    "code",
    [
        "subprocess.run([sys.executable, '-I', '-c', ''])",
        "subprocess.run([sys.executable, '-c', ''], env={})",
        "os.system(f'{sys.executable} -c pass; PYTHONPATH=. {sys.executable} -c pass')",
        "subprocess.run([sys.executable, '-c', '1 / 0'])",
        "subprocess.run([sys.executable, '-c', 'import os; os.kill(os.getpid(), 9)'])",
        "import multiprocessing as m; m.get_context('fork').Process(target=lambda: 1 / 0).start()",
        "import multiprocessing as m\nif __name__ == '__main__':\n"
        "    del os.environ['PYTHONPATH']; m.get_context('spawn').Process(target=int).start()",
        "os.system(f'{sys.executable} -c 1; {sys.executable} -c 2; true');"
        "os.system(f'{sys.executable} -I -c 3')",
    ],
)
def test_python_that_runs_unseen_or_crashes_is_a_doubt(run, code):
    done = run(code)
    assert done.failure is None
    assert len(done.watch.doubts) == 1


def test_a_worker_handles_a_termination_that_does_not_interrupt_its_wait(run):
    done = run("""
import multiprocessing, signal, time
def work(ready, never):
    threading.Thread(target=time.sleep, args=[600]).start()  # it gets the signal instead
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    ready.release()
    never.acquire()
context = multiprocessing.get_context("fork")
ready = context.Semaphore(0)
worker = context.Process(target=work, args=[ready, context.Semaphore(0)])
worker.start()
ready.acquire()
time.sleep(0.2)
worker.terminate()
worker.kill()
""")
    assert [message.data for message in done.watch.messages("ended")] == [None, "was terminated"]
