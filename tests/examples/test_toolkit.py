"""examples/toolkit through its four releases, as its maintainer and one of its users live them."""

import importlib
import re
import runpy
import shlex
import sys
import warnings

import numpy as np
import pytest
import torch

from behavior_versions import ConfigError, DeprecatedVersionWarning
from behavior_versions.testing import assert_frozen
from rfpad import histories
from tests.support.cli import rfpad_cli
from tests.support.shared import ROOT

TOOLKIT = ROOT / "examples" / "toolkit"
FOLDERS = {number: TOOLKIT / "earlier" / f"{number}.0" for number in (1, 2, 3)} | {4: TOOLKIT}
AUDIO = np.concatenate([np.sin(np.arange(32)), np.zeros(32)])


def scores_by_definition(floor):
    frames = np.stack([AUDIO[start : start + 16] for start in range(0, 49, 8)])
    features = np.log(np.maximum(abs(np.fft.rfft(frames)) ** 2, floor)).mean(0)
    return pytest.approx(np.linspace(-0.2, 0.1, 18).reshape(2, 9) @ features, abs=1e-3)


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Import a release in the place of the one before."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(histories, "_imported", set())

    def uninstall():
        if toolkit := sys.modules.pop("tinyspeech", None):
            toolkit.SETTING.reset()

    def run(number):
        uninstall()
        monkeypatch.syspath_prepend(FOLDERS[number])
        return importlib.import_module("tinyspeech")

    yield run
    uninstall()


@pytest.fixture
def predict(install, tmp_path, monkeypatch, capsys):
    """Save a config and a checkpoint with release 1. Return a run of the user's script on them."""

    def run(script=TOOLKIT / "predict.py"):
        monkeypatch.setattr(sys, "argv", [str(script), "my model.toml", "model.pt"])
        runpy.run_path(str(script), run_name="__main__")
        return [float(word) for word in capsys.readouterr().out.split()]

    (tmp_path / "my model.toml").write_text("[model.options]\ncompat = 1\n")
    install(1)
    run(FOLDERS[1] / "save.py")
    return run


def follow(message):
    _, *arguments = shlex.split(re.search(r"`(rfpad migrate .*?)`", str(message))[1])
    assert rfpad_cli(*arguments).status == 0


def test_a_first_release_model_keeps_its_numbers_after_the_command_that_the_warning_names(
    install, predict
):
    first = predict()
    assert first == scores_by_definition(floor=1e-5)
    assert first != scores_by_definition(floor=1e-6)
    with warnings.catch_warnings(action="error"):
        install(2)
        assert predict() == first
    install(3)
    with pytest.warns(DeprecatedVersionWarning) as seen:
        assert predict() == first
    (warning,) = seen
    follow(warning.message)
    with warnings.catch_warnings(action="error"):
        assert install(4).Speech.retired == (1,)
        assert predict() == first


def test_a_user_who_skipped_the_warning_is_stopped_and_told_the_same_command(install, predict):
    first = predict()
    install(4)
    with pytest.raises(ConfigError, match="tinyspeech:1 is retired") as refusal:
        predict()
    follow(refusal.value)
    with warnings.catch_warnings(action="error"):
        assert predict() == first


def test_an_old_checkpoint_keeps_its_numbers_beside_a_new_model(install, predict):
    toolkit = install(4)
    toolkit.SETTING.set(4)
    old, new = toolkit.Classifier().eval(), toolkit.Classifier().eval()
    with pytest.warns(UserWarning, match="tinyspeech:"):
        old.load_state_dict(torch.load("model.pt"))
    new.output.load_state_dict(old.output.state_dict())
    audio = torch.tensor(AUDIO, dtype=torch.float32)
    assert old(audio).tolist() == scores_by_definition(floor=1e-5)
    assert new(audio).tolist() == scores_by_definition(floor=1e-7)


def test_each_release_keeps_the_versions_that_the_one_before_froze(install):
    def run():
        torch.manual_seed(0)
        return toolkit.Classifier()(torch.tensor(AUDIO, dtype=torch.float32))

    for number in FOLDERS:
        toolkit = install(number)
        assert_frozen(toolkit.SETTING, run, "frozen.json", update=True)
    with pytest.raises(AssertionError, match="tinyspeech:2: the result moves by 1%"):
        assert_frozen(toolkit.SETTING, lambda: 1.01 * run(), "frozen.json")
