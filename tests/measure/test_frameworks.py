import keras
import numpy as np
import onnxruntime
import pytest
import returnn.frontend as rf
import tensorflow as tf
import torch
from onnx import TensorProto, helper
from returnn.tensor import Dim, Tensor

from tests.support.snapshots import compare_runs

X = np.random.default_rng(0).normal(size=(2, 6, 3)).astype("float32")


def keras_model(epsilon=1e-3):
    keras.utils.set_random_seed(0)
    norm = keras.layers.LayerNormalization(epsilon=epsilon, name="norm")
    block = keras.Sequential([keras.layers.Conv1D(4, 3), norm], name="block")
    return keras.Sequential([keras.Input((None, 3)), block, keras.layers.GRU(2)])


def fit(model):
    model.compile("sgd", "mse")
    model.fit(X, X[:, 0, :2], epochs=2, verbose=0)


@pytest.mark.parametrize("use", [lambda m: m(X), lambda m: m.predict(X, verbose=0), fit])
def test_a_keras_layer_is_named_by_its_path(tmp_path, use):
    def run(*epsilon):
        return lambda: use(keras_model(*epsilon))

    assert compare_runs(tmp_path, run(), run()).verdict == "same"
    report = compare_runs(tmp_path, run(), run(1e-2))
    assert (report.module, report.cause) == ("block/norm", "computation")
    assert not tf.config.functions_run_eagerly()


def test_what_evaluate_returns_is_a_result(tmp_path):
    def run(loss):
        (model := keras_model()).compile("sgd", loss)
        model.evaluate(X, X[:, 0, :2], verbose=0)

    report = compare_runs(tmp_path, lambda: run("mse"), lambda: run("mae"))
    assert (report.verdict, report.kind) == ("changes", "Sequential.evaluate")


@pytest.mark.parametrize("verbose", [1, 2])
def test_the_progress_bars_of_keras_are_no_result(tmp_path, verbose):
    def run():
        (model := keras_model()).compile("sgd", "mse")
        model.fit(X, X[:, 0, :2], batch_size=1, epochs=2, verbose=verbose, validation_split=0.5)
        print(model.predict(X).shape)

    report = compare_runs(tmp_path, run, run)
    assert report.verdict == "same"
    assert report.compared["lines"] == 3


def test_two_saved_copies_of_a_keras_model_differ_only_in_their_date(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = []
    for _ in range(2):
        keras.backend.clear_session()  # Both models get the same names.
        models.append(keras_model())
    saves = [lambda model=model: model.save("model.keras") for model in models]
    report = compare_runs(tmp_path, *saves, ignore="date_saved")
    assert (report.verdict, report.compared["files"]) == ("same", 1), report


def test_cells_that_a_keras_mask_hides_do_not_count(tmp_path):
    def run(fill):
        x = np.where(np.arange(6)[:, None] < 4, X, fill).astype("float32")
        keras.utils.set_random_seed(0)
        relu = keras.layers.ReLU()
        tensor = tf.constant(x)
        tensor._keras_mask = tf.constant(x[..., 0] != fill)
        return lambda: relu(tensor)

    assert compare_runs(tmp_path, run(5.0), run(7.0)).verdict == "same"


def session(alpha):
    tensors = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, X.shape)] for name in "xy"]
    node = helper.make_node("LeakyRelu", ["x"], ["y"], alpha=alpha)
    graph = helper.make_graph([node], "graph", *tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString())


def run_bound(session):
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(
    "use",
    [
        lambda s: s.run(None, {"x": X}),
        lambda s: s.run(output_names=["y"], input_feed={"x": X}),
        run_bound,
    ],
)
def test_the_outputs_of_an_onnx_runtime_session_are_compared(tmp_path, use):
    def run(alpha):
        return lambda: np.testing.assert_allclose(use(session(alpha)), [np.maximum(X, alpha * X)])

    assert compare_runs(tmp_path, run(0.5), run(0.5)).verdict == "same"
    report = compare_runs(tmp_path, run(0.5), run(0.25))
    node = "" if use is run_bound else "y"  # A binding does not show its inputs.
    assert (report.verdict, report.module, report.weights) == ("changes", node, ("model file",))


@pytest.mark.usefixtures("tensorflow_hidden")
@pytest.mark.parametrize(("position", "verdict"), [(3, "changes"), (4, "same")])
def test_returnn_modules_are_compared_on_the_cells_that_their_dims_call_real(
    tmp_path, position, verdict
):
    def run(value):
        class Spoil(rf.Module):
            def __call__(self, x):
                x = x.copy_template()
                x.raw_tensor = torch.tensor(X)
                x.raw_tensor[1, position] = value
                return x.copy_transpose(x.dims[::-1]) if value else x

        rf.select_backend_torch()
        batch = Dim(2, name="batch")
        sizes = Tensor("n", [batch], "int32", raw_tensor=torch.tensor([6, 4], dtype=torch.int32))
        dims = [batch, Dim(sizes, name="time"), Dim(3, name="feature")]
        rf.Sequential(Spoil(), rf.tanh)(Tensor("x", dims, "float32", raw_tensor=torch.tensor(X)))

    report = compare_runs(tmp_path, lambda: run(0), lambda: run(1))
    assert (report.verdict, report.module) == (verdict, "0" if verdict == "changes" else None)
    assert "__init_subclass__" not in vars(rf.Module)
