import pytest

import rfpad
from rfpad.histories.default import RfpadBehavior
from tests.support.cli import POOL, SUBSAMPLE, config_file


def only_layer(tmp_path, layer, old=None, new=None, **settings):
    (found,) = rfpad.check(config_file(tmp_path, layer, **settings), old, new).layers
    return found


def test_flags_are_those_that_change_the_layer_in_version_order(tmp_path):
    layer = only_layer(tmp_path, SUBSAMPLE | {"kernel": [3, 3], "size": ["T", 81], "lengths": True})
    assert (layer.verdict, layer.extent, layer.line) == ("changes", "values", 3)
    assert layer.flags == ["rf_use_mask", "rf_use_same_static_padding"]
    assert layer.batch_dependent == {"from": True, "to": False}


def test_a_layer_whose_real_outputs_stay_changes_in_its_tail(tmp_path):
    layer = only_layer(tmp_path, SUBSAMPLE | {"padding": "valid"})
    assert (layer.verdict, layer.extent, layer.flags) == ("changes", "tail", ["rf_use_mask"])
    assert layer.batch_dependent == {"from": False, "to": False}


def test_one_pin_can_make_another_necessary(tmp_path):
    layer = only_layer(tmp_path, {"op": "global_avg_pool", "padding": 1, "lengths": False})
    assert layer.flags == ["global_pool_ignore_pad"]
    assert layer.pins == {"global_pool_ignore_pad": False, "pool_ignore_pad": False}


def test_a_reason_names_what_it_assumes_or_was_told(tmp_path):
    assert "say nonnegative = true" in only_layer(tmp_path, POOL).reason
    assert "say lengths = false" in only_layer(tmp_path, SUBSAMPLE).reason
    told = only_layer(tmp_path, POOL | {"nonnegative": True})
    assert told.verdict == "unchanged"
    assert "never below 0 and it is called without lengths" in told.reason


@pytest.mark.parametrize(
    ("window", "condition"),
    [
        ({"kernel": 3, "stride": 2}, "has an even length"),
        ({"kernel": 3, "stride": 3}, "a length that is not 1, modulo 3"),
        ({"kernel": 4, "stride": 3}, "a length that is 0, modulo 3"),
        ({"kernel": 3, "stride": 2, "size": [8]}, "on nearly every input"),
    ],
)
def test_the_condition_names_the_lengths_at_which_windows_move(tmp_path, window, condition):
    assert condition in only_layer(tmp_path, SUBSAMPLE | window, old=4).reason


def test_the_default_target_keeps_the_files_pins_and_a_spelt_out_one_does_not(tmp_path):
    path = config_file(tmp_path, POOL, pool_ignore_pad=False)
    for new in (None, "latest", "rfpad:LATEST"):
        report = rfpad.check(path, new=new)
        assert (report.verdict, str(report.new)) == ("unchanged", "rfpad:5,pool_ignore_pad=false")
        assert "pins are kept: pool_ignore_pad = false" in str(report)
    assert rfpad.check(path, new=5).verdict == "changes"


def test_a_file_with_no_layers_is_unknown_when_a_flag_differs(tmp_path):
    path = config_file(tmp_path)
    assert rfpad.check(path).verdict == "unknown"
    assert rfpad.check(path, new=1).verdict == "unchanged"


def test_an_op_that_is_not_understood_is_unknown(tmp_path):
    assert only_layer(tmp_path, {"op": "deformable_stem"}).verdict == "unknown"


def test_a_port_names_the_flag_of_the_other_history_that_keeps_the_outputs(tmp_path):
    layer = only_layer(tmp_path, SUBSAMPLE | {"lengths": False}, "returnn-tf:22", 5)
    assert (layer.verdict, layer.flags) == ("changes", [])
    assert layer.pins == {"rf_use_same_static_padding": False}


def test_what_a_history_lacks_is_unknown(tmp_path):
    assert only_layer(tmp_path, SUBSAMPLE, new="mxnet:1.9").verdict == "unknown"


def test_crossing_a_version_that_is_not_modelled_is_unknown_and_names_it(tmp_path):
    class Gappy(RfpadBehavior, history="gappy", versions=range(1, 8)):
        unmodelled = (7,)

    path = config_file(tmp_path, POOL, behavior_version="gappy:5")
    assert rfpad.check(path, new=6).verdict == "unchanged"
    report = rfpad.check(path)
    assert report.verdict == "unknown"
    assert "crosses version 7 of gappy" in report.doubts[0]
    assert rfpad.migrate(path).new.version == 6
    assert rfpad.migrate(path, accept=7).new.version == 7


def test_returnns_broad_mask_pin_is_no_neutral_one(tmp_path):
    path = config_file(tmp_path, POOL, behavior_version="returnn-torch:22")
    report = rfpad.check(path, new="24,rf_use_mask=false")
    assert report.verdict == "unknown"
    assert "BatchNorm" in str(report)


def test_lengths_may_lie_on_any_axis_unless_the_config_says_which(tmp_path):
    layer = SUBSAMPLE | {"kernel": [1, 3], "stride": 1, "size": ["T", 80], "lengths": True}
    anywhere = only_layer(tmp_path, layer)
    assert anywhere.extent == "values"
    assert "say lengths = [true, false]" in anywhere.reason
    assert only_layer(tmp_path, layer | {"lengths": [True, False]}).extent == "tail"


def test_a_layer_in_a_list_that_is_not_read_keeps_the_file_from_being_unchanged(tmp_path):
    path = config_file(tmp_path, POOL | {"padding": 0})
    path.write_text(path.read_text() + '[[decoder.layers]]\nop = "max_pool"\nkernel = 3\n')
    report = rfpad.check(path)
    assert report.verdict == "unknown"
    assert "Line 9 lists a layer outside" in str(report)


def test_a_target_that_drops_a_pin_says_so(tmp_path):
    report = rfpad.check(config_file(tmp_path, POOL, pool_ignore_pad=False), new=5)
    assert "without the file's pin of pool_ignore_pad" in report.notes[0]


def test_a_bare_version_is_one_of_the_files_history(tmp_path):
    path = config_file(tmp_path, POOL, behavior_version="mxnet:1.0")
    assert str(rfpad.check(path, "1.2.1").old) == "mxnet:1.2"
    assert str(rfpad.check(path, new=5).new) == "rfpad:5"
    with pytest.raises(rfpad.ConfigError, match=r"--from: .* mxnet has versions 1.0 to 1.9"):
        rfpad.check(path, "2.0")


def test_a_change_of_size_is_shown_on_an_output_that_is_not_empty(tmp_path):
    layer = {"op": "conv_transpose", "kernel": [2, 1], "stride": [2, 3], "padding": 2}
    witness = only_layer(tmp_path, layer, "mxnet:1.9", "returnn-tf:23").witness
    assert witness["from"] != witness["to"]
