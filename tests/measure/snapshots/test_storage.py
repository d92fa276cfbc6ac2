import gzip
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import rfpad
from rfpad.measure.snapshots import storage
from tests.support.shared import ROOT
from tests.support.snapshots import Function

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
    [({}, "same", None), ({"fill": 5.0}, "same", None), ({"slope": 0.5}, "changes", "act")],
)
def test_a_snapshot_of_format_1_compares_with_one_of_today(tmp_path, change, verdict, module):
    with rfpad.snapshot(tmp_path / "new"):
        stored_run(**change)
    report = rfpad.compare(STORED, tmp_path / "new")
    assert (report.verdict, report.module) == (verdict, module)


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
        (lambda: rewritten(lambda text: text.replace(b":1}", b":2}", 1)), "Upgrade rfpad"),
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
