import json
import os
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rfpad import ConfigError
from rfpad.upgrade.migration import migrate

# Only pool_ignore_pad changes this layer.
POOL = {"name": "p", "op": "max_pool", "kernel": 2, "padding": 1, "lengths": False}
TOML = '{name = "p", op = "max_pool", kernel = 2, padding = 1, lengths = false}'
HEADED = TOML[1:-1].replace(", ", "\n")
WHY = 'As at version 1: without it, "p" would change.'
RETURNN = '#!rnn.py\nbackend = "torch"\né = 1; behavior_version = 21  # old\nlr = 1\n'


@pytest.fixture
def write(tmp_path):
    def run(suffix, text):
        path = tmp_path / f"train.{suffix}"
        path.write_bytes(text.encode())
        return path

    return run


# «a|b» is a before the migration, and b after it.
SPLICES = [
    ("toml", "behavior_version  = «1|5» # v«|\npool_ignore_pad = false  # WHY»\nlayers = [TOML]"),
    ("toml", "layers = [TOML]\n'behavior_version' = «0x1|5»«|\npool_ignore_pad = false  # WHY»"),
    (
        "toml",
        "layers = [TOML]\nbehavior_version = 'rfpad:«1|5»'«|\npool_ignore_pad = false  # WHY»\n",
    ),
    (
        "toml",
        "# top\n\n«|behavior_version = 5\npool_ignore_pad = false  # WHY\n\n»"
        "# pool\n[[layers]]\nHEADED",
    ),
    (
        "toml",
        "[x]\n«|[tool.rfpad]\nbehavior_version = 5\npool_ignore_pad = false  # WHY\n\n»"
        "[[tool.rfpad.layers]]\nHEADED",
    ),
    (
        "toml",
        "[[layers]]\nHEADED\n[rfpad] # c«|\nbehavior_version = 5\npool_ignore_pad = false  # WHY»",
    ),
    (
        "toml",
        "[tool]\n  rfpad.behavior_version = «1|5»\n«|  rfpad.pool_ignore_pad = false  # WHY\n»"
        "  rfpad.layers = [TOML]\n",
    ),
    (
        "toml",
        "«|rfpad.behavior_version = 5\nrfpad.pool_ignore_pad = false  # WHY\n»"
        "rfpad.layers = [TOML]\n",
    ),
    (
        "toml",
        "layers = [TOML]\n«|# pool_ignore_pad: WHY\n»"
        "rfpad = { behavior_version = «1|5, pool_ignore_pad = false» }\n",
    ),
    (
        "toml",
        "layers = [TOML]\n«|# pool_ignore_pad: WHY\n»"
        "rfpad = {«|behavior_version = 5, pool_ignore_pad = false»}\n",
    ),
    (
        "toml",
        "layers = [TOML]\nbehavior_version = «1|5»\npool_ignore_pad = false\n"
        "rf_use_consistent_same_padding = false\n",
    ),
    (
        "yaml",
        "😀: !x .nan\nrfpad:\n    behavior_version: «1|5»\n«|    pool_ignore_pad: false  # WHY\n»"
        "    layers: [JSON]\n",
    ),
    ("yaml", "---\n«|behavior_version: 5\npool_ignore_pad: false  # WHY\n»layers:\n- JSON\n"),
    (
        "yaml",
        "v: &v 1\nlayers: [JSON]\nbehavior_version: «*v|5\npool_ignore_pad: false  # WHY»\n",
    ),
    (
        "yaml",
        "b: &b\n  behavior_version: 1\nlayers: [JSON]\nrfpad:\n"
        "«|  behavior_version: 5\n  pool_ignore_pad: false  # WHY\n»  <<: *b\n",
    ),
    (
        "yaml",
        "«|# pool_ignore_pad: WHY\n»{behavior_version: «1|5, pool_ignore_pad: false», "
        "layers: [JSON]}\n",
    ),
    ("json", '{"layers":[JSON],"behavior_version":«1|5, "pool_ignore_pad": false»}\n'),
    (
        "json",
        '{\n\t«|"behavior_version": 5,\n\t"pool_ignore_pad": false,\n\t»"layers": [JSON]\n}',
    ),
]


