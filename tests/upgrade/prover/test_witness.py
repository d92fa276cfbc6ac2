import json

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rfpad.core.layer import describe
from rfpad.core.source import FoundLayer, Inputs, Source
from rfpad.settings import SETTING
from rfpad.upgrade.checker import report_on
from tests.support.moves import random_move


def report_of(layer, inputs, old, new, origin="config"):
    source = Source("model", (FoundLayer("layer", layer.op, layer, inputs),), origin)
    return report_on(source, SETTING.resolve(old), SETTING.resolve(new))


@settings(max_examples=150)
@given(seed=st.integers(0, 2**32))
def test_a_witness_gives_its_two_outputs_on_an_input_that_the_layer_can_get(backend, seed):
    move = random_move(seed)
    assume(move.compare().difference)
    report = report_of(move.layer, move.inputs, move.old, move.new, move.origin)
    witness = json.loads(json.dumps(report.layers[0].witness, allow_nan=False))
    results = []
    for side, behavior in (("from", move.old), ("to", move.new)):
        arguments = witness["args"] | witness.get(f"{side}_args", {})
        y, out_lengths = backend.run(witness["op"], **arguments, behavior=str(behavior))
        expected = np.array(witness[side], float).reshape(y.shape)
        np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-5)
        results.append((witness[side], y.shape, out_lengths))
    assert results[0] != results[1]

    x = np.array(witness["args"]["x"])
    assert all(size in (None, n) for size, n in zip(move.inputs.sizes, x.shape[2:], strict=True))
    assert x.min() >= 0 or not move.inputs.nonnegative
    assert np.size(witness["args"].get("lengths", [[]])[0]) <= move.inputs.ragged
    assert "To keep today's outputs" in str(report)


def test_a_huge_input_is_shown_by_a_smaller_one_and_the_reason_says_so():
    layer = describe("conv", 2, kernel=3, stride=2, padding="same")
    (found,) = report_of(layer, Inputs((10**6, 10**6)), 4, 5).layers
    assert np.shape(found.witness["args"]["x"]) == (1, 1, 4, 4)
    assert "smaller input" in found.reason


def test_aidges_importer_shows_in_the_witnesss_own_arguments():
    layer = describe("avg_pool", 2, kernel=3, stride=1, padding=1)
    witness = report_of(layer, Inputs((4, 4)), "aidge:0.8", "aidge:0.9", "onnx").layers[0].witness
    assert witness["from_args"] == {"count_include_pad": True}
    assert witness["to_args"] == {"count_include_pad": False}
