import asyncio
import dataclasses
import pickle
import subprocess
import sys
import threading

import pytest

from behavior_versions import ConfigError, Setting
from tests.support.shared import ROOT
from tests.support.tokenizer import Tokenizer


@pytest.fixture
def setting(monkeypatch):
    monkeypatch.delenv("TOK_BEHAVIOR", raising=False)
    return Setting(Tokenizer, "TOK_BEHAVIOR")


def test_each_version_turns_on_its_flags():
    flags = [(b.lowercase_first, b.split_digits) for b in map(Tokenizer.at, (1, 2, 3))]
    assert flags == [(False, False), (True, False), (True, True)]


def test_a_behavior_is_frozen_hashable_and_survives_text_and_pickle():
    behavior = Tokenizer.at(3, lowercase_first=False, split_digits=True)
    assert str(behavior) == "tok:3,lowercase_first=false"
    assert {behavior} == {Tokenizer.parse(str(behavior)), pickle.loads(pickle.dumps(behavior))}
    assert behavior != Tokenizer.at(3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        behavior.split_digits = False


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("4", "unknown behavior version"),
        ("latest", "pins nothing"),
        ("tik:1", "unknown history"),
        ("1,split_digit=true", 'Did you mean "split_digits"'),
        ("1,split_digits=1", "no boolean"),
        ("1,split_digits=true,split_digits=true", "given twice"),
        ("1,split_digits=true,digits_apart=false", "disagree"),
    ],
)
def test_bad_text_is_refused(text, problem):
    with pytest.raises(ConfigError, match=problem):
        Tokenizer.parse(text)


@pytest.mark.parametrize("version", [True, 1.0, None, [1]])
def test_what_only_looks_like_a_version_is_refused(version):
    with pytest.raises(ConfigError, match="no behavior version"):
        Tokenizer.at(version)


def test_scope_wins_over_process_over_environment_over_the_oldest(setting, monkeypatch):
    assert setting.choice() == (Tokenizer.at(1), False)
    monkeypatch.setenv("TOK_BEHAVIOR", "2")
    assert setting.choice() == (Tokenizer.at(2), True)
    setting.set(3)
    with setting.scope(1), setting.scope(split_digits=True):
        assert str(setting.current()) == "tok:1,split_digits=true"
    assert str(setting.current()) == "tok:3"


def test_a_scope_ends_with_an_exception_and_decorates_plain_functions_only(setting):
    with pytest.raises(KeyError), setting.scope(3):
        raise KeyError
    assert setting.current().version == 1
    assert setting.scope(2)(setting.current)().version == 2
    with pytest.raises(TypeError, match="plain functions"):
        setting.scope(2)(asyncio.sleep)


def test_threads_that_share_a_scope_object_do_not_share_its_state(setting):
    scope, barrier, seen = setting.scope(split_digits=True), threading.Barrier(2), {}

    def work(version):
        with setting.scope(version), scope:
            barrier.wait(10)
            seen[version] = str(setting.current())
            barrier.wait(10)

    threads = [threading.Thread(target=work, args=(version,)) for version in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {1: "tok:1,split_digits=true", 2: "tok:2,split_digits=true"}


def test_interleaved_tasks_keep_their_own_scopes(setting):
    async def work(version):
        with setting.scope(version):
            await asyncio.sleep(0)
            return setting.current().version

    async def main():
        return await asyncio.gather(work(3), work(1), work(2))

    assert asyncio.run(main()) == [3, 1, 2]


def test_a_toolkit_reads_its_own_table(setting):
    config = {"tool": {"tok": {"behavior_version": 2}, "rfpad": {"behavior_version": 5}}}
    assert setting.configure(config) == setting.current() == Tokenizer.at(2)
    assert setting.configure({"text": {"behavior_version": 3}}, table="text").version == 3


@pytest.mark.slow
def test_mypy_sees_flags_as_frozen_boolean_attributes(tmp_path):
    script = tmp_path / "use.py"
    script.write_text(
        (ROOT / "tests/support/tokenizer.py").read_text()
        + "from behavior_versions import Setting\n"
        "now = Setting(Tokenizer, 'TOK').current()\n"
        "reveal_type(now.split_digits)\nnow.split_digit\nnow.split_digits = True\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(script)]
    command += ["--cache-dir", tmp_path]  # Another worker may be writing to the checkout's.
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert 'bool"' in output
    assert 'has no attribute "split_digit"' in output
    assert "read-only" in output
    assert "Found 2 errors" in output
