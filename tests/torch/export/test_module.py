"""The module that `with_lengths` returns is an ordinary one: it trains, copies and converts."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import rfpad.torch
from rfpad.torch import with_lengths
from tests.support.exporting import Calling, assert_as_alone, joined, rows_of
from tests.survey import ARCHITECTURES

ROWS = rows_of([13, 22, 7])


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(4, 4, 3, 2, 1), *middle, nn.Conv1d(4, 2, 3, 1, 1)).double()


def test_the_example_of_the_design():
    model = nn.Conv1d(1, 1, 3, padding=1, bias=False)
    nn.init.ones_(model.weight)
    x = torch.tensor([[[1.0, 2.0, 3.0]], [[4.0, 5.0, 99.0]]])
    y, lengths = with_lengths(model, x)(x, [3, 2])
    assert (y.tolist(), lengths.tolist()) == ([[[3, 6, 5]], [[9, 9, 0]]], [3, 2])


def test_out_lengths_have_the_structure_of_the_output():
    model = Calling(lambda x: {"frames": x[..., ::2], "more": (x.mean(2), x.mT @ x, None)})
    _, lengths = with_lengths(model, ROWS[0], axes=2)(*joined(ROWS))
    assert lengths["frames"].tolist() == [7, 11, 4]
    assert lengths["more"][1].tolist() == [[13, 13], [22, 22], [7, 7]]
    assert (lengths["more"][0], lengths["more"][2]) == (None, None)


def test_a_squeezed_output_has_a_row_for_each_input():
    model = Calling(lambda x: x.mean((1, 2), keepdim=True).squeeze())
    y, _ = with_lengths(model, ROWS[0], axes=2)(*joined(ROWS))
    torch.testing.assert_close(y, torch.stack([model(row) for row in ROWS]))


def test_it_shares_the_weights_even_after_they_are_replaced():
    model = network()
    module = with_lengths(model, ROWS[0])
    assert [*map(id, module.parameters())] == [*map(id, model.parameters())]
    model[0].weight = nn.Parameter(torch.randn_like(model[0].weight))
    assert_as_alone(model, module, ROWS)


def test_it_follows_changes_of_the_model():
    model = network(nn.LeakyReLU(0.1))
    module = with_lengths(model, ROWS[0])
    model[1].negative_slope = 0.7
    assert_as_alone(model, module, ROWS)
    model[1] = nn.GroupNorm(2, 4).double()
    assert_as_alone(model, module, ROWS)
    model[0].register_forward_hook(lambda layer, args, y: y.flip(2))
    assert_as_alone(model, module, ROWS)
    module.float()
    assert_as_alone(model, module, [row.float() for row in ROWS], 1e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_uses_its_own_weights(clone):
    module = with_lengths(network(nn.GroupNorm(2, 4)), ROWS[0])
    twin = clone(module)
    nn.init.normal_(twin.model[0].weight)
    assert_as_alone(twin.model, twin, ROWS)
    assert_as_alone(module.model, module, ROWS)


def test_a_batch_norm_in_training_uses_the_real_cells_of_the_whole_batch():
    model = network(nn.BatchNorm1d(4, momentum=0.3))
    reference = copy.deepcopy(model)
    module = with_lengths(model.eval(), ROWS[0]).train()
    for _ in range(2):
        y, _ = module(*joined(ROWS))
        features = torch.cat([reference[0](row) for row in ROWS], 2)
        expected = [reference[2](each) for each in reference[1](features).split([7, 11, 4], 2)]
    torch.testing.assert_close(y, joined(expected)[0].nan_to_num())
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    y.square().sum().backward()
    sum(each.square().sum() for each in expected).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)))
    assert_as_alone(model, module.eval(), ROWS)


def test_a_batch_norm_after_a_pool_trains_although_one_input_alone_could_not():
    norm, reference = nn.BatchNorm1d(4).double(), nn.BatchNorm1d(4).double()
    model = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), norm)
    y, _ = with_lengths(model, ROWS[0])(*joined(ROWS))
    torch.testing.assert_close(y, reference(torch.cat([row.mean(2) for row in ROWS])))
    torch.testing.assert_close(norm.state_dict(), reference.state_dict())


def test_an_instance_norm_tracks_the_mean_of_each_inputs_statistics():
    norm = nn.InstanceNorm1d(4, momentum=1.0, track_running_stats=True).double()
    with_lengths(norm, ROWS[0], axes=2)(*joined(ROWS))
    torch.testing.assert_close(norm.running_var, torch.cat([r.var(2) for r in ROWS]).mean(0))


def test_tracing_changes_neither_statistics_nor_the_random_state():
    model = network(nn.BatchNorm1d(4), nn.Dropout())
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with_lengths(model, ROWS[0])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


class DropPath(nn.Module):
    def forward(self, x):
        return x * x.new_empty(len(x), 1, 1).bernoulli_(0.5) * 2 if self.training else x


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.Dropout1d(), DropPath()])
def test_each_input_gets_its_own_draws_in_training_only(layer):
    x, n = torch.ones(400, 2, 3), [3] * 400
    module = with_lengths(layer.train(), x, axes=2)
    y = module(x, n)[0]
    assert set(y.unique().tolist()) == {0, 2}
    assert 0.8 < y[:, 0, 0].mean() < 1.2
    assert torch.equal(module.eval()(x, n)[0], x)


def test_wav2vec2_trains_without_layerdrop_and_spec_augment():
    config = ARCHITECTURES["Wav2Vec2"].config | {"layerdrop": 0.0, "apply_spec_augment": False}
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**config)).train()
    x = torch.randn(2, 300)
    y, lengths = with_lengths(model, x)(x, [300, 170])
    labels = torch.ones(2, 3, dtype=torch.int64)
    F.ctc_loss(
        y.logits.log_softmax(2).transpose(0, 1), labels, lengths.logits, labels.sum(1)
    ).backward()
    assert model.wav2vec2.feature_extractor.conv_layers[0].conv.weight.grad.abs().sum() > 0


def test_autocast_gives_the_types_that_the_model_gives():
    model, rows = network(nn.GroupNorm(2, 4)).float(), [row.float() for row in ROWS]
    module = with_lengths(model, rows[0])
    with torch.autocast("cpu"), torch.no_grad():
        assert_as_alone(model, module, rows, 0.03)
    assert_as_alone(model, module, rows, 1e-5)


def test_a_sequence_of_one_cell_gets_its_result():
    model = Calling(
        lambda x: F.scaled_dot_product_attention(*[x.mT] * 3, is_causal=x.shape[2] > 1 and False)
    )
    assert_as_alone(model, with_lengths(model, ROWS[0], axes=2), rows_of([1, 5, 1]))


def test_the_example_may_be_as_short_as_the_model_allows():
    model = network(nn.MaxPool1d(2), nn.GroupNorm(2, 4))
    assert_as_alone(model, with_lengths(model, rows_of([3])[0]), ROWS)


@pytest.mark.parametrize(
    ("model", "shape", "axes"),
    [
        (nn.Conv1d(4, 4, 3), (2, 4, 4), (2,)),
        (nn.Linear(4, 4), (2, 4, 4), (1,)),
        (nn.GRU(4, 4, batch_first=True), (2, 9, 4), (1,)),
        (nn.Conv2d(3, 4, 3), (2, 3, 8, 8), (2, 3)),
        (nn.Linear(3, 4), (2, 8, 8, 3), (1, 2)),
        (nn.Sequential(nn.Conv2d(1, 2, 3, 2), nn.Linear(39, 4)), (2, 1, 50, 80), (2,)),
    ],
)
def test_the_ragged_axes_are_those_that_the_model_leaves_free(model, shape, axes):
    assert with_lengths(model, torch.randn(shape)).axes == axes


def test_one_length_for_an_image_is_its_height():
    model, rows = nn.Conv2d(4, 2, 3, padding=1).double(), rows_of([[5, 6], [3, 6]])
    x, n = joined(rows)
    module = with_lengths(model, x.nan_to_num())
    torch.testing.assert_close(module(x, n[:, 0]), module(x, n))


LAYERS = [
    lambda: rfpad.torch.Conv1d(4, 4, 4, 2, "same", behavior=5),
    lambda: rfpad.torch.Conv1d(4, 4, 4, 3, "same_upper", behavior=4),
    lambda: rfpad.torch.Conv1d(4, 4, 3, 1, "causal", padding_mode="reflect", behavior=5),
    lambda: rfpad.torch.ConvTranspose1d(4, 4, 3, 2, "same", behavior=5),
    lambda: rfpad.torch.MaxPool1d(3, 2, "same", behavior=5),
    lambda: rfpad.torch.AvgPool1d(3, 2, "same", behavior=5),
    lambda: rfpad.torch.AvgPool1d(3, 2, 1, ceil_mode=True, behavior=5),
    lambda: rfpad.torch.GlobalAvgPool(behavior=5),
    lambda: rfpad.torch.GlobalMaxPool(behavior=5),
]


@pytest.mark.parametrize("layer", LAYERS)
def test_an_rfpad_layer_gives_each_input_its_result_alone(layer):
    model = Calling(layer())
    assert_as_alone(model, with_lengths(model, ROWS[0], axes=2), rows_of([13, 22, 7, 3, 8]))


@pytest.mark.parametrize("name", ["ResNet", "Wav2Vec2", "PoolFormer", "SpeechT5HifiGan"])
def test_a_converted_model_gives_what_the_stock_one_gives(name):
    architecture = ARCHITECTURES[name]
    model, batch = architecture.build(), architecture.batch(0)
    expected = with_lengths(model, batch.x)(batch.x, batch.n)
    found = with_lengths(rfpad.torch.convert(model, 5), batch.x)(batch.x, batch.n)
    torch.testing.assert_close(found, expected)


def test_rfpads_functions_follow_the_behavior_of_the_call():
    model = Calling(lambda x: rfpad.max_pool(x, 3, padding=1))
    with rfpad.behavior(5):
        module = with_lengths(model, ROWS[0], axes=2)
        assert_as_alone(model, module, ROWS)
    with rfpad.behavior(2), pytest.raises(ValueError, match="rfpad:2"):
        module(*joined(ROWS))


def test_a_checkpointed_block_gets_the_right_gradients():
    block = network(nn.GroupNorm(2, 4))
    model = Calling(lambda x: checkpoint(block, x, use_reentrant=False))
    assert_as_alone(model, with_lengths(model, ROWS[0]), ROWS)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_a_computed_weight_is_computed_at_each_call(wrap):
    model = network()
    wrap(model[0])
    module = with_lengths(model, ROWS[0])
    for weight in model.parameters():
        nn.init.normal_(weight)
    assert_as_alone(model, module, ROWS)


@pytest.mark.parametrize(
    "options", [(2, 2, 1, True, False), (3, 2, 1, True), (3, 1, 1, False, True, 2)]
)
def test_a_mean_of_whole_numbers_rounds_as_torch_does(options):
    model = nn.AvgPool2d(*options)
    rows = [(row * 9).long() for row in rows_of([[5, 4], [2, 7], [3, 3]])]
    x, n = joined([row.double() for row in rows])
    y, lengths = with_lengths(model, rows[0])(x.nan_to_num(99).long(), n)
    for found, (height, width), row in zip(y, lengths, rows, strict=True):
        assert torch.equal(found[:, :height, :width], model(row)[0])


def test_a_module_that_release_0_2_pickled_opens():
    # A conv with the weights [1, 1, 1], and a mean over time.
    file = Path(__file__).parents[2] / "fixtures" / "torch" / "with-lengths-0.2.pt"
    module = torch.load(file, weights_only=False)
    assert module(torch.tensor([[[1.0, 2, 3]], [[4, 5, 99]]]), [3, 2])[0][1].tolist() == [[9]]
