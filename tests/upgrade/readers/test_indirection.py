"""Configs that say more than their version and their list of layers."""

import pytest

import rfpad

LAYERS = "layers: [{op: conv, kernel: 1, lengths: false}]\n"
STEADY = f"behavior_version: 3\n{LAYERS}"


@pytest.fixture
def write(tmp_path):
    def run(text, **others):
        for name, content in {"main": text, **others}.items():
            path = tmp_path / f"{name.replace('__', '/')}.yaml"
            path.parent.mkdir(exist_ok=True)
            path.write_text(content)
        return tmp_path / "main.yaml"

    return run


@pytest.mark.parametrize(
    "layer",
    [
        "front: [{op: conv1d, kernel: 3}]",
        "front: [[{OP: Conv}]]",
        "subsample: {op: conv, kernel: 3, stride: 2, padding: same}",
        "subsample: {kernel: 3, stride: 2}",
        "model: {pool1: {kernel_size: 3}}",
        "model: {_target_: rfpad.torch.MaxPool1d}",
        "model: {type: AvgPool2d}",
        "model: !new:rfpad.torch.Conv1d {in_channels: 1}",
        "model: [!new:rfpad.torch.GlobalMaxPool1d ]",
        "op: max_pool",
        "front: [conv3x3, relu]",
        "front: [[maxpool, 3, 2]]",
        "front: [{max_pool: 2}]",
        "encoder: {input_layer: conv2d6}",
        "subsample: {kernel: 3}",
        "cnn_kernelsize: (3, 3)",
    ],
)
def test_a_layer_elsewhere_is_unknown_and_gets_every_pin(write, layer):
    path = write(STEADY + layer)
    report = rfpad.check(path)
    assert report.verdict == "unknown"
    assert report.doubts[0].startswith("Line 3 lists a layer")
    assert list(rfpad.migrate(path).pins) == ["rf_use_mask", "rf_use_same_static_padding"]


def test_a_listed_layer_that_is_merged_and_changed_elsewhere_is_another_layer(write):
    text = "behavior_version: 3\nlayers: [&a {op: conv, kernel: 1, lengths: false}]\n"
    assert rfpad.check(write(text + "other: {<<: *a, stride: 2}")).verdict == "unknown"


@pytest.mark.parametrize(
    "text",
    [
        STEADY + "svm: {kernel: rbf}\nloss: {op: sum}\ndata: {type: conversation, stride: 2}",
        STEADY + "name: conv_baseline\ndb: {pool_size: 4, worker: pool}\nconv_dropout: 0.1",
        STEADY.replace("{op", "{name: conv1, op") + "freeze: [conv1]",
        STEADY + "lr: ${base_lr}\nnote: we raised behavior_version in May",
        STEADY + "include: [src]\ndefaults: [{override hydra/job_logging: none}, {optional a: b}]",
        STEADY + "rf_use_mask: true\nmasked: ${rf_use_mask}",
        "behavior_version: &unused 3\nc: &c {op: CONV, kernel: 1}\nlayers: [{<<: *c, lengths: no}]",
    ],
)
def test_the_users_other_keys_raise_no_doubt(write, text):
    assert rfpad.check(write(text)).verdict == "unchanged"


@pytest.mark.parametrize(
    "text",
    [
        STEADY + "dim: ${behavior_version}",
        STEADY + "dim: [\"${eval:'512 if ${..behavior_version} < 4 else 256'}\"]",
        STEADY + "dim: !ref <behavior_version> * 64",
        STEADY + "dim: '{{ behavior_version }}'",
        STEADY + "mask: ${oc.select:rf_use_mask,true}",
        "rfpad: {behavior_version: 3}\nmodel: ${rfpad}\n" + LAYERS,
        "behavior_version: &v 3\ndepth: *v\n" + LAYERS,
        "rfpad: &r {behavior_version: 3}\nmodel: {settings: *r}\n" + LAYERS,
        "rfpad: &r {behavior_version: 3}\nmodel: {<<: *r, depth: 2}\n" + LAYERS,
    ],
)
def test_a_value_computed_from_the_version_is_unknown_and_not_migrated(write, text):
    path = write(text)
    assert rfpad.check(path).verdict == "unknown"
    assert rfpad.check(path, new=3).verdict == "unchanged"
    with pytest.raises(rfpad.ConfigError, match=r"Line \d (computes|shares)"):
        rfpad.migrate(path)


