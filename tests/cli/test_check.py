import os
import pty
import subprocess
import sys

import pytest
import yaml

from tests.support.cli import POOL, SUBSAMPLE, config_file, rfpad_cli
from tests.support.shared import ROOT

STEADY = POOL | {"padding": 0}


@pytest.mark.parametrize(("layers", "status"), [([STEADY], 0), ([STEADY, POOL], 1), ([], 3)])
def test_the_exit_status_is_the_verdict(tmp_path, layers, status):
    assert rfpad_cli("check", config_file(tmp_path, *layers)).status == status


def test_the_json_report_has_the_documented_keys(tmp_path):
    path = config_file(tmp_path, SUBSAMPLE, STEADY)
    report = rfpad_cli("check", path, "--format", "json").json
    (file,) = report["files"]
    assert report["format"] == 1
    assert file.items() >= {"path": str(path), "from": "rfpad:1", "to": "rfpad:5"}.items()
    changed, steady = file["layers"]
    assert changed["witness"].keys() == {"op", "args", "from", "to"}
    assert steady.items() >= {"verdict": "unchanged", "flags": [], "witness": None}.items()


def test_numbers_that_json_lacks_are_strings(tmp_path):
    path = config_file(tmp_path, POOL | {"kernel": 1, "nonnegative": True})
    (layer,) = rfpad_cli("check", path, "--format", "json").json["files"][0]["layers"]
    assert layer["witness"]["to"] == [[["-inf", 1, "-inf"]]]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.toml", None, "no such file"),
        ("a.toml", "", "empty"),
        ("a.json", '{"behavior_version": 1, "lay', "JSON"),
        ("a.onnx", "behavior_version = 1", "ONNX"),
        ("a.txt", "behavior_version = 1", "type of file"),
        ("a.toml", "behavior_version = true", "behavior"),
        ("a.toml", '[[layers]]\nname = "cut short"', "op is missing"),
        ("a.toml", '[[layers]]\ntype = "conv"\nkernel_size = 3', "op is missing"),
        ("a.toml", "rf_use_mask = true\n[train]\nrf_use_mask = false", "not read"),
        ("a.toml", '[[layers]]\nop = "conv"\nkernel = 0', "kernel is 0"),
        ("a.toml", '[[layers]]\nop = "conv"\nkernel = 3\nstride = -1', "stride is -1"),
        ("a.toml", '[[layers]]\nop = "conv"\nkernel = 99999999', "limit"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_file(tmp_path, name, content, words):
    path = tmp_path / name
    if content is not None:
        path.write_text(content)
    status, out, err = rfpad_cli("check", path, "--from", 2)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith(str(path))
    assert words in err


@pytest.mark.parametrize("option", [("--to", "6"), ("--from", "latest"), ("--to", "mxnte:1.0")])
def test_a_wrong_behavior_is_bad_usage(tmp_path, option):
    status, _, err = rfpad_cli("check", config_file(tmp_path, POOL), *option)
    assert status == 2
    assert err.startswith(option[0])


def test_a_bad_file_does_not_hide_the_others(tmp_path):
    status, out, _ = rfpad_cli("check", tmp_path / "gone.toml", config_file(tmp_path, POOL))
    assert status == 2
    assert "1 of 1 layer changes" in out


def test_a_directory_is_searched_for_files_that_concern_rfpad(tmp_path):
    for folder in ("deep", ".venv"):
        (tmp_path / folder).mkdir()
        config_file(tmp_path / folder, POOL)
    (tmp_path / "package.json").write_text('{"name": "unrelated"}')
    (tmp_path / "setup.py").write_text("raise SystemExit")
    files = rfpad_cli("check", tmp_path, "--format", "json").json["files"]
    assert [file["path"] for file in files] == [str(tmp_path / "deep" / "model.toml")]


def test_a_directory_with_nothing_to_check_is_not_called_unchanged(tmp_path):
    assert rfpad_cli("check", tmp_path).status == 2


def test_the_pre_commit_hook_passes_over_unrelated_files(tmp_path):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    command = hook["entry"].split()[1:]
    (other := tmp_path / "other.json").write_text("[1]")
    assert rfpad_cli(*command, other).status == 0
    assert rfpad_cli(*command, other, config_file(tmp_path, POOL)).status == 1


def test_a_fault_of_our_own_is_no_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr("rfpad.cli.check.check_each_toolkit", lambda *_: 1 / 0)
    assert rfpad_cli("check", config_file(tmp_path)).status == 2


def test_check_imports_neither_framework():
    code = (
        "import sys, rfpad.cli; status = rfpad.cli.main(['check', 'examples/asr.toml']);"
        "sys.exit(10 * len({'torch', 'tensorflow', 'onnx'} & set(sys.modules)) + status)"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).returncode == 1
    )


def test_a_terminal_gets_colour_and_a_progress_bar(tmp_path):
    paths = [config_file(tmp_path, POOL | {"name": "[red]x"}, name=f"{i}.toml") for i in range(2)]
    ours, theirs = pty.openpty()
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"}
    command = [sys.executable, "-m", "rfpad", "check", *paths]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        while b"unchanged" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert all(part in shown for part in (b"Checking", b"\x1b[1;31m", b"[red]x"))


def test_a_directory_search_finds_layers_that_pin_no_version(tmp_path):
    (tmp_path / "model.yaml").write_text("layers: [{op: max_pool, kernel: 3, padding: 1}]")
    assert rfpad_cli("check", tmp_path).status == 1


def test_a_misspelt_pin_in_a_returnn_config_is_pointed_out(tmp_path):
    (path := tmp_path / "returnn.config").write_text("behavior_version = 22\nrf_use_maks = False")
    assert (
        'ignores rf_use_maks (line 2). Did you mean "rf_use_mask"?' in rfpad_cli("check", path).out
    )


def test_a_directory_search_follows_links_and_survives_a_loop(tmp_path):
    for name in ("configs", "elsewhere"):
        (tmp_path / name).mkdir()
    config_file(tmp_path / "configs", STEADY)
    config_file(tmp_path / "elsewhere", POOL)
    (tmp_path / "configs/linked").symlink_to("../elsewhere")
    (tmp_path / "elsewhere/back").symlink_to("../configs")
    (tmp_path / "configs/gone").symlink_to("../unmounted")
    done = rfpad_cli("check", tmp_path / "configs", "--format", "json")
    assert [each["verdict"] for each in done.json["files"]] == ["unchanged", "changes"]
    assert "gone: passed over" in done.err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="the system has no /dev/full")
@pytest.mark.parametrize(
    ("stream", "arguments"),
    [("stderr", ["missing.toml"]), ("stderr", ["--typo"]), ("stdout", ["examples/asr.toml"])],
)
def test_a_full_stream_is_a_failure_and_no_verdict(stream, arguments):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "rfpad", "check", *arguments]
        assert subprocess.run(command, cwd=ROOT, **{stream: full}).returncode == 2
