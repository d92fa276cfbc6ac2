import pytest

from rfpad.torch.ragged.dispatch import dispatcher
from rfpad.torch.ragged.dispatch import strategy as choice


@pytest.fixture(autouse=True, scope="session")
def _a_faulty_rule_fails():
    """For users such a rule only costs time, because the op then runs once per sequence."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dispatcher,
            "report_faulty_rule",
            lambda name, error: pytest.fail(f"the rule for {name}() raised {error!r}"),
        )
        yield


@pytest.fixture(params=["batched", "skipping"], scope="module")
def strategy(request):
    """Runs small inputs as on an accelerator, and as large ones run on a CPU."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "batched":
            patch.setattr(choice, "may_skip_padding", lambda batch, x: False)
        else:
            for name in ("CALL", "COPY", "LARGE_ROW"):
                patch.setattr(choice, name, 0)
        yield request.param


@pytest.fixture
def wav2vec2():
    """Builds a tiny wav2vec 2.0, whose positional conv has weight norm."""
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    config = Wav2Vec2Config(
        conv_dim=(4, 4),
        conv_kernel=(10, 3),
        conv_stride=(5, 2),
        hidden_size=8,
        intermediate_size=8,
        num_attention_heads=2,
        num_hidden_layers=1,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    return lambda: Wav2Vec2Model(config).eval()
