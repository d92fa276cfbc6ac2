import gc
import inspect
import json
import runpy
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import rfpad
from tests.support.returnn_frontend import batch_of, call, random_call, returnn_at
from tests.support.shared import ROOT, shared

pytestmark = [
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
    pytest.mark.usefixtures("tensorflow_hidden"),
]

TORCH = "returnn-torch"
RAMPS = np.tile(np.arange(1, 5, dtype=np.float32), (2, 1, 1))
PRELUDE = """\
import returnn.frontend as rf
from returnn.config import SubProcCopyGlobalConfigPreInitFunc
from returnn.tensor import Dim
from returnn.util.basic import BehaviorVersion
from returnn.util.multi_proc_non_daemonic_spawn import NonDaemonicSpawnContext
"""


def pool(**own):
    return call(TORCH, "avg_pool", RAMPS, lengths={0: [4, 3]}, kernel=[3], **own)


@pytest.mark.survey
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


@pytest.mark.survey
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


def audit_of(tmp_path, body, *options):
    script = tmp_path / "run.py"
    script.write_text(PRELUDE + textwrap.dedent(body))
    command = [sys.executable, "-m", "rfpad", "audit", "--format", "json", *options, script]
    done = subprocess.run(command, capture_output=True, text=True)
    return json.loads(done.stderr.splitlines()[-1])["files"][0]


@pytest.mark.survey
def test_the_report_leads_with_the_verdict_the_flags_and_the_pins():
    conformer = runpy.run_path(str(shared("samples/returnn_conformer.py")))["run"]
    with returnn_at(TORCH, 21), rfpad.audit() as report:
        conformer(train=True)
    lines = str(report).splitlines()
    assert lines[0].endswith("to returnn-torch:38, and 2 flags are unknown")
    assert lines[6].split()[:3] == ["rf_conformer_conv_norm_use_mask", "29", "unknown"]
    assert lines.index("  rf_moments_use_fixed_masking = False") < 20
    assert len({layer.observed["called_at"] for layer in report.layers}) == 3


@pytest.mark.parametrize(
    ("line", "new", "is_doubted"),
    [
        ("size = 2 if BehaviorVersion.get() < 24 else 1", 24, True),
        ("size = 2 if BehaviorVersion.get() < 24 else 1", 23, False),
        ("size = {21: 2}.get(BehaviorVersion.get_if_set())", 22, True),
        ("size = get_global_config().int('behavior_version', 0) * 2", 22, True),
        ("size = get_global_config().typed_dict['behavior_version'] * 2", 22, True),
        ("Config().load_file(io.StringIO('#!\\nf = lambda: behavior_version'))", 22, True),
        ("version = 21; BehaviorVersion.set(version); size = 2 if version < 24 else 1", 24, True),
        ("print(f'at {BehaviorVersion.get()}')", 24, False),
        ("BehaviorVersion.set(get_global_config().int('behavior_version', 0))", 24, False),
    ],
)
def test_the_scripts_own_use_of_the_version_is_a_doubt(tmp_path, line, new, is_doubted):
    (script := tmp_path / "run.py").write_text(
        "import io\nfrom returnn.config import Config, get_global_config\n"
        f"from returnn.util.basic import BehaviorVersion\n{line}\n"
    )
    with returnn_at(TORCH, 21, behavior_version=21), rfpad.audit(new=new) as report:
        runpy.run_path(str(script))
        pool(padding="valid", stride=[1], use_mask=True)
    assert (report.verdict, report.pins) == ("unknown" if is_doubted else "unchanged", {})


@pytest.mark.parametrize(("padding", "moves"), [((1, 0), False), ((1, 1), True)])
def test_version_21_is_met_only_by_padding_at_the_end(padding, moves):
    def padded(version):
        with returnn_at(TORCH, version) as rf:
            x = batch_of(TORCH, RAMPS, {0: [4, 2]})
            return rf.pad(x, axes=x.dims[2:], padding=[padding], value=9.0)[0].raw_tensor.tolist()

    with rfpad.audit(new=21) as report:
        before = padded(20)
    assert (before != padded(21)) is moves
    assert [flag.name for flag in report.flags if flag.places] == ["pad_at_sequence_end"] * moves


