"""Finds the masks that a layer gives its own inputs, as a model with a `Masking` layer does.

Such an input is ragged from the start, also for the code that reads it before the mask is made.
"""

import contextlib
from typing import Any, NamedTuple

import keras

from rfpad.keras import private
from rfpad.keras.ragged import calls, extents
from rfpad.keras.ragged.calls import LayerCall
from rfpad.keras.ragged.extents import Extent


class Survey(NamedTuple):
    """The masks that a run of a layer met."""

    masked_inputs: int = 0
    """How many of the inputs got one."""
    has_masks: bool = False
    """Whether any layer inside got or made a mask."""
    masks_other_tensors: bool = False
    """Whether a mask was made for a tensor that is not an input."""


class _CompleteError(BaseException):
    """Ends a run early. It is no `Exception`, so that neither Keras nor the layer catches it."""


def survey(call: LayerCall, earlier: Survey | None) -> tuple[LayerCall, Survey]:
    """Run a layer without side effects, and return the call with the masks that its inputs got.

    With the `earlier` survey of the same call, it stops as soon as it has found those masks.
    """
    if earlier is not None and not earlier.masked_inputs:
        return call, earlier
    tensors, found = call.masked_tensors(), list(call.extents)
    result = Survey()

    def note(x: Any, extent: Extent | None) -> bool:
        nonlocal result
        indices = [i for i, tensor in enumerate(tensors) if tensor is x]
        for i in indices:
            if found[i] is None and extent is not None and extents.fits(extent, x):
                found[i] = extent
                result = result._replace(masked_inputs=result.masked_inputs + 1)
        if earlier is not None and result.masked_inputs == earlier.masked_inputs:
            raise _CompleteError
        return bool(indices)

    def watch(inner: LayerCall) -> Any:
        nonlocal result
        for x, extent in zip(inner.tensors, inner.extents, strict=True):
            note(x, extent)
        inner.ran_as_stock = True
        outputs = inner.function(*inner.bound.args, **inner.bound.kwargs)
        made = None if inner.is_ragged else _made_extent(inner, outputs)
        if made is not None and not note(inner.tensors[0], made):
            result = result._replace(masks_other_tensors=True)
        result = result._replace(has_masks=result.has_masks or inner.is_ragged or made is not None)
        return outputs

    with keras.StatelessScope(collect_losses=True), contextlib.suppress(_CompleteError):
        call.run(watch, tensors)
        earlier = None
    return call.with_extents(found), earlier or result


def _made_extent(call: LayerCall, outputs: Any) -> Extent | None:
    """The extent of the first input of a layer that makes a mask from its values."""
    layer = call.layer
    if isinstance(layer, keras.layers.Masking | keras.layers.Embedding):
        mask = layer.compute_mask(call.tensors[0], None)
        return None if mask is None or len(mask.shape) < 2 else extents.interpret(mask, outputs)
    if not call.tensors or private.sublayers(layer):
        return None
    return next(iter(calls.declared_extents(call, outputs)), None)
