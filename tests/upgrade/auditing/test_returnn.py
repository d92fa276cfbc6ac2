import inspect
import json
import runpy
import subprocess
import sys

import numpy as np
import pytest

import rfpad
from tests.support.returnn_frontend import batch_of, call, random_call, returnn_at
from tests.support.shared import ROOT, shared

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

TORCH = "returnn-torch"
RAMPS = np.tile(np.arange(1, 5, dtype=np.float32), (2, 1, 1))


@pytest.fixture(autouse=True)
def _tensorflow_is_out_of_sight(monkeypatch):
    """On any backend, RETURNN turns off the eager mode of a TensorFlow that it finds imported."""
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    yield
    assert "returnn.tf.compat" not in sys.modules


def pool(**own):
    return call(TORCH, "avg_pool", RAMPS, lengths={0: [4, 3]}, kernel=[3], **own)


def test_the_conformers_six_calls_are_found_and_only_the_strided_convs_blamed(tmp_path):
    script, output = shared("samples/returnn_conformer.py"), tmp_path / "report.json"
    options = ["--from", f"{TORCH}:21", "--to", f"{TORCH}:24", "--format", "json"]
    command = [sys.executable, "-m", "rfpad", "audit", *options, "--output", output, script]
    assert subprocess.run(command).returncode == 1
    layers = json.loads(output.read_text())["files"][0]["layers"]
    mask, same = "rf_use_mask", "rf_use_consistent_same_padding"
    assert [(each["name"], each["op"], each["extent"], each["flags"]) for each in layers] == [
        ("input_layer.conv_layers.0", "conv", "values", [mask]),
        ("input_layer", "max_pool", "tail", [mask]),
        ("input_layer.conv_layers.1", "conv", "values", [mask, same]),
        ("input_layer.conv_layers.2", "conv", "values", [mask, same]),
        ("layers.0.conv_block.depthwise_conv", "conv", "values", [mask]),
        ("layers.1.conv_block.depthwise_conv", "conv", "values", [mask]),
    ]


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("front", ["none", "batch_norm", "stft", "window"])
def test_the_pins_give_bit_identical_output_in_real_returnn(front, train):
    conformer = runpy.run_path(str(shared("samples/returnn_conformer.py")))["run"]

    def output(version, **pins):
        with returnn_at(TORCH, version, **pins):
            return conformer(front=front, train=train)[0].tobytes()

    with rfpad.audit(new=24) as report:
        audited = output(21)
    assert audited == output(21) == output(24, **report.pins) != output(24)
    assert bool(report.doubts) == (front in ("stft", "window"))


def test_the_movement_is_that_of_real_returnn_with_lengths_on_any_axis():
    measured = 0
    for seed in range(250):
        op, x, lengths, own, _, _ = random_call(seed)
        if len(lengths) == 1 and x.ndim > 3:  # the lengths go to the last axis
            lengths = {x.ndim - 3: np.linspace(x.shape[-1], 1, len(x)).astype(int)}
        try:
            with returnn_at(TORCH, 24):
                after, _ = call(TORCH, op, x, lengths=lengths, **own)
            with returnn_at(TORCH, 22), rfpad.audit(new=24) as report:
                before, _ = call(TORCH, op, x, lengths=lengths, **own)
        except (RuntimeError, AssertionError, ValueError):  # RETURNN refuses it
            continue
        (layer,) = report.layers
        if layer.verdict == "unknown":
            assert "pads this dilated conv too little" in layer.reason, seed
            continue
        differs = ~np.isclose(before, after, 0, 1e-5)
        expected = np.abs(before[differs] - after[differs]).max(initial=0)
        moved = max(float(part["max_abs"]) for part in layer.observed["moved"].values())
        assert moved == pytest.approx(expected, abs=1e-5), seed
        assert layer.verdict == "changes" or not expected, seed
        measured += expected > 0
    assert measured > 30


def test_names_imported_earlier_are_seen_and_left_as_they_were():
    with returnn_at(TORCH, 22):
        from returnn.frontend import pool as imported

        source = batch_of(TORCH, RAMPS, {0: [4, 3]})
        before = imported.__code__, dict(imported.__kwdefaults__), inspect.signature(imported)
        with rfpad.audit(new=23) as report:
            imported(source, mode="max", pool_size=2, in_spatial_dims=source.dims[2])
            assert inspect.signature(imported) == before[2]
    assert (report.layers[0].op, str(report.new)) == ("max_pool", f"{TORCH}:23")
    assert (imported.__code__, imported.__kwdefaults__, vars(imported)) == (*before[:2], {})


@pytest.mark.parametrize("use_mask", [False, True])
def test_an_explicit_use_mask_does_not_follow_the_upgrade(use_mask):
    with returnn_at(TORCH, 22), rfpad.audit(new=23) as report:
        pool(padding="same", stride=[1], use_mask=use_mask)
    assert (report.verdict, report.pins) == ("unchanged", {})
    assert f"rf_use_mask_pool = {use_mask}" in str(report)


def test_calls_with_and_without_use_mask_share_one_set_of_pins():
    with returnn_at(TORCH, 22), rfpad.audit(new=24) as report:
        pool(padding="same", stride=[2], use_mask=False)
        pool(padding="valid", stride=[1])
    assert [layer.flags for layer in report.layers] == [
        ["rf_use_consistent_same_padding"],
        ["rf_use_mask"],
    ]
    assert {"rf_use_consistent_same_padding", "rf_use_mask_pool"} <= set(report.pins)


def test_same_in_capitals_keeps_the_old_padding_as_in_returnn():
    with returnn_at(TORCH, 23), rfpad.audit(new=24) as report:
        before, _ = pool(padding="SAME", stride=[2])
    with returnn_at(TORCH, 24):
        assert pool(padding="SAME", stride=[2])[0].tolist() == before.tolist()
    assert report.verdict == "unchanged"


def test_the_configs_pins_are_read_and_changes_that_the_run_does_not_meet_are_cleared():
    with returnn_at(TORCH, 24, rf_use_mask_pool=False), rfpad.audit() as report:
        pool(padding="same", stride=[2])
    assert str(report.new) == f"{TORCH}:38,rf_use_mask_pool=false"
    assert (report.layers[0].verdict, report.verdict) == ("unchanged", "unchanged")


def test_the_users_own_question_about_masks_is_a_doubt():
    with returnn_at(TORCH, 22) as rf, rfpad.audit(new=23) as report:
        pool(padding="same", stride=[1], use_mask=True)
        rf.use_mask_default(default=True, default_false_for_behavior_version_up_to=22)
    assert report.verdict == "unknown"
    assert "rf.use_mask_default" in report.doubts[0]


def test_the_tensorflow_backend_is_seen_while_it_builds_its_graph():
    program = """
import rfpad
with rfpad.audit(new=24) as report:
    import numpy, returnn.tf.compat
    from tests.support.returnn_frontend import batch_of, returnn_at
    with returnn_at("returnn-tf", 22) as rf:
        x = batch_of("returnn-tf", numpy.ones((2, 1, 4), "float32"), {0: [4, 3]})
        rf.max_pool1d(x, pool_size=3, strides=2, padding="same", in_spatial_dim=x.dims[2])
assert str(report.old) == "returnn-tf:22", report
assert report.layers[0].flags == ["rf_use_mask", "rf_use_consistent_same_padding"], report
assert report.layers[0].observed["moved"] is None
assert report.layers[0].observed["shapes"] == [[2, 1, 4]], report
assert rf.pool.__code__.co_name == "pool"
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
