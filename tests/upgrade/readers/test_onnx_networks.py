import json
from pathlib import Path

import onnx
import pytest

import rfpad
from tests.support.shared import shared

NETWORKS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [(2, 5), ("aidge:0.7", "aidge:0.10")])
def test_only_the_labelled_pools_of_nine_real_networks_change(old, new):
    truth = json.loads(shared("truth/onnx_light.json").read_text())
    assert [path.name for path in NETWORKS] == sorted(truth)
    for path in NETWORKS:
        report = rfpad.check(path, old, new)
        convs = [node.name for node in onnx.load(path).graph.node if node.op_type == "Conv"]
        expected = {**dict.fromkeys(convs, "unchanged"), **truth[path.name]}
        assert {layer.name: layer.verdict for layer in report.layers} == expected
        assert report.verdict == ("changes" if "changes" in expected.values() else "unchanged")
