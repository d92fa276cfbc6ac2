import pytest

from rfpad.torch.ragged.following import strategy as choice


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
