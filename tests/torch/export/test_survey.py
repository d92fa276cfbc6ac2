"""Each architecture of the survey gets its results alone from `with_lengths`, or is refused.

`python -m tests.survey --export` adds `torch.export` to this, and takes some minutes.
"""

import re

import pytest

from tests.survey import ARCHITECTURES, through_export

pytestmark = pytest.mark.survey

BRANCH, NUMBER, DATA = "branches on a size", "as a Python number", "tensor's value|on the data"
REFUSED = {
    **dict.fromkeys(["SEW", "SEWD", "Bit", "MobileNetV1", "FocalNet", "Swin", "Swinv2"], BRANCH),
    **dict.fromkeys(["ViT", "Dinov2", "CLIPVision"], BRANCH),
    **dict.fromkeys(["Encodec", "MobileNetV2", "MobileViT", "Beit", "Funnel", "Rwkv"], NUMBER),
    **dict.fromkeys(["Mimi", "Vits", "FastSpeech2Conformer", "Longformer"], DATA),
    "FNet": "no rule",
    "Mamba": "strides",
}
EXPORTED = ["Wav2Vec2", "ResNet", "Bert"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_is_right_or_refused_with_its_line(name):
    outcome = through_export(ARCHITECTURES[name], eagerly=name not in EXPORTED)
    assert outcome.wrong == []
    if name in REFUSED:
        assert re.search(rf"module '.+ at .+\.py:\d+.+({REFUSED[name]})", outcome.refused)
    else:
        assert outcome.refused == ""
