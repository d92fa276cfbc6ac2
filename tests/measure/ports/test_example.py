"""A Keras script and its first port to torch, which has four faults."""

import runpy
import sys

import rfpad
from tests.support.shared import shared


def test_the_four_faults_are_named_one_after_the_other(tmp_path, monkeypatch):
    folder = shared("faults/port")
    monkeypatch.chdir(tmp_path)

    def run(script, *fixes):
        monkeypatch.setattr(sys, "argv", [script, *fixes])
        with rfpad.snapshot(f"{script}.snapshot"):
            runpy.run_path(str(folder / script))
        return f"{script}.snapshot"

    old, fixes = run("keras_side.py"), []
    for module, advice, fix in [
        (
            "conv1",
            'rfpad.torch.Conv2d(3, 8, 3, stride=2, padding="same_upper", behavior=5)',
            "same",
        ),
        ("bn1", "Write eps=0.001", "eps"),
        ("pool1", 'rfpad.torch.AvgPool2d(3, stride=1, padding="same_upper", behavior=5)', "pool"),
        ("flat", "x.permute(0, 2, 3, 1)", "flat"),
    ]:
        report = rfpad.compare(old, run("torch_side.py", *fixes))
        assert (report.verdict, report.module, report.old_module) == ("changes", module, module)
        assert advice in str(report)
        fixes.append(fix)
    assert rfpad.compare(old, run("torch_side.py", *fixes)).verdict == "same"
    assert rfpad.compare(old, run("torch_side.py", *fixes, "nhwc")).verdict == "same"
