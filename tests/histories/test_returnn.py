import collections
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import rfpad
from rfpad.histories import NotModelledError, history_named
from tests.support.backends import Backend
from tests.support.returnn_frontend import FRAMEWORKS, OPS, random_call
from tests.support.shared import ROOT

CASES = int(os.environ.get("RFPAD_TESTS_RETURNN_CASES", 800))
RAMP = np.array([[[1.0, 2.0, 3.0, 4.0]]], np.float32)


@pytest.mark.survey
@pytest.mark.parametrize("history", FRAMEWORKS)
def test_the_history_gives_what_real_returnn_gives_on_random_calls(history, tmp_path):
    file = tmp_path / "results.pickle"
    command = [sys.executable, "-m", "tests.support.returnn_frontend", history, str(CASES), file]
    subprocess.run(command, cwd=ROOT, check=True)
    compared, refusals = collections.Counter(), []
    for seed, (expected, out_lengths) in pickle.loads(file.read_bytes()).items():
        op, x, lengths, own, version, pins = random_call(seed)
        lengths = np.transpose(list(lengths.values())) if lengths else None
        behavior = history_named(history).at(version, **pins)
        try:
            y, ours = Backend("numpy").run(op, x=x, lengths=lengths, behavior=behavior, **own)
        except NotModelledError as error:
            refusals.append(str(error))
            continue
        if history == "returnn-tf":  # its max pool writes the lowest float for -inf
            y = np.maximum(y, np.finfo(np.float32).min)
        np.testing.assert_allclose(y, expected, 1e-5, 1e-5, err_msg=f"seed {seed}", strict=True)
        assert (ours or []) == np.transpose(out_lengths).tolist(), f"seed {seed}"
        compared[op] += 1
    assert min(compared[op] for op in OPS) > CASES // 20, compared
    assert all("oneDNN" in reason for reason in refusals)


def test_a_strided_same_conv_on_torch_crops_up_to_version_23():
    call = {"weight": [[[1.0]]], "stride": 2, "padding": "same"}
    assert rfpad.conv(RAMP, **call, behavior="returnn-torch:23").tolist() == [[[2, 4]]]
    assert rfpad.conv(RAMP, **call, behavior="returnn-tf:23").tolist() == [[[1, 3]]]
    assert rfpad.conv(RAMP, **call, behavior="returnn-torch:24").tolist() == [[[1, 3]]]


def test_rf_use_mask_wins_over_the_key_of_one_function():
    for pins, mean in [
        ("", 1.5),
        (",rf_use_mask_pool=false", 2.5),
        (",rf_use_mask_conv=false", 1.5),
        (",rf_use_mask=true,rf_use_mask_pool=false", 1.5),
    ]:
        y, _ = rfpad.avg_pool(RAMP, 4, lengths=[3], behavior=f"returnn-torch:23{pins}")
        assert y.item() == mean


@pytest.mark.parametrize(
    ("op", "arguments", "behavior", "cause"),
    [
        ("conv", {"padding": "same", "dilation": 2}, "returnn-torch:24", "too little"),
        ("conv", {"padding": "causal"}, "returnn-tf:24", "does not model"),
        ("conv_transpose", {"padding": "same"}, "returnn-torch:22", "no transposed conv"),
        ("conv_transpose", {"padding": "same", "stride": 2}, "returnn-tf:24", "raises"),
    ],
)
def test_what_returnn_lacks_or_gets_wrong_is_refused(op, arguments, behavior, cause):
    with pytest.raises(NotModelledError, match=cause):
        getattr(rfpad, op)(RAMP, [[[1.0, 1.0, 1.0]]], **arguments, behavior=behavior)
