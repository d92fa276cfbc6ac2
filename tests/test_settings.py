import subprocess
import sys

import pytest

import rfpad
from rfpad.settings import SETTING


@pytest.fixture(autouse=True)
def _clean_process(monkeypatch):
    monkeypatch.delenv("RFPAD_BEHAVIOR", raising=False)
    monkeypatch.setattr(SETTING, "_process", None)


@pytest.fixture
def configure(tmp_path):
    def run(suffix, text):
        path = tmp_path / f"train.{suffix}"
        path.write_bytes(text.encode())
        return rfpad.configure(path)

    return run


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("toml", "behavior_version = 2\nrf_use_mask = true\nuse_mask = 3\nlayers = 12"),
        ("TOML", "\ufeff[rfpad]\r\nbehavior_version = 2\r\nrf_use_mask = true\r\n"),
        ("toml", "[tool.rfpad]\nbehavior_version = 2\nrf_use_mask = true\n[x]\nrf_use_mask = 1"),
        ("toml", 'behavior_version = "rfpad:2,rf_use_mask=true"'),
        ("toml", "behavior_version = 2\nrf_use_mask = true\n[returnn]\nbehavior_version = 21"),
        ("yml", "base: &b {behavior_version: 2}\nrfpad:\n  <<: *b\n  rf_use_mask: yes"),
        ("yaml", "1: a\nmodel: !new:x.Y {a: 1}\nbehavior_version: 2\nrf_use_mask: True"),
        ("json", '{"_": 1, "_": 2, "behavior_version": 2, "rf_use_mask": true}'),
    ],
)
def test_every_way_of_writing_a_config_sets_the_process(configure, suffix, text):
    assert str(configure(suffix, text)) == "rfpad:2,rf_use_mask=true"
    assert str(rfpad.current_behavior()) == "rfpad:2,rf_use_mask=true"


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("toml", "\nrf_use_maks = true", ':2: unknown flag "rf_use_maks". Did you mean "rf_use_m'),
        ("toml", "behaviour_version = 2", ':1: unknown key "behaviour_version". Did you mean'),
        ("toml", "BEHAVIOR_VERSION = 2", 'Did you mean "behavior_version"'),
        ("json", '{"rfUseMask": true}', 'Did you mean "rf_use_mask"'),
        ("yaml", "rfpad.behavior_version: 2", 'Did you mean "behavior_version"'),
        ("toml", "[rfpad]\nlr = 2", ':2: unknown key "lr"'),
        ("toml", "[tool.RFPad]\nbehavior_version = 2", ':1: unknown table "RFPad"'),
        ("toml", "rf_use_mask = true\n[rfpad]\nbehavior_version = 2", ":1: .* top level"),
        ("toml", "[rfpad]\n[tool.rfpad]", ":2: both"),
        ("toml", "rfpad = 5", "Make it a table"),
        ("toml", "[model]\nbehavior_version = 5", ":2: .* inside another table"),
        ("toml", "behavior_version = 5\n[[layers]]\nrf_use_mask = false", ":3: .* inside another"),
        ("toml", "[rfpad]\n[[rfpad.layers]]\nrf_use_mask = false", ":3: .* inside another"),
        ("toml", 'behavior_version = "latest"', "pins nothing"),
        ("toml", "behavior_version = true", ":1: behavior_version: true is no"),
        ("toml", "behavior_version = 6", "unknown behavior version 6"),
        ("yaml", "behavior_version:", "null is no behavior version"),
        ("yaml", "behavior_version: 1.10", "in quotes"),
        ("yaml", "behavior_version: !env 2", "no behavior version"),
        ("yaml", "rf_use_mask: 'true'", ':1: flag "rf_use_mask" .* no boolean'),
        ("json", '{"rf_use_mask": 1}', "no boolean"),
        ("yaml", "behavior_version: 1\nbehavior_version: 1", ":2: .* twice, first on line 1"),
        ("json", '{"rf_use_mask": true,\n"rf_use_mask": false}', ":2: .* twice"),
        ("yaml", "rfpad: {}\nrfpad: {}", ":2: .* twice"),
        (
            "toml",
            "rf_use_same_static_padding = true\nrf_use_consistent_same_padding = false",
            ":2: .* disagree",
        ),
        ("toml", 'behavior_version = "mxnet:1.0"\nrf_use_mask = true', ":2: .* flags of mxnet"),
    ],
)
def test_what_would_be_ignored_or_misread_is_an_error_and_sets_nothing(
    configure, suffix, text, message
):
    with pytest.raises(rfpad.ConfigError, match=message):
        configure(suffix, text)
    assert SETTING.choice().pinned is False


def test_a_version_that_names_a_history_brings_its_flags():
    config = {"behavior_version": "aidge:0.10", "max_pool_ignore_pad": False, 7: "mine"}
    assert str(rfpad.configure(config)) == "aidge:0.10,max_pool_ignore_pad=false"


def test_configure_replaces_the_behavior_whole():
    rfpad.set_behavior_version(5, pool_ignore_pad=False)
    assert str(rfpad.configure({"behavior_version": 4})) == "rfpad:4"


def test_without_a_version_the_environment_supplies_it(monkeypatch):
    assert str(rfpad.configure({"rf_use_mask": True})) == "rfpad:1,rf_use_mask=true"
    assert SETTING.choice().pinned  # loading a config is a choice
    monkeypatch.setenv("RFPAD_BEHAVIOR", "3")
    assert str(rfpad.configure({"rf_use_mask": True})) == "rfpad:3,rf_use_mask=true"


def test_a_mapping_that_holds_itself_is_read():
    config = {"behavior_version": 3, "list": []}
    config["list"].append(config["list"])
    assert rfpad.configure(config).version == 3


def test_a_toml_config_without_flags_loads_neither_yaml_nor_pydantic(tmp_path):
    (tmp_path / "a.toml").write_text("behavior_version = 2")
    code = (
        "import rfpad, sys; rfpad.configure('a.toml'); print({'yaml', 'pydantic'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).strip() == b"set()"
