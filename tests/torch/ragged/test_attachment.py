"""An attached model in the hands of other libraries."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers as hf
from torch import nn

from rfpad.torch import attach, lengths, with_lengths
from rfpad_torch import internals
from tests.support.attached import Pools
from tests.support.shared import ROOT

X, N, MEANS = torch.tensor([[[1.0, 1, 1, 1]], [[4, 6, 0, 0]]]), torch.tensor([4, 2]), [1, 5]


def attached():
    model = Pools()
    return model, attach(model, "n")


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_copy_under_accelerate_has_its_own_weights(accelerator):
    model = accelerator.prepare(attached()[0])
    teacher = copy.deepcopy(model)
    nn.init.constant_(teacher.gain, 2)
    assert (model(X, N).tolist(), teacher(X, N).tolist()) == (MEANS, [2, 10])
    assert inspect.signature(model.forward) == inspect.signature(Pools().forward)


def test_a_model_that_accelerate_has_unwrapped_stays_attached_in_a_pickle(accelerator):
    model = accelerator.unwrap_model(accelerator.prepare(attached()[0]), keep_fp32_wrapper=False)
    assert pickle.loads(pickle.dumps(model))(X, N).tolist() == model(X, N).tolist() == MEANS


def test_under_accelerate_an_attachment_can_be_removed_and_made_again(accelerator):
    model, scope = attached()
    accelerator.prepare(model)
    scope.remove()
    assert model(X, N).tolist() == [1, 2.5]
    attach(model, "n")
    assert copy.deepcopy(model)(X, N).tolist() == MEANS


@pytest.mark.parametrize(
    "compiled",
    [
        lambda model: torch.compile(model, backend="eager"),
        lambda model: model.compile(backend="eager") or model,
        lambda model: torch.compile(lambda x, n: model(x * 1, n) * 1, backend="eager"),
        lambda model: torch.compile(lambda x, n: model.embed(x, n), backend="eager"),
        nn.DataParallel,
    ],
)
def test_under_the_compiler_or_data_parallel_on_one_device_it_is_right(compiled):
    torch.compiler.reset()
    model = compiled(attached()[0])
    assert [model(X, n).tolist() for n in (N, N - 1, N)] == [MEANS, [1, 4], MEANS]


@pytest.mark.parametrize(
    "ship",
    [
        lambda model: torch.compile(model, backend="eager", fullgraph=True)(X, N),
        lambda model: torch.export.export(model, (X, N)),
        lambda model: with_lengths(model, X, axes=2),
    ],
)
def test_one_graph_is_refused_with_advice_that_works(ship):
    torch.compiler.reset()
    model, scope = attached()
    with pytest.raises(Exception, match=r"Call\s+remove\(\) on what attach has returned"):
        ship(model)
    scope.remove()
    assert with_lengths(model, X, axes=2)(X, N)[0].tolist() == MEANS


def test_data_parallel_cannot_make_a_replica_that_runs_the_originals_weights():
    model, scope = attached()
    with pytest.raises(ValueError, match="use DistributedDataParallel"):
        getattr(model, internals.REPLICATE)()
    scope.remove()
    assert type(getattr(model, internals.REPLICATE)()) is Pools


def test_a_name_that_no_call_uses_is_an_error_that_lists_those_it_got():
    model = Pools()
    attach(model, "sizes")
    with pytest.raises(ValueError, match=r"no sizes\. It got x, n\."):
        model(X, n=N)


def test_a_model_that_release_0_3_has_stored_is_attached_with_its_methods_and_options():
    """The file holds `Pools`, attached with "n", side="left" and required=False."""
    path = ROOT / "tests" / "fixtures" / "torch" / "attached-format-2.pt"
    model = torch.load(path, weights_only=False)
    assert model(X.flip(2), N).tolist() == model.embed(X.flip(2), N).tolist() == MEANS
    assert model(X).tolist() == [1, 2.5]


def test_a_model_that_release_0_2_has_stored_gets_its_methods_attached():
    model, scope = attached()
    for name in ("embed", internals.REPLICATE, scope.key):
        del vars(model)[name]
    del scope.key, scope.required
    scope.keywords = {"axes": None, "side": "right", "fill": 0, "fallback": True}
    model = pickle.loads(pickle.dumps(model))
    assert model.embed(X, N).tolist() == MEANS
    model.forward.remove()
    assert vars(model).keys() == vars(Pools()).keys()


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 20, "n_positions": 16}
    tokens = {"bos_token_id": 19, "eos_token_id": 19, "pad_token_id": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **tokens, initializer_range=1.0)).eval()


@pytest.mark.parametrize("prompts", [[[3, 4, 5, 6], [0, 0, 7, 8]], [[3, 4], [7, 8]], [[3, 4]]])
def test_generate_of_a_decoder_is_told_all_it_needs_at_once(prompts):
    model, tokens = gpt2(), torch.tensor(prompts)
    steps = {"min_new_tokens": 3, "max_new_tokens": 3}
    alone = [model.generate(row[row > 0][None], **steps)[0, -3:].tolist() for row in tokens]
    attach(model, "attention_mask")
    with pytest.raises(ValueError, match="use_cache=False") as caught:
        model.generate(tokens.flip(1), attention_mask=tokens.flip(1) > 0, **steps)
    if not tokens.all():
        assert 'side="left"' in str(caught.value)
        assert "pad in front" in str(caught.value)
        attach(model, "attention_mask", side="left")
    found = model.generate(tokens, attention_mask=(tokens > 0).long(), use_cache=False, **steps)
    assert found[:, -3:].tolist() == alone


def test_generate_inside_a_block_is_told_to_attach():
    model, tokens = gpt2(), torch.tensor([[3, 4], [0, 7]])
    with lengths(model, [2, 1], side="left"), pytest.raises(ValueError, match=r"torch\.attach"):
        model.generate(tokens, attention_mask=tokens > 0, use_cache=False)


@pytest.mark.parametrize("mask", [None, torch.arange(16) < torch.tensor([[16], [9]])])
def test_whisper_is_told_that_it_keeps_its_padding(mask):
    config = hf.WhisperConfig(
        d_model=12, encoder_layers=1, decoder_layers=1, max_source_positions=8, num_mel_bins=4
    )
    model, x = hf.WhisperForConditionalGeneration(config).eval(), torch.ones(2, 4, 16)
    scope = attach(model, "attention_mask")
    with pytest.raises(ValueError, match=r"nothing to fix.* remove\(\)"):
        model.generate(x, attention_mask=mask, max_new_tokens=1)
    scope.remove()
    assert len(model.generate(x, attention_mask=mask, max_new_tokens=1)) == 2
