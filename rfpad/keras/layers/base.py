"""What the conv and pool layers share: a behavior that travels with them, and masks."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import keras
import numpy as np
import tensorflow as tf

from behavior_versions import ConfigError
from behavior_versions.errors import quote
from rfpad import advice, engine
from rfpad.core.axes import Axis, SlidingAxis, Split
from rfpad.core.layer import Layer, describe
from rfpad.core.plan import Plan
from rfpad.histories import Behavior, PastLength
from rfpad.keras import masks, private
from rfpad.keras.masks import Tensor
from rfpad.keras.workers import check_workers_agree
from rfpad.settings import SETTING, BehaviorLike

Shape = Sequence[int | None]
C = TypeVar("C", bound=type)

OVER_REAL_CELLS = SETTING.resolve(5)
"""The plans that layers without a behavior of their own use."""

STORED_BEHAVIOR = "rfpad_behavior"
"""The key, among a layer's stored variables, of the UTF-8 bytes of its behavior."""


def serializable(cls: C) -> C:
    """Let saved models find a class, as `rfpad>Name`."""
    keras.saving.register_keras_serializable("rfpad")(cls)
    return cls


def stock_class(cls: type) -> Any:
    """The class of Keras's own that a class derives from."""
    return next(base for base in cls.__mro__ if base.__module__.startswith("keras."))


