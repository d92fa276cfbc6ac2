import numpy as np
import onnx.parser
import onnxruntime
import pytest

import rfpad
from rfpad.measure.frameworks import onnx_graph
from rfpad.measure.snapshots import recorder

X = {"x": np.float32([[[1, 2, 3, 4, 5]]])}


def session(body, weights=""):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> net (float[1, 1, 5] x) => (float[1, 1, n] y) '
        f"{weights} {{ {body} }}"
    )
    return onnxruntime.InferenceSession(model.SerializeToString())


def compared(folder, old, new):
    for name, model in (("old", old), ("new", new)):
        with rfpad.snapshot(folder / name):
            model.run(None, X)
    return rfpad.compare(folder / "old", folder / "new")


def test_a_change_is_traced_to_its_node_across_many_nodes(tmp_path):
    steps = " ".join(f"t{n + 1} = Sin(t{n})" for n in range(40))
    body = "t0 = Tanh(x) %s [leak] b = LeakyRelu<alpha=%s>(n) y = Add(b, t0)"
    report = compared(tmp_path, *(session(body % (f"{steps} n = Neg(t40)", a)) for a in (0.1, 0.2)))
    assert (report.verdict, report.module, report.kind) == ("changes", "leak", "LeakyRelu")
    assert report.options == {"alpha": ("0.1", "0.2")}


def test_a_node_without_a_name_goes_by_its_output_and_has_its_weights(tmp_path):
    body = "a = Tanh(x) b = Mul(a, gain) y = Sigmoid(b)"
    report = compared(tmp_path, *(session(body, f"<float[1] gain = {{{g}}}>") for g in (2.0, 3.0)))
    assert (report.module, report.cause) == ("b", "weights")


def test_the_nodes_after_a_branch_are_seen(tmp_path):
    body = """a = Tanh(x) go = Constant<value = bool {1}>()
        b = If(go) <then_branch = g () => (float[1, 1, 5] p) { p = Neg(a) },
                    else_branch = h () => (float[1, 1, 5] q) { q = Abs(a) }>
        y = Elu<alpha=%s>(b)"""
    assert compared(tmp_path, session(body % 1.0), session(body % 2.0)).module == "y"


@pytest.mark.parametrize("fault", ["raises", "other values"])
def test_the_verdict_rests_on_the_session_alone(tmp_path, monkeypatch, fault):
    model = session("a = Tanh(x) y = Sigmoid(a)")
    with rfpad.snapshot(tmp_path / "old"):
        expected = model.run(None, X)

    def run(self, names, feed):
        if fault == "raises":
            raise RuntimeError("no kernel")
        return [np.ones((1, 1, 5), np.float32) for _ in names]

    monkeypatch.setattr(onnx_graph.PartialSession, "run", run)
    with rfpad.snapshot(tmp_path / "new"):
        assert np.array_equal(model.run(None, X), expected)
    assert rfpad.compare(tmp_path / "old", tmp_path / "new").verdict == "same"


def test_nodes_do_not_run_again_once_they_are_no_longer_recorded(tmp_path, monkeypatch):
    runs = []
    monkeypatch.setattr(recorder, "DETAILED_BYTES", 0)
    monkeypatch.setattr(onnx_graph.Graph, "outputs_of", lambda *args: runs.append(args))
    with rfpad.snapshot(tmp_path / "old"):
        session("a = Tanh(x) y = Sigmoid(a)").run(None, X)
    assert not runs
