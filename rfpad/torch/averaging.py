"""Keeps the behavior of an `AveragedModel` equal to that of the model which it averages.

`update_parameters` copies parameters and buffers, and a behavior is neither.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from rfpad.advice import BehaviorWarning
from rfpad.core.hooks import hooked
from rfpad.torch.checkpoints import BehaviorMismatchError, encode
from rfpad.torch.records import records_in


def following_behaviors() -> AbstractContextManager[None]:
    """Hook `AveragedModel.update_parameters` during a block."""
    hooks = {"torch.optim.swa_utils": {"AveragedModel.update_parameters": _update_parameters}}
    return hooked(hooks, _warn_of_failure)


def _warn_of_failure(function: str) -> None:
    warnings.warn(
        f"this release of torch has no {function}, so an averaged model may have another behavior "
        "than its weights. Upgrade rfpad.",
        BehaviorWarning,
        stacklevel=2,
    )


def _update_parameters(original: Callable[..., None], averaged: Any, /, model: nn.Module) -> None:
    """The first update copies the weights, and so the behavior. Later ones must agree with it."""
    # Like torch, this pairs by position, because a wrapper around the model changes the names.
    ours, theirs = list(records_in(averaged.module)), list(records_in(model))
    if len(ours) != len(theirs):
        raise BehaviorMismatchError(
            "the model and its AveragedModel do not keep behaviors in the same layers. Convert or "
            "bind the model first, and then make the AveragedModel from it."
        )
    for own, source in zip(ours, theirs, strict=True):
        if (held := own.text()) == (wanted := source.text()):
            continue
        if averaged.n_averaged > 0:
            raise BehaviorMismatchError(
                f'{own.key}: the average so far is of weights under behavior "{held}", but the '
                f'model now has "{wanted}". Make a new AveragedModel from the model.'
            )
        own.load(encode(wanted), own.key)
    original(averaged, model)