def named_layers(model: Any, closed: tuple[type, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The model and each layer in it, once, with a path of names such as `encoder/conv1d`.

    The layers inside `closed` classes are left out.
    """
    seen = set()
    pending = [(model.name, model)]
    while pending:
        path, layer = pending.pop()
        if id(layer) in seen:
            continue
        seen.add(id(layer))
        yield path, layer
        if isinstance(layer, closed):
            continue
        prefix = "" if layer is model else f"{path}/"
        pending += [(prefix + child.name, child) for child in reversed(private.sublayers(layer))]


def is_ours(layer: Any) -> bool:
    """Whether rfpad wrote all the code with which a layer computes its outputs and masks."""
    methods = [getattr(type(layer), name, None) for name in ("call", "convolution_op")]
    first, *others = [getattr(method, "__module__", "") for method in methods if method is not None]
    return first.startswith("rfpad.") and all(m.startswith(("rfpad.", "keras.")) for m in others)


def stops_at_lengths(plan: Plan) -> bool:
    """Whether a plan gives each sequence of a batch the result that it gets alone."""
    sliding = [axis for axis in plan.axes if isinstance(axis, SlidingAxis)]
    follows_batch = any(isinstance(a.before, Split) and not a.per_sequence for a in sliding)
    return plan.past_length is PastLength.PADDING and not follows_batch


class MaskReader(keras.layers.Layer):  # type: ignore[misc]
    """The base of rfpad's layers. An input keeps its mask when Keras casts it for the layer."""

    @property
    def dtype_policy(self) -> Any:
        private.keep_masks_in_casts(self)  # Keras asks for the policy just before each cast
        return super().dtype_policy

    @dtype_policy.setter
    def dtype_policy(self, value: Any) -> None:
        keras.layers.Layer.dtype_policy.fset(self, value)


class Versioned(MaskReader):
    """Mixed in ahead of a stock layer, which still owns the arguments and the weights."""

    _op: ClassVar[str]
    _more_arguments: ClassVar[Mapping[str, Any]] = {}
    """The op's arguments that the stock layer lacks, with their defaults."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if stock_class(cls) in cls.__bases__ and "__init__" not in vars(cls):
            _show_arguments(cls)

    def __init__(self, *args: Any, behavior: BehaviorLike | None = None, **kwargs: Any) -> None:
        more = {key: kwargs.pop(key, default) for key, default in self._more_arguments.items()}
        bound = inspect.signature(stock_class(type(self)).__init__).bind(self, *args, **kwargs)
        # Keras refuses our paddings, and a dilation beside a stride, so it sees neither.
        given = bound.arguments
        withheld = {key: given.pop(key) for key in ("padding", "dilation_rate") if key in given}
        super().__init__(*bound.args[1:], **bound.kwargs)
        for key, value in (withheld | more).items():
            setattr(self, key, value.lower() if isinstance(value, str) else value)
        layer = describe(self._op, self._rank, **self._arguments())
        if "dilation_rate" in withheld:
            self.dilation_rate = layer.dilation
        chosen, pinned = SETTING.choice() if behavior is None else (SETTING.resolve(behavior), True)
        chosen.plan(self._describe(chosen))
        check_workers_agree(tf.distribute.get_strategy(), chosen)
        self._adopt(chosen, unpinned_at=None if pinned else advice.call_site())

    def _adopt(self, behavior: Behavior, unpinned_at: tuple[str, int] | None = None) -> None:
        # Past Keras's tracking, which would wrap the tuple.
        self.__dict__.update(_behavior=behavior, _unpinned_at=unpinned_at)

    @property
    def behavior(self) -> Behavior:
        """The behavior that the layer was made with. Only `convert` changes it."""
        behavior: Behavior = self._behavior
        return behavior

    @property
    def _gives_results_alone(self) -> bool:
        return stops_at_lengths(self._plan)

    @property
    def _plan(self) -> Plan:
        return self.behavior.plan(self._describe(self.behavior))

    @property
    def _rank(self) -> int:
        return int((self.input_spec.ndim or self.input_spec.min_ndim) - 2)

    @property
    def _channels_last(self) -> bool:
        return bool(self.data_format == "channels_last")

    def _arguments(self) -> dict[str, Any]:
        """The layer's arguments, as `describe` names them."""
        return {key: getattr(self, key) for key in ("padding", *self._more_arguments)}

    def _describe(self, behavior: Behavior) -> Layer:
        return describe(self._op, self._rank, **self._arguments())

    def _spatial(self, shape: Shape) -> tuple[Any, ...]:
        return tuple(shape[1:-1] if self._channels_last else shape[2:])

    def _channels(self, shape: Shape) -> Any:
        return shape[-1 if self._channels_last else 1]

    def _output_channels(self, channels: int | None) -> int | None:
        return channels

    def _compute(self, inputs: Tensor, lengths: Tensor | None) -> Tensor:
        return self._run(self._describe(self.behavior), inputs, lengths=lengths)[0]

    def _run(
        self,
        layer: Layer,
        x: Tensor,
        *weights: Tensor | None,
        lengths: Tensor | None,
        **hints: bool,
    ) -> tuple[Tensor, Tensor | None]:
        if self._unpinned_at is not None and lengths is not None:
            advice.refuse_to_ignore_lengths(layer, self.behavior, "a mask")
        if self._unpinned_at is not None and tf.executing_eagerly():
            sizes, ragged = self._spatial(x.shape), 0 if lengths is None else lengths.shape[1]
            advice.warn_if_unpinned(layer, self.behavior, sizes, ragged, self._unpinned_at)
        weight, bias = weights or (None, None)
        if weight is not None and not self._channels_last:
            # A Keras kernel has one layout for both data formats.
            weight = tf.transpose(weight, [layer.rank + 1, layer.rank, *range(layer.rank)])
        return engine.run(
            layer,
            self.behavior,
            x,
            weight,
            bias,
            lengths,
            channels_last=self._channels_last,
            hints=masks.HINTS.get()._replace(**hints),
        )

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        box = masks.read(self.name, inputs, mask, channels_last=self._channels_last)
        return box.guard(self._compute(inputs, box.lengths))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) != self._rank + 2:
            raise ValueError(
                f"layer {quote(self.name)} got inputs of shape {tuple(input_shape)}. "
                f"Give it {self._rank + 2} axes: batch, channels and {self._rank} spatial."
            )
        sizes = _output_sizes(
            self._describe(self.behavior), self.behavior, self._spatial(input_shape)
        )
        batch, channels = input_shape[0], self._output_channels(self._channels(input_shape))
        return (batch, *sizes, channels) if self._channels_last else (batch, channels, *sizes)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        return output_mask(
            self._describe(self.behavior), self.behavior, masks.mask_of(inputs, mask)
        )

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        more = {key: getattr(self, key) for key in self._more_arguments}
        return config | more | {"behavior": str(self.behavior)}

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store[STORED_BEHAVIOR] = np.frombuffer(str(self.behavior).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        variables = {key: store[key] for key in list(store.keys())}
        if STORED_BEHAVIOR in variables:
            self._accept_stored(np.asarray(variables.pop(STORED_BEHAVIOR)).tobytes())
        super().load_own_variables(variables)

    # `tf.train.Checkpoint` calls the next two. It skips a layer for which a file has no tensor.

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        with tf.device("CPU:0"):
            return {STORED_BEHAVIOR: tf.constant(str(self.behavior))}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, Tensor]) -> Any:
        stored = restored_tensors[STORED_BEHAVIOR]
        if tf.executing_eagerly():
            return self._accept_stored(tf.convert_to_tensor(stored).numpy())
        problem = f"layer {quote(self.name)} has behavior {self.behavior}, but its weights have"
        return tf.debugging.Assert(tf.equal(stored, str(self.behavior)), [problem, stored])

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        object_map[self] = self  # for an asynchronous checkpoint; the text is on the host

    def _accept_stored(self, text: bytes) -> None:
        stored = SETTING.resolve(text.decode())
        # It is never adopted: traces that this layer cannot reach would keep the old one.
        if stored != self.behavior:
            raise ConfigError(
                f"layer {quote(self.name)} has behavior {self.behavior}, but its weights were "
                f'saved under {stored}. Build it with behavior="{stored}", or call '
                f'rfpad.keras.convert(model, behavior="{stored}"), and load them again.'
            )
        self._adopt(stored)  # now it counts as chosen


