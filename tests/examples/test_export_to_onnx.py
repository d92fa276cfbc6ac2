"""Pretrained models, exported once, give real inputs their results alone in ONNX Runtime."""

import importlib

import pytest

from tests.support.shared import ROOT, unavailable

pytestmark = pytest.mark.survey


@pytest.mark.parametrize("name", ["wav2vec2", "resnet"])
def test_no_batch_size_changes_an_answer(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("export_to_onnx")
    if name == "wav2vec2" and not example.SPEECH.exists():
        unavailable("Debian's pocketsphinx-testdata is not installed")
    try:
        _, errors, changes = zip(*getattr(example, name)(), strict=True)
    except OSError as error:
        unavailable(f"the model cannot be downloaded: {error}")
    # wav2vec2 turns a change in its input's last bit into 2e-5 of its logits.
    assert max(errors) < {"wav2vec2": 2e-4, "resnet": 1e-5}[name]
    assert changes == (0, 0, 0)
