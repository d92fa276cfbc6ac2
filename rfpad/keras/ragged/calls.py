"""One call of a layer, with the extent of each of its tensors."""

import contextlib
import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from behavior_versions.errors import quote
from rfpad.engine.padded import NO_HINTS, TailHints
from rfpad.keras import private
from rfpad.keras.layers.base import is_ours
from rfpad.keras.masks import Tensor
from rfpad.keras.ragged import extents
from rfpad.keras.ragged.extents import Extent

Handler = Callable[["LayerCall"], Any]

HANDLER: contextvars.ContextVar[Handler | None] = contextvars.ContextVar("handler", default=None)
"""What runs the layers that are called now. Outside a converted model it is `None`."""

CHANNELS_FIRST = contextvars.ContextVar("channels_first", default=False)
"""The layout of the model that is running, which says how to read a mask from outside."""

IS_TRIAL = contextvars.ContextVar("is_trial", default=False)
"""Whether layers are being traced for a proof, into a graph that never runs."""


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a context variable a value inside a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@dataclasses.dataclass
class LayerCall:
    """A call that can be run more than once, and on other tensors."""

    layer: Any
    """A layer, or a `keras.ops` node of a functional model."""
    function: Callable[..., Any]
    bound: inspect.BoundArguments
    leaves: list[Any]
    """The flattened arguments."""
    positions: list[int]
    """Where `tensors` stand among the leaves."""
    mask_positions: dict[int, int]
    """For each leaf that takes a mask, the index of the tensor whose mask that is."""
    tensors: list[Tensor]
    extents: list[Extent | None]
    inherited: dict[str, Any]
    """What the layer inherits from those around it, such as `training`."""
    hints: TailHints = NO_HINTS
    """What the model around the layer knows about the padding of its input and output."""
    hides_masks: bool = False
    """Whether the layer's own code gets the tensors without their masks."""
    ran_as_stock: bool = False
    """Whether Keras is still to put masks on the outputs."""

    @property
    def is_ragged(self) -> bool:
        return any(extent is not None for extent in self.extents)

    @property
    def place(self) -> str:
        """The layer, as a message names it."""
        return f"layer {quote(self.layer.name)} ({type(self.layer).__name__})"

    def argument(self, name: str) -> Any:
        """The value that the caller gave for a parameter, or `None`."""
        return self.bound.arguments.get(name)

    def extent_of(self, x: Any) -> Extent | None:
        """The extent of one of the call's tensors."""
        return next((e for t, e in zip(self.tensors, self.extents, strict=True) if t is x), None)

    def with_extents(self, found: Sequence[Extent | None]) -> "LayerCall":
        """The same call, with other extents."""
        return dataclasses.replace(self, extents=list(found))

    def with_tensors(self, tensors: Sequence[Tensor]) -> "LayerCall":
        """The same call, on other tensors."""
        return dataclasses.replace(self, tensors=list(tensors))

    def blanked(self) -> "LayerCall":
        """The same call, with zeros in all padding."""
        return self.with_tensors(list(map(extents.blank, self.tensors, self.extents)))

    def unmasked(self) -> "LayerCall":
        """The same call, with no mask."""
        return self.with_extents([None] * len(self.tensors))

    def masked_tensors(self) -> list[Tensor]:
        """The tensors, each with its mask attached."""
        pairs = list(zip(self.tensors, self.extents, strict=True))
        made: dict[tuple[int, int], Tensor] = {}  # a tensor that is given twice stays one tensor
        for x, extent in pairs:
            if (key := (id(x), id(extent and extent.mask))) not in made:
                made[key] = extents.with_extent(x, extent)
        return [made[id(x), id(extent and extent.mask)] for x, extent in pairs]

    def arguments(self, tensors: Sequence[Tensor]) -> inspect.BoundArguments:
        """The arguments with these tensors, and with their masks where the layer takes those."""
        leaves = list(self.leaves)
        for position, x in zip(self.positions, tensors, strict=True):
            leaves[position] = x
        for position, index in self.mask_positions.items():
            leaves[position] = private.attached_mask(tensors[index])
        values = keras.tree.pack_sequence_as(list(self.bound.arguments.values()), leaves)
        arguments = dict(zip(self.bound.arguments, values, strict=True))
        return inspect.BoundArguments(self.bound.signature, arguments)

    def run(self, handler: Handler, tensors: Sequence[Tensor] | None = None) -> Any:
        """Run the layer's own code, and let `handler` run the layers that it calls."""
        tensors = self.masked_tensors() if tensors is None else tensors
        if self.hides_masks:
            tensors = [extents.with_extent(x, None) for x in tensors]
        bound, before = self.arguments(tensors), list(map(private.attached_mask, tensors))
        inherited = private.inherited_arguments()
        inherited.clear()  # an earlier run may have changed it
        inherited.update(self.inherited)
        try:
            with setting(HANDLER, handler):
                return self.function(*bound.args, **bound.kwargs)
        finally:
            for x, mask in zip(tensors, before, strict=True):  # attention layers remove them
                private.attach_mask(x, mask)


