"""Telling rounding errors from a dependence on the batch, call by call.

The rule is that of `behavior_versions.distance`, for each result's own type. Rounding errors grow
on their way through a model, so a call may also pass on those that were measured in its inputs,
or in the calls that it makes.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from behavior_versions.distance import epsilon, tolerance
from rfpad.measure.dependence.calls import CallKey, FinishedCall
from rfpad.measure.dependence.report import LayerError

_MARGIN = 8
"""How many times a measured rounding error a call may move."""
_MOST_AMPLIFIED = 1000
"""How many times its type's tolerance a call may be excused for."""


class TensorError(NamedTuple):
    """The error of one of a call's results or inputs."""

    layer: LayerError
    dtype: str


Errors = dict[CallKey, list[TensorError]]
"""For each call, the error of each of its tensors that could be compared."""


@dataclasses.dataclass
class RoundingJudge:
    calls: Mapping[CallKey, FinishedCall]
    """The batch's calls, in the order in which they returned."""
    inputs: Errors = dataclasses.field(default_factory=dict)
    """The errors in the inputs of the calls that exceed their type's tolerance."""
    noise: Errors = dataclasses.field(default_factory=dict)
    """How far each call moves when the last bit of the model's input changes."""

    def __post_init__(self) -> None:
        dtypes = (value.dtype for call in self.calls.values() for value in call.values)
        coarsest = max(dtypes, key=epsilon, default="float32")
        self.most = _MOST_AMPLIFIED * tolerance(coarsest)
        """No larger error counts as rounding."""

    def judged(self, errors: Errors) -> Errors:
        """Clear `differs` wherever rounding explains the error."""
        earlier, inside, found = 0.0, dict[int, float](), {}
        for key, call in self.calls.items():
            inner = inside.get(id(call), 0.0)
            if key in errors:
                found[key] = [self._judged(key, result, earlier, inner) for result in errors[key]]
                rounded = [layer.error for layer, _ in found[key] if not layer.differs]
                earlier, inner = max([earlier, *rounded]), max([inner, *rounded])
            if call.caller is not None:
                outer = id(call.caller.state)
                inside[outer] = max(inside.get(outer, 0.0), inner)
        return found

    def _judged(
        self, key: CallKey, result: TensorError, earlier: float, inner: float
    ) -> TensorError:
        """`earlier` is the largest rounding error so far, and `inner` that inside this call."""
        if not result.layer.differs or not epsilon(result.dtype):
            return result
        inputs = self.inputs.get(key, [])
        dtype = max([result.dtype, *(given.dtype for given in inputs)], key=epsilon)
        # An input that moved more than any earlier result was changed by the caller's code.
        arriving = max((given.layer.error for given in inputs), default=0.0)
        inherited = max(inner, min(arriving, earlier))
        noise = max((moved.layer.error for moved in self.noise.get(key, ())), default=0.0)
        measured = min(_MARGIN * max(inherited, noise), self.most)
        differs = result.layer.error > max(tolerance(dtype, inherited), measured)
        return result._replace(layer=result.layer._replace(differs=differs))
