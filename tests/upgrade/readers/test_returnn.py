import pytest

from rfpad import ConfigError
from rfpad.upgrade.readers import returnn

HEAD = '#!rnn.py\nbackend = "torch"\n'


@pytest.fixture
def write(tmp_path):
    def run(text):
        (tmp_path / "train.config").write_text(text)
        return tmp_path / "train.config"

    return run


@pytest.mark.parametrize(
    ("text", "behavior"),
    [
        (HEAD + "behavior_version: int = 21", "returnn-torch:21"),
        ('backend = "tensorflow"\nbehavior_version = 22', "returnn-tf:22"),
        ("use_tensorflow = True\nbehavior_version = 0", "returnn-tf:0"),
        (HEAD + "behavior_version = 22\nrf_use_mask = None", "returnn-torch:22"),
        (
            HEAD + "behavior_version = 24\nrf_use_mask_pool = False",
            "returnn-torch:24,rf_use_mask_pool=false",
        ),
        (
            HEAD + "behavior_version = 24\nrf_use_mask = True\nrf_use_mask_pool = False",
            "returnn-torch:24",
        ),
        (
            HEAD + "behavior_version = 21\nx = globals().get('x')\nraise SystemExit\n"
            "def f():\n    backend = g(locals())\ny = [backend for backend in z]",
            "returnn-torch:21",
        ),
    ],
)
def test_version_backend_and_pins_are_read_and_nothing_is_run(write, text, behavior):
    source = returnn.read(write(text))
    assert (str(source.behavior), source.doubts) == (behavior, ())
    assert "rfpad audit" in source.notes[0]


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        ("lr = 1", "unset"),
        ("behavior_version = 20 + 1", "computed"),
        ("if x:\n    behavior_version = 21", "conditionally"),
        ("from base import behavior_version", "computed"),
        *(
            (f"behavior_version = 21\n{line}", "twice")
            for line in (
                "behavior_version = 21",
                "behavior_version += 1",
                "del behavior_version",
                "for behavior_version in x: pass",
                "def f():\n    global behavior_version",
                "from base import *",
                "globals().update(x)",
                "locals().update(**x)",
                "globals()[key] = 1",
                "globals()['behavior_version'] = 1",
                "load(globals())",
                "exec(text)",
                "include('base.config')",
                "config.set('behavior_version', 3)",
                "def f():\n    get_global_config().set('behavior_version', 3)",
                "config.typed_dict.update(x)",
                "backend = 'tensorflow'",
            )
        ),
        ("behavior_version = 21\nrf_use_mask = f()", "rf_use_mask is computed"),
    ],
)
def test_a_behavior_that_is_not_plain_is_a_doubt(write, text, doubt):
    source = returnn.read(write(HEAD + text))
    assert source.behavior is None
    assert doubt in source.doubts[0]


def test_the_ignored_spelling_and_the_broad_pin_are_pointed_out(write):
    text = HEAD + "behavior_version = 24\nrf_use_same_static_padding = False\nrf_use_mask = False"
    source = returnn.read(write(text))
    assert source.pins == {"rf_use_mask": False}
    assert "ignores rf_use_same_static_padding" in source.notes[1]
    assert "BatchNorm" in source.notes[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("behavior_version = 99", ":3: behavior_version: unknown"),
        ("behavior_version = '21'", ":3: .* whole number"),
        ("behavior_version = 21\nrf_use_mask = 0", ":4: rf_use_mask is 0"),
        ("network = {", ":3: not valid Python"),
        pytest.param("x = " + "-" * 10**5 + "1", "nesting", id="deep"),
    ],
)
def test_a_bad_config_names_the_line(write, text, message):
    with pytest.raises(ConfigError, match=message):
        returnn.read(write(HEAD + text))


@pytest.mark.parametrize(
    ("text", "looks"),
    [
        ("#!returnn/rnn.py\nlr = (", True),
        ("import os\nbehavior_version = 21", True),
        ("#!/usr/bin/env python\nf(\n    behavior_version=21)", False),
        ("behavior_version == 21", False),
    ],
)
def test_a_config_is_told_from_other_python(write, text, looks):
    assert returnn.looks_like_config(write(text)) is looks


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text", "is_found"),
    [
        ("a.py", '# A config.\nbackend = "torch"\nbehavior_version = 22', True),
        ("a.py", 'backend = "torch"; behavior_version = 22', True),
        ("a.py", "if small:\n    behavior_version = 22", True),
        ("a.py", "task, behavior_version = 'train', 22", True),
        ("a.py", "behavior_version \\\n    = 22", True),
        ("a.py", "\fbehavior_version = 22", True),
        ("a.py", 'config = {"behavior_version": 22}\nlocals().update(**config)', True),
        ("a.py", "recipe = dict(behavior_version=22)", True),
        ("a.py", "from returnn.util import BehaviorVersion\nBehaviorVersion.set(22)", True),
        ("a.py", "extern_data = {}", True),
        ("a.py", 'backend = "torch"\ndef get_model(): ...', True),
        ("a.py", "#!/usr/bin/env returnn/rnn.py --quiet\nlr = 1", True),
        ("a.config", "network = {}", True),
        ("a.config", "from base import *", True),
        ("a.py", 'task = "train"\ndef get_model(): ...', False),
        ("a.py", "import rfpad\nbehavior_version = 5", False),
        ("a.config", "CONFIG_DEBUG=y", False),
        ("a.config", "<configuration/>", False),
    ],
)
def test_a_search_finds_a_config_however_it_is_written(tmp_path, name, text, is_found, line_end):
    (tmp_path / name).write_bytes(text.replace("\n", line_end).encode())
    assert returnn.looks_like_config(tmp_path / name) is is_found
