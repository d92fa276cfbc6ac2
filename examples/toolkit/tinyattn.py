"""A very small attention toolkit whose defaults have changed three times.

docs/own-toolkit.md takes it through `rfpad check`, `audit`, `bisect` and `migrate`.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from behavior_versions import Behavior, Setting, flag

Array = NDArray[np.float64]


class TinyAttn(Behavior, history="tinyattn", versions=[1, 2, 3, 4]):
    scale_scores: bool = flag(
        since=2,
        off="Attention scores are plain dot products.",
        on="Attention scores are divided by the square root of the width.",
        why="Wide layers saturate the softmax otherwise.",
    )
    norm_eps: PositiveFloat = flag(
        since=3, old=1e-5, new=1e-6, why="The larger value damps quiet inputs."
    )
    summary: Literal["last", "mean"] = flag(
        since=4, old="last", new="mean", why="The last frame forgets the start of a long input."
    )


SETTING = Setting(TinyAttn, "TINYATTN_BEHAVIOR", warn_unset=True)


def attend(x: Array) -> Array:
    """Apply self-attention to `[time, width]`."""
    scores = x @ x.T
    if SETTING.current().scale_scores:
        scores = scores / np.sqrt(x.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True) @ x)


def normalize(x: Array) -> Array:
    """Give each frame a mean square of 1."""
    return np.asarray(x / np.sqrt((x**2).mean(-1, keepdims=True) + SETTING.current().norm_eps))


def summarize(x: Array) -> Array:
    """Reduce `[time, width]` to `[width]`."""
    return np.asarray(x.mean(0) if SETTING.current().summary == "mean" else x[-1])
