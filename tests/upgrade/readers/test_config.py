import pytest

from rfpad import ConfigError
from rfpad.core.layer import Layer, Window
from rfpad.core.source import FoundLayer, Inputs, Unreadable
from rfpad.upgrade.readers import config


@pytest.fixture
def write(tmp_path):
    def run(text, name="asr.toml", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return tmp_path / name

    return run


TOML = """behavior_version = 1

[[layers]]
name = "sub"
op = "conv"
kernel = [3, 3]
stride = 2
padding = "SAME"
size = ["T", 81]
"""
YAML = """rfpad:
  layers:
    - {name: sub, op: conv, kernel: 3, stride: 2, padding: same,
       size: [T, 81]}
"""
JSON = """{"rfpad": {"behavior_version": 1},
"layers": [
{"name": "sub", "op": "conv", "kernel": 3, "stride": [2, 2], "padding": "same", "size": ["T", 81]}]}
"""


@pytest.mark.parametrize(("text", "name"), [(TOML, "a.toml"), (YAML, "a.yaml"), (JSON, "a.json")])
def test_each_format_gives_the_same_layer_with_its_line(write, text, name):
    layer = Layer("conv", (Window(3, 2), Window(3, 2)), ("same", "same"))
    inputs = Inputs((None, 81), 2, False, frozenset({"lengths", "nonnegative", "ragged"}))
    assert config.read(write(text, name)).layers == (FoundLayer("sub", "conv", layer, inputs, 3),)


def test_what_a_layer_says_of_its_input_is_kept(write):
    text = 'layers = [{op = "global_avg_pool", size = 7, lengths = false, nonnegative = true}]'
    assert config.read(write(text)).layers[0].inputs == Inputs((7,), 0, True, frozenset())


def test_pins_hold_flags_at_their_default_under_their_own_names(write):
    source = config.read(write("behavior_version = 2\nrf_use_consistent_same_padding = false"))
    assert (str(source.behavior), source.pins) == ("rfpad:2", {"rf_use_same_static_padding": False})


def test_a_file_without_a_version_is_at_1_whatever_the_environment_says(write, monkeypatch):
    monkeypatch.setenv("RFPAD_BEHAVIOR", "4")
    source = config.read(write("lr = 1"))
    assert str(source.behavior) == "rfpad:1"
    assert "no behavior_version" in source.notes[0]


@pytest.mark.parametrize("value", ["12", "[64, 64]", '[{type = "lstm"}]'])
def test_the_users_own_layers_are_none_in_sight(write, value):
    source = config.read(write(f"behavior_version = 1\nlayers = {value}"))
    assert source.layers == ()
    assert "your own key" in source.notes[0]


def test_a_foreign_op_is_unreadable(write):
    (found,) = config.read(write('layers = [{op = "lp_pool", p = 2}]')).layers
    assert isinstance(found.layer, Unreadable)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[3, 3]", "[3, 0]", ':6: layer "sub": kernel is 0'),
        ("[3, 3]", "[]", ":6: .* kernel has 0 values"),
        ("[3, 3]", "3.0", ":6: .* kernel is 3.0"),
        ("[3, 3]", "99999", ":6: .* kernel is past"),
        ("kernel = [3, 3]", "", ":3: .* kernel is missing"),
        ("stride = 2", "stride = -1", ":7: .* stride is -1"),
        ("stride = 2", "stride = true", ":7: .* stride is true"),
        ("stride = 2", "stride = [2]", ":7: .* stride has 1 values"),
        ("stride = 2", "strides = 2", ':7: .* "strides". Did you mean "stride"'),
        ("stride = 2", "ceil_mode = true", ":7: .* conv takes only"),
        ("stride = 2", "lengths = 1", ":7: .* lengths is 1"),
        ("SAME", "smae", ":8: .* padding"),
        ("81", "0", ":9: .* size is 0"),
        ("81", '"81"', ':9: .* size is "81"'),
        ('"conv"', '"Conv2d"', ':5: .* Did you mean "conv"'),
        ('"conv"', '"maxpool"', ':5: .* Did you mean "max_pool"'),
        ('op = "conv"', "", ":3: .* op is missing"),
        ('"sub"', "4", ":4: .* name is 4"),
        ("[[layers]]", "[layers]", ":3: .* no list"),
        ("[[layers]]", "[[layer]]", ':3: .* Did you mean "layers"'),
    ],
)
def test_a_bad_layer_names_the_line_and_the_key(write, old, new, message):
    with pytest.raises(ConfigError, match=f"asr.toml{message}"):
        config.read(write(TOML.replace(old, new)))


def test_a_layers_key_given_twice_is_an_error(write):
    with pytest.raises(ConfigError, match=':4: "kernel" is given twice'):
        config.read(write(YAML.replace("size", "kernel"), "a.yaml"))


@pytest.mark.parametrize(
    ("text", "mentions"),
    [
        ("behavior_version = [", True),
        ('{"behaviour_version": 1', True),
        ("rf_use_maks: true", True),
        ("[tool.rfpad]", True),
        ("[[rfpad.layers]]", True),
        ("rfpad:  # ours\n  layers: []", True),
        ('{"rfpad": {"layers": []}}', True),
        ("rfpad = { layers = [] }", True),
        ("# behavior_version = 1\nuse_mask = true", False),
        ('name = "rfpad"\ndependencies = ["rfpad>=0.1"]\nrfpad = { version = "1" }', False),
        ('[project.scripts]\nrfpad = "rfpad.cli:main"', False),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_mentions_rfpad_by_its_keys_even_when_broken(write, text, mentions, encoding):
    assert config.mentions_rfpad(write(text, encoding=encoding)) is mentions


def test_what_is_no_file_mentions_nothing(tmp_path):
    assert not config.mentions_rfpad(tmp_path)
    assert not config.mentions_rfpad(tmp_path / "gone.toml")