def test_a_computed_value_counts_even_if_every_flag_is_pinned(write):
    path = write("behavior_version: 4\nrf_use_same_static_padding: false\nn: ${behavior_version}")
    assert rfpad.check(path).verdict == "unknown"


@pytest.mark.parametrize(
    ("text", "others"),
    [
        ("defaults: [base@model]\n" + LAYERS, {"base": "behavior_version: 4"}),
        ("defaults: [base]\n" + LAYERS, {"base": "# @package model\nbehavior_version: 4"}),
        ("defaults: [base]\n" + LAYERS, {"base": "behavior_version: 99"}),
        ("defaults: [missing]\n" + LAYERS, {}),
        ("defaults: [_self_, base]\n" + STEADY, {"base": "behavior_version: 4"}),
        (
            "defaults: [a]\n" + STEADY,
            {"a": "defaults: [main, b/c]", "b__c": "rf_use_mask: true"},
        ),
        ("defaults: [{model: big}]\n" + STEADY, {"model__big": "dim: ${behavior_version}"}),
        ("_base_: base.yaml\n" + LAYERS, {"base": "rfpad: {behavior_version: 4}"}),
        ("sub: !include:base.yaml {}\n" + LAYERS, {"base": "behavior_version: 4"}),
    ],
)
def test_what_an_included_file_decides_is_unknown_and_not_migrated(write, text, others):
    path = write(text, **others)
    assert rfpad.check(path).verdict == "unknown"
    with pytest.raises(rfpad.ConfigError, match=r"includes|computes"):
        rfpad.migrate(path)


@pytest.mark.parametrize(
    ("defaults", "others", "behavior"),
    [
        ("[a]", {"a": "behavior_version: 4"}, "rfpad:4"),
        ("[a, b, _self_]", {"a": "behavior_version: 4", "b": "behavior_version: 2"}, "rfpad:2"),
        ("[a]", {"a": "defaults: [b]\nbehavior_version: 3", "b": "behavior_version: 2"}, "rfpad:3"),
        (
            "[a]",
            {"a": "defaults: [_self_, b]\nbehavior_version: 3", "b": "behavior_version: 2"},
            "rfpad:2",
        ),
        (
            "[a, b]",
            {
                "a": "defaults: [c]\nbehavior_version: 3",
                "b": "defaults: [c]",
                "c": "behavior_version: 2",
            },
            "rfpad:2",
        ),
        (
            "[a, b]",
            {"a": "behavior_version: 4", "b": "rf_use_mask: false"},
            "rfpad:4,rf_use_mask=false",
        ),
    ],
)
def test_a_hydra_file_inherits_from_its_bases(write, defaults, others, behavior):
    """The expected behaviors are what Hydra 1.3 composes from these files."""
    report = rfpad.check(write(f"defaults: {defaults}\n{LAYERS}", **others))
    assert (str(report.old), report.verdict) == (behavior, "unchanged")


def test_an_inherited_version_is_raised_in_the_file_and_not_in_its_base(write, tmp_path):
    layers = "layers: [{op: conv, kernel: 3, stride: 2, padding: same}]\n"
    path = write("defaults: [base]\n" + layers, base="behavior_version: 4")
    assert rfpad.migrate(path, write=True).pins == {"rf_use_same_static_padding": False}
    assert str(rfpad.check(path).old) == "rfpad:5,rf_use_same_static_padding=false"
    assert (tmp_path / "base.yaml").read_text() == "behavior_version: 4"


def test_a_computed_version_is_refused_with_advice_that_works(write):
    with pytest.raises(rfpad.ConfigError, match="Write in its value"):
        rfpad.check(write("v: 3\nbehavior_version: ${v}"))


def test_included_files_that_decide_nothing_raise_no_doubt(write):
    others = {"base": "behavior_version: 1", "opt__adam": "lr: 1", "empty": ""}
    path = write("defaults: [base, {opt: adam}, empty, _self_]\n" + STEADY, **others)
    assert rfpad.check(path).verdict == "unchanged"
    assert rfpad.migrate(path).pins == {}


def test_a_layer_in_an_included_file_is_unknown(write):
    path = write("defaults: [base]\n" + STEADY, base="front: {op: max_pool, kernel: 3}")
    assert "base.yaml, line 1 lists a layer" in rfpad.check(path).doubts[0]
