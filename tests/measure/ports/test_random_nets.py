import itertools
import re

import numpy as np
import pytest

import rfpad
from rfpad.measure.snapshots.comparison.tolerance import Tolerance
from tests.support.ports import ACTIVATIONS, Step, random_net, record_net, step_of, with_fault

FRAMEWORKS = ("torch", "keras", "onnx")


@pytest.mark.parametrize("seed", [0, 5, 7, 8])
def test_a_right_port_is_same_and_a_fault_is_traced_in_every_pair(tmp_path, seed):
    steps, x = random_net(seed)
    right = {name: record_net(tmp_path / name, name, steps, x) for name in FRAMEWORKS}
    for new, offset in itertools.product(FRAMEWORKS, range(2)):
        wrong, index, said = with_fault(steps, 10 * seed + offset, new)
        path, op = record_net(tmp_path / "wrong", new, wrong, x), steps[index].op
        is_fused = new == "keras" and op in ACTIVATIONS and steps[index - 1].op in ("conv", "dense")
        holder = index - (is_fused or (new, op) == ("onnx", "norm"))
        for old in set(FRAMEWORKS) - {new}:
            assert rfpad.compare(right[old], right[new]).verdict == "same"
            report = rfpad.compare(right[old], path)
            assert (report.verdict, step_of(report.module)) == ("changes", holder), report
            assert re.search(said, str(report)), report


def test_keras_2_is_seen(tmp_path):
    pytest.importorskip("tf_keras")
    steps, x = random_net(1)
    old = record_net(tmp_path / "old", "tf_keras", steps, x)
    assert rfpad.compare(old, record_net(tmp_path / "new", "torch", steps, x)).verdict == "same"
    assert rfpad.compare(old, record_net(tmp_path / "new", "keras", steps, x)).verdict == "same"
    steps[1].eps = 1e-5
    for new, name in (("torch", "eps"), ("keras", "epsilon")):
        report = rfpad.compare(old, record_net(tmp_path / "new", new, steps, x))
        assert (report.old_module, report.module) == ("keras1", f"{new}1")
        assert report.options[name] == ("0.001", "1e-05")


def test_the_plot_shows_rounding_up_to_the_fault_and_changes_after_it(tmp_path):
    steps, x = random_net(0)
    old = record_net(tmp_path / "old", "keras", steps, x)
    index = [i for i, step in enumerate(steps) if step.op == "conv"][2]
    steps[index].weight = -steps[index].weight
    report = rfpad.compare(old, record_net(tmp_path / "new", "torch", steps, x))
    rows = [(step_of(layer.module), layer.differs) for layer in report.layers[:-1]]
    assert len(rows) > len(steps) / 2
    assert all(differs == (step >= index) for step, differs in rows)
    (axes,) = report.plot().axes
    assert len(axes.patches) == len(report.layers)


def test_the_work_grows_linearly_with_the_number_of_layers(tmp_path, monkeypatch):
    (steps, x), judge, counts = random_net(0), Tolerance._judge, []
    conv, rng = [step for step in steps if step.op == "conv"][1], np.random.default_rng(0)

    def block():
        weight = rng.permutation(conv.weight.ravel()).reshape(conv.weight.shape)
        return [Step(**vars(conv) | {"weight": weight}), Step(op="tanh")]

    def counting(*arguments):
        counts[-1] += 1
        return judge(*arguments)

    monkeypatch.setattr(Tolerance, "_judge", counting)
    for depth in (20, 80):
        net = steps[:3] + [step for _ in range(depth) for step in block()]
        paths = [record_net(tmp_path / name, name, net, x) for name in ("torch", "onnx")]
        counts.append(0)
        rfpad.compare(*paths)
    assert counts[1] <= 5 * counts[0]
