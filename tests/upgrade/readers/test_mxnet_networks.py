import json

import rfpad
from tests.support.shared import shared


def test_only_the_labelled_pools_of_real_symbol_files_change():
    truth = json.loads(shared("truth/mxnet.json").read_text())
    assert truth
    for name, pools in truth.items():
        path = shared(f"samples/mxnet/{name}")
        nodes = json.loads(path.read_text())["nodes"]
        convs = [node["name"] for node in nodes if node["op"] == "Convolution"]
        expected = {**dict.fromkeys(convs, "unchanged"), **pools}
        report = rfpad.check(path)
        assert {layer.name: layer.verdict for layer in report.layers} == expected
        assert report.verdict == ("changes" if "changes" in pools.values() else "unchanged")
