"""The pins of audit and of bisect are tried in the real RETURNN, and must keep every bit."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import rfpad
from tests.support import returnn_programs
from tests.support.cli import rfpad_cli
from tests.support.returnn_frontend import returnn_at
from tests.support.shared import ROOT, shared

pytestmark = [
    pytest.mark.survey,
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
    pytest.mark.usefixtures("tensorflow_hidden"),
]

TORCH = "returnn-torch"
FRONTS = ["none", "batch_norm", "stft", "window"]
OLD_DECODER = {"share_embedding": False, "input_embedding_scale": 1.0, "input_dropout": 0.0}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "backends")]))
    monkeypatch.chdir(tmp_path)


def report_of(command, *script):
    """Run `rfpad audit` or `rfpad bisect`, and return its JSON report."""
    options = [command, "--format", "json", "--output", "report.json"]
    done = subprocess.run([sys.executable, "-m", "rfpad", *options, *script], capture_output=True)
    assert done.returncode in (1, 3), done.stderr.decode()[-3000:]
    report = json.loads(Path("report.json").read_text())
    return report["files"][0] if command == "audit" else report


def conformer(version, front, train, **pins):
    run = runpy.run_path(str(shared("samples/returnn_conformer.py")))["run"]
    with returnn_at(TORCH, version, **pins):
        return run(front=front, train=train)[0].tobytes()


def decoder(version, arguments, **pins):
    Path("decoder.py").write_text(returnn_programs.DECODER)
    with returnn_at(TORCH, version, **pins):
        return runpy.run_path("decoder.py")["run"](**arguments).tobytes()


def write_training(version=21, workers=0, **pins):
    text = returnn_programs.TRAINING_CONFIG.replace("WORKERS", str(workers))
    lines = [f"{key} = {value}" for key, value in {"behavior_version": version, **pins}.items()]
    Path("train.config").write_text(text.replace("behavior_version = 21", "\n".join(lines)))
    Path("rnn.py").write_text(returnn_programs.RNN_PY)


def weights_after_training():
    """Run rnn.py for an epoch of a few steps, and return the checkpoint's weights."""
    import torch

    folder = f"model-{len(os.listdir())}"
    environment = os.environ | {"MODEL": folder}
    command = [sys.executable, "rnn.py", "train.config"]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    checkpoint = torch.load(f"{folder}/epoch.001.pt", weights_only=False)
    assert checkpoint["step"] >= 3
    return {name: value.numpy().tobytes() for name, value in checkpoint["model"].items()}


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("front", FRONTS)
def test_the_audits_pins_keep_the_conformer_from_21_to_38(front, train):
    with rfpad.audit() as report:
        audited = conformer(21, front, train)
    assert (str(report.old), str(report.new)) == (f"{TORCH}:21", f"{TORCH}:38")
    assert audited == conformer(21, front, train) == conformer(38, front, train, **report.pins)
    assert audited != conformer(38, front, train)
    met = {flag.since for flag in report.flags if flag.verdict != "unchanged"}
    assert met == {23, 24, 29, 34}
    assert "rf_use_mask" not in report.pins
    assert (f"rf_use_mask_{front}" in report.pins) == (front in ("stft", "window"))


def test_the_audits_pins_and_steps_keep_a_transformer_decoder_from_19():
    with rfpad.audit() as report:
        audited = decoder(19, {})
    (keyless,) = (flag for flag in report.flags if flag.keep)
    assert keyless.since == 20
    assert all(f"{name}={value}" in keyless.keep for name, value in OLD_DECODER.items())
    assert keyless.name not in report.pins
    assert audited == decoder(38, OLD_DECODER, **report.pins) != decoder(38, {}, **report.pins)
    with rfpad.audit() as report:
        decoder(19, OLD_DECODER)
    assert not any(flag.keep for flag in report.flags)


def test_bisect_gives_the_step_that_keeps_a_transformer_decoder_from_19():
    Path("decoder.py").write_text(returnn_programs.DECODER)
    report = report_of("bisect", "decoder.py", "19", "y.npy")
    assert ([flag["since"] for flag in report["flags"]], report["doubts"]) == ([20], [])
    assert "share_embedding=False" in report["steps"]["transformer_decoder_defaults"]
    assert decoder(19, {}) == decoder(38, OLD_DECODER, **report["pins"])


def test_attention_dropout_is_pinned_to_true_from_18():
    with rfpad.audit() as report:
        audited = decoder(18, OLD_DECODER)
    assert report.pins["rf_att_dropout_broadcast"] is True
    assert audited == decoder(38, OLD_DECODER, **report.pins) != decoder(38, OLD_DECODER)


def test_the_pins_of_audit_and_of_migrate_keep_a_training_run_with_a_worker():
    write_training(workers=1)
    expected, report = weights_after_training(), report_of("audit", "rnn.py", "train.config")
    met = {flag["since"] for flag in report["flags"] if flag["verdict"] != "unchanged"}
    assert met == {23, 24, 28, 29, 31, 34, 37}
    assert rfpad.migrate("train.config", write=True).new.version == 38
    assert weights_after_training() == expected
    write_training(workers=1)
    run = ["--write", "--run", "rnn.py", "train.config"]
    done = rfpad_cli("migrate", "train.config", "--format", "json", *run)
    assert done.json["pins"] == report["pins"]
    assert weights_after_training() == expected
    write_training(38, workers=1)
    assert weights_after_training() != expected
