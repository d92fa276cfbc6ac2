"""Published architectures, tiny and with random weights, give each input its result alone."""

import copy

import pytest
import torch
import transformers as hf

from rfpad.torch import attach, lengths
from tests.support.batches import gradients, padded
from tests.survey import ARCHITECTURES, through_lengths

WAVE = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "conv_dim": (8, 8),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
N = torch.tensor([200, 313, 141])
X, MASK = padded((3, 313), N, [1]), (torch.arange(313) < N[:, None]).long()
LABELS = torch.tensor([[3, 4, 5, 6], [7, 7, -100, -100], [9, 8, 7, -100]])


@pytest.mark.survey
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_architecture_matches_its_result_alone_and_most_run_batched():
    outcomes = {name: through_lengths(each) for name, each in ARCHITECTURES.items()}
    assert {name: each.wrong for name, each in outcomes.items() if each.wrong} == {}
    batched = [name for name, each in outcomes.items() if not each.one_by_one]
    assert len(batched) >= 0.7 * len(outcomes) >= 0.7 * 60


def recognizer(**options):
    torch.manual_seed(0)
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**WAVE, **options)).double()


def test_wav2vec2_trains_on_a_batch_with_its_random_masks_and_dropped_layers():
    model = recognizer().train()
    with lengths(model, N):
        loss = model(X, MASK, labels=LABELS).loss
    assert all(each.isfinite().all() for each in gradients(loss, model))


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_trainer_takes_the_step_that_the_recordings_give_alone(reentrant, tmp_path):
    off = "hidden_dropout activation_dropout attention_dropout final_dropout layerdrop"
    model = recognizer(mask_time_prob=0.0, **dict.fromkeys(off.split(), 0.0))
    twin = copy.deepcopy(model)
    attach(model, "attention_mask")
    options = hf.TrainingArguments(
        tmp_path,
        max_steps=1,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0.0,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        use_cpu=True,
        report_to=[],
    )
    rows = zip(X, MASK, LABELS, strict=True)
    data = [{"input_values": x, "attention_mask": m, "labels": t, "unused": 0} for x, m, t in rows]
    hf.Trainer(model, options, train_dataset=data).train()
    loss = sum(twin(X[i : i + 1, :n], labels=LABELS[i : i + 1]).loss for i, n in enumerate(N))
    expected = [p - g for p, g in zip(twin.parameters(), gradients(loss, twin), strict=True)]
    # The model takes its loss in float32.
    torch.testing.assert_close(list(model.parameters()), expected, rtol=1e-4, atol=1e-4)


def test_hidden_states_are_those_alone():
    model = recognizer().eval()
    with lengths(model, N):
        states = model(X, output_hidden_states=True).hidden_states
    alone = model(X[2:, : N[2]], output_hidden_states=True).hidden_states
    torch.testing.assert_close([each[2:, : alone[0].shape[1]] for each in states], list(alone))


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["Speech2Text", "Moonshine"])
def test_with_its_encoder_attached_a_model_generates_each_inputs_tokens_alone(name, beams):
    architecture = ARCHITECTURES[name]
    config = architecture.build().config
    config.init_std = config.initializer_range = 0.5
    torch.manual_seed(0)
    model = hf.AutoModelForSpeechSeq2Seq.from_config(config).double().eval()
    batch = next(iter(architecture.batches()))
    mask = (torch.arange(batch.x.shape[1]) < batch.n[:, None]).long()
    options = {"num_beams": beams, "min_new_tokens": 8, "max_new_tokens": 8}
    rows = [batch.x[i : i + 1, :n] for i, n in enumerate(batch.n)]
    alone = torch.cat([model.generate(each, **options) for each in rows])
    assert not torch.equal(model.generate(batch.x, attention_mask=mask, **options), alone)
    scope = attach(model.get_encoder(), "attention_mask")
    assert torch.equal(model.generate(batch.x, attention_mask=mask, **options), alone)
    scope.remove()
    attach(model, "attention_mask")
    with pytest.raises(ValueError, match="attach the encoder"):
        model.generate(batch.x, attention_mask=mask, **options)


def test_a_model_that_needs_its_padding_is_refused():
    config = hf.WhisperConfig(
        d_model=12, encoder_layers=1, decoder_layers=1, max_source_positions=8, num_mel_bins=4
    )
    encoder = hf.WhisperModel(config).encoder
    with lengths(encoder, [16, 9]), pytest.raises(ValueError, match="call it outside lengths"):
        encoder(torch.ones(2, 4, 16))