def test_a_change_that_raises_is_reported_with_its_line():
    with returnn_at(TORCH, 21), rfpad.audit(new=22) as report:
        assert batch_of(TORCH, RAMPS, {})
    (flag,) = report.flags
    assert (report.verdict, flag.effect) == ("unknown", "the new version raises an error")
    assert flag.places[0].endswith(f"test_returnn.py:{sys._getframe().f_lineno - 3}")


def test_a_model_that_was_built_before_the_block_is_a_doubt():
    with returnn_at(TORCH, 28):
        from returnn.frontend.encoder.conformer import ConformerEncoderLayer
        from returnn.tensor import Dim

        verdicts, layer = [], ConformerEncoderLayer(Dim(8, name="model"))
        for _ in range(2):
            gc.freeze()  # as a program does before it forks its workers
            with rfpad.audit(new=29) as report:
                pool(padding="same", stride=[1])
            verdicts.append((report.verdict, report.pins))
            layer = None
    assert layer is None
    assert verdicts == [("unknown", {"rf_conformer_conv_norm_use_mask": False}), ("unchanged", {})]


@pytest.mark.parametrize("key", ["rf_moments_use_fixed_masking", "rf_use_mask"])
def test_a_target_that_drops_the_runs_own_key_is_a_doubt(key):
    with returnn_at(TORCH, 34, **{key: False}), rfpad.audit(new=38) as report:
        pool(padding="same", stride=[1], use_mask=True)
    assert report.verdict == "unknown"
    assert any(key in doubt for doubt in report.doubts)


def test_a_nested_option_is_pinned_where_returnn_reads_it_and_a_key_must_reach_its_reader():
    with returnn_at(TORCH, 34), rfpad.audit() as report:
        from returnn.torch.data.pipeline import BucketOrderingIterDataPipe
        from returnn.torch.data.returnn_dataset_wrapper import ReturnnDatasetIterDataPipe

        BucketOrderingIterDataPipe([], buckets=[(5, 2)], length_key="data")
        ReturnnDatasetIterDataPipe(None)
    assert '# In each BucketOrderingIterDataPipe: "monotonic_data_keys": []' in str(report)
    assert "As a dict" not in str(report)
    assert "shard_workers=False" in str(report)


@pytest.mark.survey
def test_a_check_that_only_a_data_loading_process_meets_is_seen(tmp_path):
    body = """
        def work():
            rf.select_backend_torch()
            x = rf.zeros([Dim(2, name="x")])
            rf.moments(x, axis=x.dims)

        if __name__ == "__main__":
            BehaviorVersion.set(31)
            setup = SubProcCopyGlobalConfigPreInitFunc()
            process = NonDaemonicSpawnContext(process_pre_init_func=setup).Process(target=work)
            process.start()
            process.join()
    """
    report = audit_of(tmp_path, body)
    assert report["pins"] == {"rf_moments_use_fixed_masking": False}


@pytest.mark.survey
def test_a_net_dict_shows_the_old_changes_that_it_meets(tmp_path):
    body = """
        from returnn.config import Config
        from returnn.tf.network import TFNetwork

        BehaviorVersion.set(9)
        network = TFNetwork(config=Config({"extern_data": {"data": {"dim": 3}}}))
        conv = {"class": "conv", "from": "data", "filter_size": [3], "padding": "same", "n_out": 2}
        network.construct_from_dict({"output": conv})
    """
    report = audit_of(tmp_path, body, "--to", "14")
    assert report["from"] == "returnn-tf:9"
    steps = {flag["since"]: flag["keep"] for flag in report["flags"] if flag["places"]}
    assert "with_bias=False" in steps[10]
    assert 12 not in steps
