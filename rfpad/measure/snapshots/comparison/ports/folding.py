"""Why a layer and its batch norm differ from one layer into which an exporter has folded both."""

from typing import NamedTuple

import numpy as np

from behavior_versions.distance import epsilon, relative_change
from rfpad.measure.frameworks.base import Array
from rfpad.measure.snapshots.comparison.ports.layers import Layer, Stage
from rfpad.measure.snapshots.comparison.ports.reason import Reason
from rfpad.measure.snapshots.comparison.ports.weights import INITIAL, Weight, weights_of

_FITTING = 8 * epsilon("float32")


class _Fold(NamedTuple):
    """Vectors of one length are sampled at the same places, so these line up."""

    gain: Array
    shift: Array
    variance: Array
    offset: Array
    """The layer's own bias, less the norm's mean."""
    folded_bias: Array

    def misfit(self, eps: float) -> float:
        """How far the folded bias is from what the norm gives with this epsilon."""
        bias = self.shift + self.offset * self.gain / np.sqrt(self.variance + eps)
        return relative_change(bias, self.folded_bias)

    def solved_eps(self) -> float | None:
        """The shortest number that explains the folded bias."""
        solved = (self.offset * self.gain / (self.folded_bias - self.shift)) ** 2 - self.variance
        solved = solved[np.isfinite(solved)]
        tried = (float(f"{np.median(solved):.{digits}e}") for digits in range(3) if solved.size)
        return next((eps for eps in tried if eps > 0 and self.misfit(eps) <= _FITTING), None)


def folding_reason(old: Stage, new: Stage) -> Reason:
    """For stages whose kernels agree but for a factor in each channel. One of them has a norm."""
    whole, folded = (old, new) if old.norm else (new, old)
    norm = whole.norm
    assert norm is not None

    def reason(culprit: Layer, *sentences: str, weight: Weight | None = None) -> Reason:
        side = "new" if folded is new else "old"
        start = f"The {side} side has folded {norm.title} into {folded.core.title}."
        layers = (culprit, new.core) if folded is new else (old.core, culprit)
        return Reason(*layers, [start, *sentences], weights=(weight.name,) if weight else ())

    name = "eps" if "eps" in norm.call.record.options else "epsilon"
    eps, own, of_norm = norm.option(name, 1e-5), weights_of(whole), weights_of(Stage(norm))
    fold = _fold(own, of_norm, weights_of(folded))
    if fold is None or not isinstance(eps, float):
        return reason(norm, "The kernels agree, so look at the bias and at the norm's weights.")
    with np.errstate(all="ignore"):
        fits, solved = fold.misfit(eps) <= _FITTING, fold.solved_eps()
    kernel, bias = (weights_of(new).get(role) for role in ("weight", "bias"))
    if solved and not fits:
        values = (repr(eps), repr(solved)) if folded is new else (repr(solved), repr(eps))
        advice = f"Fold it with {name}={eps}." if folded is new else f"Write {name}={solved}."
        return reason(norm, advice)._replace(options={name: values})
    if fits and fold.offset.any():
        sentence = "The biases agree with that, but the kernels differ by a further factor."
        return reason(whole.core, sentence, weight=kernel)
    if fits:
        return reason(norm, f"The kernels' factors do not fit the norm's weights and {name}.")
    if whole is new and (unset := _unset(own, of_norm)):
        value = unset.tensor.whole.sample[0]
        sentence = f"The weight {unset.name} may have been left out: it holds only {value:g}."
        return reason(unset.layer, sentence, weight=unset)
    sentence = "The kernels agree, but the folded bias does not fit the norm's weights."
    return reason(norm, sentence, weight=bias if folded is new else None)


def _fold(
    own: dict[str, Weight], of_norm: dict[str, Weight], folded: dict[str, Weight]
) -> _Fold | None:
    if "mean" not in of_norm or "variance" not in of_norm:
        return None
    mean = of_norm["mean"].tensor.whole.sample.astype(float)

    def sample(weights: dict[str, Weight], role: str) -> Array:
        weight = weights.get(role)
        return weight.tensor.whole.sample if weight else np.full_like(mean, INITIAL[role])

    vectors = [sample(of_norm, role) for role in ("weight", "bias", "variance")]
    vectors += [sample(own, "bias"), sample(folded, "bias")]
    if any(vector.shape != mean.shape for vector in vectors):
        return None
    fold = _Fold(*(vector.astype(float) for vector in vectors))
    return fold._replace(offset=fold.offset - mean)


def _unset(own: dict[str, Weight], of_norm: dict[str, Weight]) -> Weight | None:
    """The first weight that still holds what a new layer starts with."""
    weights = [*of_norm.items(), *((role, w) for role, w in own.items() if role == "bias")]
    return next((w for role, w in weights if w.holds_only(INITIAL[role]) or w.holds_only(0)), None)