def _show_arguments(cls: Any) -> None:
    """Let `help` and `inspect` list the stock layer's arguments, and then ours."""

    def init(self: Versioned, *args: Any, **kwargs: Any) -> None:
        super(cls, self).__init__(*args, **kwargs)

    *stock, rest = inspect.signature(stock_class(cls).__init__).parameters.values()
    ours = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in {**cls._more_arguments, "behavior": None}.items()
    ]
    vars(init)["__signature__"] = inspect.Signature([*stock, *ours, rest])
    init.__name__, init.__qualname__ = "__init__", f"{cls.__qualname__}.__init__"
    cls.__init__ = init


@serializable
class OutputMask(keras.layers.Layer):  # type: ignore[misc]
    """A layer's `compute_mask` as a node, which a functional model can run and save."""

    def __init__(
        self, op: str, rank: int, arguments: dict[str, Any], behavior: str, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        layer = describe(op, rank, **arguments)
        # Past Keras's tracking, which would wrap the tuples.
        self.__dict__.update(_described=layer, _behavior=SETTING.resolve(behavior))

    def call(self, inputs: Tensor) -> Tensor:
        return output_mask(self._described, self._behavior, inputs)

    def compute_output_spec(self, inputs: Tensor) -> Tensor:
        sizes = _output_sizes(self._described, self._behavior, inputs.shape[1:])
        return keras.KerasTensor((inputs.shape[0], *sizes), dtype="bool")


def _output_sizes(layer: Layer, behavior: Behavior, sizes: Sequence[Any]) -> list[Any]:
    """The output sizes of as many leading axes as there are sizes. `None` stays unknown."""
    pairs = zip(behavior.plan(layer).axes, sizes, strict=False)
    return [None if size is None else axis.output_size(size) for axis, size in pairs]


def output_mask(layer: Layer, behavior: Behavior, mask: Tensor | None) -> Tensor | None:
    """The mask of a layer's outputs, from that of its inputs."""
    if mask is None:
        return None
    if keras.backend.is_keras_tensor(mask):
        arguments = layer.arguments() | {"kernel": list(layer.kernel)}
        return OutputMask(layer.op, layer.rank, arguments, str(behavior))(mask)
    known = masks.known_lengths(mask)
    if known is not None and all(
        map(_keeps_size, behavior.plan(layer).axes[: len(mask.shape) - 1])
    ):
        return mask
    given = masks.lengths_of(tf.cast(mask, tf.bool)) if known is None else known.lengths
    lengths = tf.stack(_output_sizes(layer, behavior, tf.unstack(given, axis=1)), axis=1)
    result = masks.from_lengths(lengths, _output_sizes(layer, behavior, masks.sizes_of(mask)[1:]))
    if known is not None:
        masks.remember(result, known._replace(lengths=lengths))
    return result


def _keeps_size(axis: Axis) -> bool:
    return isinstance(axis, SlidingAxis) and axis.window.stride == 1 and axis.slack == -1
