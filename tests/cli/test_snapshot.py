import subprocess
import sys

import pytest

from tests.support.cli import rfpad_cli
from tests.support.returnn_programs import RNN_PY, TRAINING_CONFIG
from tests.support.shared import shared

SCRIPT = """\
import os, sys, torch
os.chdir("elsewhere")
model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.LeakyReLU(float(sys.argv[1])))
print(model(-torch.ones(1)).shape)
"""


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    def run(output, *arguments, code=SCRIPT):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "elsewhere").mkdir(exist_ok=True)
        (tmp_path / "run.py").write_text(code)
        return rfpad_cli("snapshot", "--output", output, "run.py", *arguments)

    return run


def test_the_exit_status_is_the_verdict(snapshot):
    status, out, err = snapshot("old", 0.1)
    assert (status, out) == (0, "torch.Size([1])\n")
    assert err.startswith(
        "old: stored 1 call of a model and 1 printed line\n  It holds the printed"
    )
    snapshot("new", 0.2)
    assert snapshot("empty", code="").status == 3
    others = ["old", "new", "run.py", "empty"]
    assert [rfpad_cli("compare", "old", other).status for other in others] == [0, 1, 2, 1]
    assert rfpad_cli("compare", "empty", "empty").status == 3
    assert rfpad_cli("compare", "old", "new").out.splitlines() == [
        "changes: 1 (LeakyReLU) moves by 100.0%",
        "  The model's output moves by 100.0%.",
        "  Its negative_slope was 0.1, and is 0.2.",
    ]
    report = rfpad_cli("compare", "old", "new", "--format", "json").json
    assert (report["verdict"], report["module"]) == ("changes", "1")


def test_a_change_outside_the_models_points_to_upgrade_if_a_package_moved(snapshot):
    for name, release, result in [
        ("old", "1.0", "cat"),
        ("new", "2.0", "dog"),
        ("edit", "1.0", "dog"),
    ]:
        code = "import sys, types\nsys.modules['lib'] = lib = types.ModuleType('lib')\n"
        snapshot(name, code=f"{code}lib.__version__ = '{release}'\nprint('{result}')")
    assert "rfpad upgrade" in rfpad_cli("compare", "old", "new").out
    assert "rfpad upgrade" not in rfpad_cli("compare", "old", "edit").out


@pytest.mark.parametrize(
    ("code", "words"),
    [("float('no number')", "raised ValueError"), ("import os; os._exit(0)", "through os._exit")],
)
def test_a_script_that_fails_leaves_the_old_snapshot(snapshot, tmp_path, code, words):
    snapshot("old", code="print(1)")
    kept = (tmp_path / "old").read_bytes()
    outcome = snapshot("old", code=code)
    assert outcome.status == 2
    assert f"{words}, so no snapshot was written" in outcome.err
    assert (tmp_path / "old").read_bytes() == kept


def test_files_at_other_paths_among_the_arguments_line_up(snapshot, tmp_path_factory):
    code = "import sys; f = open(sys.argv[1].removeprefix('--to='), 'w'); f.write(sys.argv[2])"
    for name, value in [("a", 1), ("b", 1), ("c", 2)]:
        snapshot(name, f"--to={tmp_path_factory.mktemp('out')}/{name}.txt", value, code=code)
    assert [rfpad_cli("compare", "a", other).status for other in "bc"] == [0, 1]


@pytest.mark.parametrize("output", ["run.py", ".", "missing/old"])
def test_a_bad_output_is_refused_before_the_script_runs(snapshot, output):
    outcome = snapshot(output, 0.1)
    assert (outcome.status, outcome.out) == (2, "")
    assert "Name another" in outcome.err


@pytest.mark.survey
def test_returnns_version_29_changes_the_conformers_batch_norm(tmp_path):
    script = shared("samples/returnn_conformer.py")
    for version in ("28", "29"):
        command = ["snapshot", "--output", tmp_path / version, script, version, "train=true"]
        subprocess.run([sys.executable, "-m", "rfpad", *command], check=True)
    report = rfpad_cli("compare", tmp_path / "28", tmp_path / "29", "--format", "json").json
    assert (report["module"], report["kind"]) == ("layers.0.conv_block.norm", "BatchNorm")
    assert (report["cause"], report["behavior"]) == ("computation", ["returnn:28", "returnn:29"])


@pytest.mark.survey
@pytest.mark.parametrize("workers", [0, 1])
def test_two_training_runs_of_the_real_returnn_are_the_same(tmp_path, workers):
    (tmp_path / "rnn.py").write_text(RNN_PY)
    (tmp_path / "train.py").write_text(TRAINING_CONFIG.replace("WORKERS", str(workers)))
    for name in ("old", "new"):
        command = [
            sys.executable,
            "-m",
            "rfpad",
            "snapshot",
            "--output",
            name,
            "rnn.py",
            "train.py",
        ]
        subprocess.run(command, cwd=tmp_path, check=True)
    assert rfpad_cli("compare", tmp_path / "old", tmp_path / "new", "--ignore", "pid").status == 0