def has_own_call(layer: Any) -> bool:
    """Whether a user has set `call` on this one layer. A hook stores what it replaced."""
    call = vars(layer).get("call")
    return getattr(call, "replaced", call) is not None


def as_stock(call: LayerCall) -> Any:
    """The handler that runs a layer, and all layers in it, as Keras would without rfpad."""
    call.ran_as_stock = True
    with setting(HANDLER, as_stock):
        return call.function(*call.bound.args, **call.bound.kwargs)


def bind(layer: Any, function: Callable[..., Any], bound: inspect.BoundArguments) -> LayerCall:
    """Sort the arguments of a call into tensors, their masks, and the rest."""
    leaves: list[Any] = []
    spans = {}
    for name, value in bound.arguments.items():
        flat = keras.tree.flatten(value)
        spans[name] = range(len(leaves), len(leaves) + len(flat))
        leaves += flat
    layout = getattr(layer, "data_format", None)
    channels_first = CHANNELS_FIRST.get() if layout is None else layout == "channels_first"
    found = {
        position: extents.attached(leaf, channels_first=channels_first)
        for position, leaf in enumerate(leaves)
        if isinstance(leaf, tf.Tensor)
    }
    owners = {}
    for name, span in spans.items():
        owner = next(iter(spans)) if name == "mask" else name.removesuffix("_mask")
        if owner == name or owner not in spans:
            continue
        for position, of in zip(span, spans[owner], strict=False):
            if of not in found:
                continue
            x, mask = leaves[of], leaves[position]
            if mask is not None and mask is not private.attached_mask(x):
                if (given := _given_extent(layer, x, mask, found[of], channels_first)) is None:
                    continue
                found[of] = extents.intersect(found[of], given, x)
            owners[position] = of
    positions = [position for position in found if position not in owners]
    return LayerCall(
        layer,
        function,
        bound,
        leaves,
        positions,
        {position: positions.index(of) for position, of in owners.items()},
        [leaves[position] for position in positions],
        [found[position] for position in positions],
        dict(private.inherited_arguments()),
    )


def _given_extent(
    layer: Any, x: Tensor, mask: Any, known: Extent | None, channels_first: bool
) -> Extent | None:
    """What an explicit `mask=` says about `x`. `None` if it is some other kind of mask."""
    if not isinstance(mask, tf.Tensor) or len(mask.shape) < 2:
        return None
    if isinstance(layer, keras.layers.Softmax):  # its mask selects among the logits
        return None
    # To a user's layer, a mask of numbers may mean anything, even 1 for padding.
    takes_numbers = is_ours(layer) or type(layer).call.__module__.startswith("keras.")
    if mask.dtype != tf.bool and not takes_numbers:
        return None
    extent = extents.interpret(mask, x, channels_first=channels_first)
    if known is not None and len(known.axes) == len(extent.axes):
        extent = extent._replace(axes=known.axes)
    return extent if extents.fits(extent, x) else None


def output_tensors(outputs: Any) -> list[Tensor]:
    """The tensors among a layer's outputs."""
    return [y for y in keras.tree.flatten(outputs) if isinstance(y, tf.Tensor)]


def replace_tensors(outputs: Any, tensors: Sequence[Tensor]) -> Any:
    """A layer's outputs, with other tensors in the places of `output_tensors`."""
    remaining = iter(tensors)
    flat = [next(remaining) if isinstance(y, tf.Tensor) else y for y in keras.tree.flatten(outputs)]
    return keras.tree.pack_sequence_as(outputs, flat)


def with_output_extents(outputs: Any, found: Sequence[Extent | None]) -> Any:
    """A layer's outputs, each tensor with its extent as its mask."""
    pairs = zip(output_tensors(outputs), found, strict=True)
    return replace_tensors(outputs, [extents.with_extent(*pair) for pair in pairs])


def declared_extents(call: LayerCall, outputs: Any) -> list[Extent | None]:
    """The extents that a layer gives its own outputs: by attaching masks, or in `compute_mask`."""
    layer, declared = call.layer, {}
    method = getattr(type(layer), "compute_mask", None)
    is_stock = method is None or method.__module__.startswith(("keras.", "rfpad."))
    # A Lambda's `mask` argument is its `compute_mask`.
    has_own = not is_stock or (isinstance(layer, keras.layers.Lambda) and layer.mask is not None)
    if has_own and call.tensors:
        inputs = next(iter(call.arguments(call.masked_tensors()).arguments.values()))
        given = keras.tree.map_structure(private.attached_mask, inputs)
        found = keras.tree.flatten(layer.compute_mask(inputs, given))
        declared = dict(zip(map(id, keras.tree.flatten(outputs)), found, strict=False))
        for leaf in keras.tree.flatten(given):  # a mask that is merely handed on says nothing new
            declared = {key: mask for key, mask in declared.items() if mask is not leaf}
    result = []
    for y in output_tensors(outputs):
        extent, mask = extents.attached(y), declared.get(id(y))
        if isinstance(mask, tf.Tensor) and len(mask.shape) > 1:
            extent = extents.interpret(mask, y, channels_first=CHANNELS_FIRST.get())
        result.append(extent if extent is not None and extents.fits(extent, y) else None)
    return result
