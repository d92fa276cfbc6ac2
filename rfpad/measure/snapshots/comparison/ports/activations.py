"""Measuring a layer against one that has its activation built in."""

import math
from collections.abc import Callable

import numpy as np

from behavior_versions.distance import relative_change
from rfpad.measure.frameworks.base import Array
from rfpad.measure.snapshots.comparison.ports.layers import Layer
from rfpad.measure.snapshots.comparison.ports.layouts import cells, loose_views

_CELLWISE: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: x.clip(0, None),
    "relu6": lambda x: x.clip(0, 6),
    "tanh": np.tanh,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x.clip(None, 0))),
}


def error_after_activation(built_in: Layer, plain: Layer) -> float | None:
    """Apply one layer's activation to the other's sampled cells. None if that cannot be done."""
    function = _CELLWISE.get(str(built_in.option("activation")))
    if function is None or cells(built_in.outputs[0]) != cells(plain.outputs[0]):
        return None
    with np.errstate(all="ignore"):
        errors = [
            relative_change(a.whole.sample, function(b.whole.sample))
            for a, b in loose_views(built_in.outputs[0], plain.outputs[0])
        ]
    return min(errors, default=None)
