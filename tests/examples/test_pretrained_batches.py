"""The examples that run pretrained models, on real speech and real photographs."""

import importlib

import pytest
import torch

from rfpad.torch import attach, batch_dependence, convert, lengths
from tests.support.shared import ROOT, unavailable

pytestmark = pytest.mark.survey


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def downloaded(module):
    try:
        return module.load()
    except OSError as error:
        unavailable(f"{module.MODEL} cannot be downloaded: {error}")


def speech(module, pattern):
    paths = sorted(module.SPEECH.glob(pattern))
    if not paths:
        unavailable("Debian's pocketsphinx-testdata is not installed")
    return [module.read(path) for path in paths]


def test_wav2vec2_gives_each_recording_of_a_batch_its_result_alone(example):
    module = example("wav2vec2_batches")
    recordings = speech(module, "cards/00[13].wav")
    model, processor = downloaded(module)
    x, mask = module.batch(processor, recordings)

    def run(size, **options):
        batches = [recordings[start : start + size] for start in range(0, 2, size)]
        return [y for each in batches for y in module.logits(model, processor, each, **options)]

    alone = run(1)
    assert max(module.errors(run(2), alone)) > 0.05
    report = batch_dependence(model, x, mask.sum(1), attention_mask=mask)
    assert report.module == "wav2vec2.feature_extractor.conv_layers.0.layer_norm"
    assert (report.first.kind, report.cause) == ("GroupNorm", "normalization")

    model = convert(model, behavior=5)
    with lengths(model, mask.sum(1)):
        report = batch_dependence(model, x, mask.sum(1), attention_mask=mask)
    assert (report.module, report.skipped) == (None, ())
    for size in (1, 2):
        batched = run(size, with_lengths=True)
        assert module.transcripts(processor, batched) == module.transcripts(processor, alone)

    # The last attention layer has scores above 10,000. In float32 they turn a change in the
    # input's last bit into 2e-5 of the logits, so from there on only float64 can show 1e-5.
    errors = {layer.module: layer.error for layer in report.layers}
    assert errors["wav2vec2.encoder.layers.10"] < 1e-5
    model.double()
    assert max(module.errors(run(2, with_lengths=True), run(1))) < 1e-10


def test_resnet_gives_each_photograph_of_a_batch_its_features_alone(example):
    module = example("resnet_batches")
    try:
        photographs = [each.reduce(2) for each in module.sample_photographs()]
    except ImportError:
        unavailable("scikit-image, which has the photographs, is not installed")
    model = downloaded(module)
    alone = torch.cat([module.features(model, module.batch([each])[0]) for each in photographs])
    x, n = module.batch(photographs)
    assert module.error(module.features(model, x), alone) > 0.1
    assert batch_dependence(model, x, n).cause == "padding"

    model = convert(model, behavior=5)
    with lengths(model, n):
        assert module.error(module.features(model, x), alone) < 1e-5
        assert batch_dependence(model, x, n).module is None


@pytest.mark.parametrize("blank", [0, 7])
def test_the_transcripts_are_right_with_no_attention_mask(example, blank):
    module = example("wav2vec2_batches")
    recordings = speech(module, "cards/00[1-4].wav")
    model, processor = downloaded(module)
    order = torch.arange(32)
    order[[0, blank]] = order[[blank, 0]]  # swaps the blank with another token
    model.lm_head.weight.data, model.lm_head.bias.data = (
        each[order] for each in (model.lm_head.weight, model.lm_head.bias)
    )

    def transcripts(logits):
        return processor.batch_decode(order[logits.argmax(-1)])

    x, mask = module.batch(processor, recordings)
    n = mask.sum(1)
    with torch.no_grad():
        alone = [transcripts(model(x[i : i + 1, : n[i]]).logits)[0] for i in range(4)]
        with lengths(model, n, fill=torch.eye(32)[blank]):
            assert transcripts(model(x).logits) == alone
    assert all(alone)


def test_the_pipeline_gives_the_same_transcripts_at_batch_sizes_1_and_4(example):
    from transformers import pipeline

    module = example("wav2vec2_batches")
    recordings = speech(module, "cards/00[2-5].wav")
    downloaded(module)
    recognize = pipeline("automatic-speech-recognition", module.MODEL)
    alone = recognize(list(recordings), batch_size=1)
    assert recognize(list(recordings), batch_size=4) != alone
    attach(recognize.model, "attention_mask")
    assert [recognize(list(recordings), batch_size=size) for size in (1, 4)] == [alone, alone]
