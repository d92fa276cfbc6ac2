import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import rfpad
from rfpad.measure.snapshots import storage, writer
from tests.support.shared import ROOT
from tests.support.snapshots import Function, compare_runs

STORED = ROOT / "tests" / "fixtures" / "snapshots" / "format-1.snapshot"


def stored_run(slope=0.25, fill=0.0):
    """What the stored snapshot recorded. Its numbers are exact on any processor."""
    x = (torch.arange(2 * 1500 * 4) % 37 - 18.0).reshape(2, 1500, 4)
    mask = torch.arange(1500) < torch.tensor([[1500], [900]])
    linear = nn.Linear(4, 3)
    linear.load_state_dict({"weight": x[0, :3], "bias": x[1, 0, :3]})

    def forward(model, x, attention_mask):
        return {"y": model.act(model.linear(x)).masked_fill(~attention_mask[..., None], fill)}

    Function(forward, linear=linear, act=nn.LeakyReLU(slope))(x, attention_mask=mask)


@pytest.mark.parametrize(
    ("change", "verdict", "module"),
    [({}, "same", None), ({"fill": 5.0}, "unknown", None), ({"slope": 0.5}, "changes", "act")],
)
@pytest.mark.parametrize(
    "stored", sorted(STORED.parent.glob("format-?.snapshot")), ids=lambda path: path.stem
)
def test_a_stored_snapshot_compares_with_one_of_today(tmp_path, stored, change, verdict, module):
    with rfpad.snapshot(tmp_path / "new"):
        stored_run(**change)
    for paths in [(stored, tmp_path / "new"), (tmp_path / "new", stored)]:
        report = rfpad.compare(*paths)
        assert report.verdict == verdict
        assert report.module == module
        assert ("format 1 holds only" in str(report)) == (stored == STORED)
        declared = rfpad.compare(*paths, padding="attention_mask")
        assert declared.verdict == verdict.replace("unknown", "same")


def stored_results(path, word="cat", field=1, cell=2.0, kept=3):
    """What format-2-results.snapshot recorded: each kind of result that format 1 lacked."""
    with rfpad.snapshot(path) as snapshot:
        print("label", word)
        Path("scores.json").write_text(json.dumps({"errors": field}))
        np.save("cells.npy", np.arange(5000.0) * cell)
        snapshot.keep("count", kept)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"word": "dog"}, "printed"),
        ({"field": 7}, "file"),
        ({"cell": 2.5}, "file"),
        ({"kept": 4}, "kept"),
    ],
)
def test_stored_text_files_and_kept_values_compare_with_todays(
    tmp_path, monkeypatch, change, cause
):
    monkeypatch.chdir(tmp_path)
    stored_results("new", **change)
    report = rfpad.compare(STORED.with_name("format-2-results.snapshot"), "new")
    assert (report.verdict, report.cause) == ("changes" if change else "same", cause)


def rewritten(edit):
    return gzip.compress(edit(gzip.decompress(STORED.read_bytes())))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: b"", "no rfpad snapshot"),
        (lambda: pickle.dumps({}), "no rfpad snapshot"),
        (lambda: gzip.compress(b"{}"), "no rfpad snapshot"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda: STORED.read_bytes()[:-3], "damaged"),
        (lambda: STORED.read_bytes().replace(b"\n", b"\r\n"), "damaged"),
        (lambda: rewritten(lambda text: text.replace(b":1}", b":99}", 1)), "Upgrade rfpad"),
        (lambda: rewritten(lambda text: text.replace(b":1}", b":null}", 1)), "damaged"),
        (lambda: rewritten(lambda text: text[: text.index(b"\n") + 1]), "damaged"),
        (lambda: rewritten(lambda text: text[: text.rindex(b'{"record":"run"')]), "damaged"),
        (lambda: rewritten(lambda text: text.replace(b'"y":', b'"y":99')), "damaged"),
        (lambda: rewritten(lambda text: text + b"[" * 100_000), "damaged"),
        (lambda: rewritten(lambda text: text + b" " * 2**21), "more than 1 MiB"),
    ],
)
def test_a_bad_file_gets_an_error_that_names_it(tmp_path, monkeypatch, content, words):
    monkeypatch.setattr(storage, "MAX_BYTES", 2**20)
    (tmp_path / "bad").write_bytes(content())
    with pytest.raises(rfpad.ConfigError, match=f"bad: .*{words}"):
        rfpad.compare(STORED, tmp_path / "bad")


@settings(max_examples=40)
@given(st.data())
def test_any_damaged_byte_is_noticed(tmp_path_factory, data):
    content = bytearray(STORED.read_bytes())
    content[data.draw(st.integers(10, len(content) - 1))] ^= 0xFF  # gzip's header has spare bytes.
    (path := tmp_path_factory.mktemp("damaged") / "bad").write_bytes(content)
    with pytest.raises(rfpad.ConfigError):
        rfpad.compare(STORED, path)


def test_a_file_that_cannot_be_written_is_refused_before_the_block(tmp_path):
    with pytest.raises(rfpad.ConfigError, match="cannot be written"):
        rfpad.snapshot(tmp_path / "missing" / "a").__enter__()


@pytest.mark.parametrize("is_written_meanwhile", [False, True])
def test_a_file_that_is_no_snapshot_is_not_replaced(tmp_path, is_written_meanwhile):
    path = tmp_path / "model.pt"
    path.write_text("" if is_written_meanwhile else "weights")
    with pytest.raises(rfpad.ConfigError, match="no snapshot would be lost"), rfpad.snapshot(path):
        path.write_text("weights")
    assert path.read_text() == "weights"


@pytest.mark.parametrize("secret", ["hf_AbCdEfGhIjKlMnOpQrStUvWxYzAbCdEfGh", "swordfish"])
def test_no_text_of_a_model_or_key_in_a_file_is_stored_readably(tmp_path, monkeypatch, secret):
    monkeypatch.chdir(tmp_path)
    model = Function(lambda m, x, key: (m.up(x), key), up=nn.Upsample(2, mode="linear"))
    model.api_token = model.up.note = secret
    with rfpad.snapshot("a") as snapshot:
        snapshot.keep("key", model(torch.ones(1, 1, 1), key=secret))
        Path("arguments.json").write_text(json.dumps({"hub": {"token": secret}}))
        Path(".env").write_text(f"PASSWORD={secret}")
    content = gzip.decompress(Path("a").read_bytes())
    assert secret.encode() not in content
    assert b"'linear'" in content
    (call,) = storage.read_snapshot("a").calls
    assert not call.call.inputs["key"].whole.sample.size


def test_a_result_of_any_size_gives_a_file_that_opens_and_hides_no_change(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SUMMARIZED_BYTES", 50_000)
    monkeypatch.setattr(writer, "LISTED_BYTES", 100_000)
    monkeypatch.setattr(storage, "MAX_BYTES", 2**21)

    def run(count, last):
        return lambda: Function(lambda _: [*torch.randn(count, 1000), torch.ones(1) * last])()

    for count in (400, 20_000):
        assert compare_runs(tmp_path, run(count, 1), run(count, 1)).verdict == "same"
        assert compare_runs(tmp_path, run(count, 1), run(count, 2)).verdict == "unknown"
