"""Says at once all that `generate` of transformers needs. Each of its steps would say one thing."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged.boundary.options import Options
from rfpad.torch.ragged.dispatch import draws
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.scopes import scope_of, using

UNPADDED_MODEL: ContextVar[Any] = ContextVar(__name__, default=None)
"""The model that generates for a batch with no padding. `generate` drops the mask of such a one."""


def is_from_transformers(model: Any) -> bool:
    return hasattr(model, "generation_config") and hasattr(model, "config")


@contextlib.contextmanager
def checked(model: Any, options: Options, x: Tensor, kwargs: dict[str, Any]) -> Iterator[None]:
    """Raise unless each step can get its lengths."""
    name = type(model).__name__
    if getattr(model.config, "is_encoder_decoder", False):
        if _needs_its_padding(model.get_encoder(), x):
            raise LengthsError(
                f"the encoder of {name} takes inputs of one size only, so a sequence has the same "
                "padding alone as in a batch, and there is nothing to fix. Call generate outside "
                "rfpad.torch.lengths, and remove() the model's attachment."
            )
        raise LengthsError(
            f"{name}.generate runs its encoder and its decoder apart, and only the encoder gets "
            "the padded batch. Leave the whole model without lengths, by remove() if it is "
            'attached, and attach the encoder: rfpad.torch.attach(model.get_encoder(), "attention_'
            'mask"). Pass that mask to generate.'
        )
    mask = kwargs.get("attention_mask")
    config = kwargs.get("generation_config") or model.generation_config
    is_padded = isinstance(mask, Tensor) and not mask.all()
    needs = {
        'call rfpad.torch.attach(model, "attention_mask", side="left") in place of your attach or '
        "lengths": scope_of(model) is not None or (is_padded and options.side != "left"),
        "pass attention_mask to generate": mask is None and len(x) > 1,
        'pad in front, as with tokenizer.padding_side = "left"': (
            not mask[:, -1].all() if isinstance(mask, Tensor) else len(x) > 1
        ),
        "pass use_cache=False to generate": kwargs.get("use_cache", config.use_cache) is not False,
    }
    if any(needs.values()):
        raise LengthsError(
            f"{name}.generate cannot give each sequence its lengths at each step. To make it, "
            f"{'; '.join(step for step, is_needed in needs.items() if is_needed)}. A model that "
            "mixes tokens by attention alone, as GPT-2 does, needs no lengths: with its mask and "
            "the padding in front, it is right without rfpad, and keeps its cache."
        )
    token = UNPADDED_MODEL.set(None if is_padded else model)
    try:
        yield
    finally:
        UNPADDED_MODEL.reset(token)


def _needs_its_padding(encoder: Any, x: Tensor) -> bool:
    def runs(own: Tensor) -> bool:
        with contextlib.suppress(Exception), using(()), torch.no_grad(), draws.kept():
            encoder(own)
            return True
        return False

    shorter = (x[:1].narrow(axis, 0, x.shape[axis] - 1) for axis in range(1, x.dim()))
    return not any(map(runs, shorter)) and runs(x[:1])
