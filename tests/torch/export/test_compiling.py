"""One compiled or exported graph serves every batch size and length."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn

from rfpad.torch import convert, with_lengths
from tests.support.exporting import Calling, assert_as_alone, joined, rows_of
from tests.survey import ARCHITECTURES

DYNAMIC = torch.export.Dim.DYNAMIC
SHAPES = ({0: DYNAMIC, 2: DYNAMIC}, {0: DYNAMIC})
BATCHES = [rows_of(each, dtype=torch.float32) for each in ([31, 40], [13, 22, 5], [17], [9] * 5)]


def network():
    torch.manual_seed(0)
    return (
        nn.Sequential(
            nn.Conv1d(4, 4, 3, 2),
            nn.GroupNorm(2, 4),
            nn.BatchNorm1d(4),
            nn.MaxPool1d(3, 2, 1, ceil_mode=True),
            Calling(lambda x: nn.functional.scaled_dot_product_attention(*[x.mT] * 3).mT.flip(2)),
        )
        .float()
        .eval()
    )


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def in_onnxruntime(module, x, n, axes):
    onnxruntime = pytest.importorskip("onnxruntime")
    shapes = (dict.fromkeys((0, *axes), DYNAMIC), {0: DYNAMIC})
    program = torch.onnx.export(module, (x, n), dynamic_shapes=shapes, dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return lambda x, n: [
        *map(torch.from_numpy, session.run(None, {"x": x.numpy(), "n": n.numpy()}))
    ]


def test_it_compiles_as_one_graph():
    model = network()
    module = torch.compile(
        with_lengths(model, BATCHES[0][0]), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for rows in BATCHES[:2]:
        assert_as_alone(model, module, rows, 1e-5)
    with pytest.raises(RuntimeError, match="with_lengths: a length"):
        module(joined(BATCHES[0])[0], torch.tensor([2, 40]))


def test_a_compiled_module_follows_a_switch_to_training_that_it_has_not_seen():
    model = network()
    eager = with_lengths(copy.deepcopy(model), BATCHES[0][0])
    compiled = torch.compile(
        with_lengths(model, BATCHES[0][0]), fullgraph=True, backend="aot_eager"
    )
    for is_training in (False, True, False):
        model[2].train(is_training)
        eager.model[2].train(is_training)
        torch.testing.assert_close(compiled(*joined(BATCHES[1])), eager(*joined(BATCHES[1])))
        torch.testing.assert_close(model.state_dict(), eager.model.state_dict())


def test_a_compiled_module_follows_a_changed_attribute():
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.LeakyReLU(0.1))
    module = torch.compile(with_lengths(model, BATCHES[0][0]), fullgraph=True, backend="eager")
    for model[1].negative_slope in (0.1, 0.7, 0.4):
        assert_as_alone(model, module, BATCHES[1], 1e-5)


def test_a_converted_model_of_transformers_compiles_once():
    architecture = ARCHITECTURES["ResNet"]
    model, batch = convert(architecture.build(), 5), architecture.batch(0)
    module, graphs = with_lengths(model, batch.x), []
    compiled = torch.compile(module, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for _ in range(2):
        torch.testing.assert_close(compiled(batch.x, batch.n), module(batch.x, batch.n))
    assert len(graphs) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports_for_any_batch_size_and_length(strict):
    model = network()
    module = with_lengths(model, BATCHES[0][0])
    exported = torch.export.export(
        module, joined(BATCHES[0]), dynamic_shapes=SHAPES, strict=strict
    ).module()
    with torch.no_grad():
        for rows in BATCHES:
            assert_as_alone(model, exported, rows, 1e-5)
    with pytest.raises(RuntimeError, match="with_lengths: a length"):
        exported(joined(BATCHES[0])[0], torch.tensor([41, 40]))


def test_a_copy_exports_before_its_first_call():
    module = copy.deepcopy(with_lengths(network(), BATCHES[0][0]))
    exported = torch.export.export(module, joined(BATCHES[0]), dynamic_shapes=SHAPES, strict=False)
    with torch.no_grad():
        assert_as_alone(module.model, exported.module(), BATCHES[1], 1e-5)


def test_the_exported_file_needs_no_rfpad():
    module, file = with_lengths(network(), BATCHES[0][0]), io.BytesIO()
    torch.export.save(torch.export.export(module, joined(BATCHES[0]), dynamic_shapes=SHAPES), file)
    script = (
        "import io, sys, torch; sys.modules['rfpad'] = None;"
        "module = torch.export.load(io.BytesIO(sys.stdin.buffer.read())).module();"
        "print(module(torch.ones(3, 4, 50), torch.tensor([50, 21, 9]))[1].tolist())"
    )
    run = subprocess.run(
        [sys.executable, "-c", script], input=file.getvalue(), capture_output=True, check=True
    )
    assert run.stdout.strip() == b"[13, 6, 3]"


def test_onnx_runtime_gives_each_input_its_result_alone_and_rejects_a_bad_length():
    model = network()
    run = in_onnxruntime(with_lengths(model, BATCHES[0][0]), *joined(BATCHES[0]), axes=[2])
    with torch.no_grad():
        for rows in [*BATCHES, rows_of([3], dtype=torch.float32)]:
            assert_as_alone(model, run, rows, 1e-5)
    for n in ([2, 40], [41, 40]):
        with pytest.raises(Exception, match="out of data bounds"):
            run(joined(BATCHES[0])[0], torch.tensor(n))


def test_onnx_runtime_normalizes_by_the_batch_if_a_batch_norm_is_in_training():
    module = with_lengths(nn.BatchNorm1d(4), BATCHES[0][0], axes=2)
    run = in_onnxruntime(module, *joined(BATCHES[0]), axes=[2])
    y, _ = run(*joined(BATCHES[1]))
    cells = nn.functional.batch_norm(torch.cat(BATCHES[1], 2), None, None, training=True)
    torch.testing.assert_close(y[:1, :, :13], cells[..., :13])