@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
@pytest.mark.parametrize(("suffix", "template"), SPLICES, ids=range(len(SPLICES)))
def test_only_the_version_and_the_pin_are_written_and_only_once(
    write, suffix, template, bom, newline
):
    for name, text in (("TOML", TOML), ("HEADED", HEADED), ("JSON", json.dumps(POOL))):
        template = template.replace(name, text)
    template = bom + template.replace("WHY", WHY).replace("\n", newline)
    before, after = (re.sub(r"«([^|]*)\|([^»]*)»", side, template) for side in (r"\1", r"\2"))
    path = write(suffix, before)
    migration = migrate(path, None)
    assert path.read_bytes() == before.encode()
    migration.write()
    assert path.read_bytes().decode() == after
    assert migrate(path, None).diff == ""


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.text('a\n\r\x85\u2028\x1b"#=:', max_size=8))
def test_a_layers_name_stays_inside_the_comment(tmp_path_factory, name):
    path = tmp_path_factory.mktemp("names") / "a.yaml"
    path.write_text(f"behavior_version: 1\nlayers: [{json.dumps(POOL | {'name': 'p' + name})}]")
    lines = migrate(path, None).after.splitlines()
    assert len(lines) == 3
    assert lines[1].isprintable()


@pytest.mark.parametrize("end", ["", "\n", "\n" * 9])
@pytest.mark.parametrize("start", ["", "#\n" * 9])
def test_patch_applies_the_diff(write, start, end):
    path = write("toml", f"{start}layers = [{TOML}]\nbehavior_version = 1{end}")
    migration = migrate(path, "3")
    command = ["patch", "--fuzz=0", str(path)]
    assert "offset" not in subprocess.check_output(command, input=migration.diff, text=True)
    assert path.read_text() == migration.after


def test_without_layers_every_flag_on_the_way_is_pinned(write):
    migration = migrate(write("toml", "behavior_version = 2"), "4")
    assert str(migration.new) == "rfpad:4,pool_ignore_pad=false,rf_use_mask=false"
    assert migration.after.count("outputs might change") == 2


@pytest.mark.parametrize("to", [None, "latest", "1.9", "mxnet:1.9"])
def test_a_target_is_of_the_files_own_history(write, to):
    migration = migrate(write("yaml", "behavior_version: mxnet:1.0\n"), to)
    assert migration.after.startswith("behavior_version: mxnet:1.9\nglobal_pool_ignore_pad: false")


@pytest.mark.parametrize(
    ("suffix", "text", "to", "message"),
    [
        ("toml", "behavior_version = 3", "2", "never lowers"),
        ("toml", "behavior_version = 3", "mxnet:1.9", "one history"),
        ("toml", "behavior_version = 3", "5,rf_use_mask=true", "may change an output"),
        ("toml", "rf_use_mask = true", "5,rf_use_mask=false", "pins are kept"),
        ("yaml", "behavior_version: &v 1\nother: *v", None, "anchor"),
        ("yaml", "rfpad: &r {behavior_version: 1}\nother: *r", None, "anchor"),
        ("onnx", "", None, "rfpad check"),
        ("json", '{"nodes": [], "arg_nodes": [], "heads": []}', None, "model file"),
        ("py", "lr = 1", None, "unset"),
        ("py", RETURNN + "behavior_version = 22", None, "twice"),
    ],
)
def test_what_cannot_be_done_safely_is_refused(write, suffix, text, to, message):
    with pytest.raises(ConfigError, match=message):
        migrate(write(suffix, text), to)


def test_writing_keeps_the_mode_and_the_link(write, tmp_path):
    target, link = write("toml", "behavior_version = 4"), tmp_path / "link.toml"
    target.chmod(0o751)
    link.symlink_to(target.name)
    migrate(link, None).write()
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o751
    assert target.read_text().startswith("behavior_version = 5")


def test_a_file_that_changed_meanwhile_is_left_alone(write, tmp_path):
    migration = migrate(write("toml", "behavior_version = 4"), None)
    path = write("toml", "behavior_version = 3")
    with pytest.raises(ConfigError, match="has changed"):
        migration.write()
    assert (path.read_text(), os.listdir(tmp_path)) == ("behavior_version = 3", [path.name])


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_write_leaves_the_file_whole_and_nothing_else(write, tmp_path, monkeypatch, step):
    def fail(*_):
        raise OSError(28, "No space left on device")

    path = write("toml", "behavior_version = 4")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(ConfigError, match="No space left"):
        migrate(path, None).write()
    assert (path.read_text(), os.listdir(tmp_path)) == ("behavior_version = 4", [path.name])
