"""Turning the stock layers of a model into ours."""

import warnings
from typing import Any, TypeVar

import keras
import tensorflow as tf

from behavior_versions.errors import printable
from rfpad.advice import BehaviorWarning
from rfpad.core.layer import ArgumentError, Layer, describe
from rfpad.histories import Behavior, NotModelledError
from rfpad.histories.stock import same_results, with_one_pin
from rfpad.keras import private
from rfpad.keras.layers import adaptive, convolution, normalization, pooling, resizing, subclasses
from rfpad.keras.layers.base import Versioned, named_layers, stock_class, stops_at_lengths
from rfpad.keras.ragged import hooks, saving
from rfpad.keras.workers import check_workers_agree
from rfpad.settings import SETTING, BehaviorLike

M = TypeVar("M")

OURS: dict[type, Any] = {
    getattr(keras.layers, name): cls
    for module in (adaptive, convolution, normalization, pooling, resizing)
    for name, cls in vars(module).items()
    if isinstance(cls, type) and cls.__module__ == module.__name__ and hasattr(keras.layers, name)
}
"""Our layer for each stock one."""

_CONV_LSTMS = (keras.layers.ConvLSTM1D, keras.layers.ConvLSTM2D, keras.layers.ConvLSTM3D)


class _LeaveAloneError(Exception):
    """Why a layer cannot become one of ours."""


def convert(model: M, behavior: BehaviorLike = 5) -> M:
    """Make a model give each sequence of a masked batch the result that it gets alone.

    The model changes in place. Its conv, pool and normalization layers become rfpad's, and keep
    their identity, names, weights, and results on inputs without a mask. From version 5, the mask
    is also carried through every other layer. A `BehaviorWarning` names each conv or pool that
    could not be given a behavior.

    Those are subclasses with their own `call` or `convolution_op`, `ConvLSTM`, `UpSampling2D` that
    interpolates, and 3-D `"same"` layers whose stride exceeds the kernel by 2 or more. Given a
    mask, they still give each sequence its result alone. `ZeroPadding`, `Cropping` and `UpSampling`
    layers are made to carry a mask too.

    Where an old version would change a stock layer's result, the layer gets a pin:
    `pool_ignore_pad` for a padded max, and `rf_use_mask` for `GlobalAveragePooling1D`. The model's
    own traces are dropped, but another model that shares its layers keeps its traces. A functional
    or Sequential model masks only in front of the windows that reach past a sequence's end, and a
    subclassed one around each of rfpad's layers, which costs more.

    Args:
        model: A Sequential, functional or subclassed model, or a single layer.
        behavior: A version, its text or a `Behavior`. Layers that are rfpad's already move to it,
            which may change their results.

    Returns:
        The model.

    Raises:
        TypeError: `model` is not a Keras layer.
        ValueError: The behavior is unknown, or cannot run one of the layers. The model is then left
            as it was.

    Example:
        >>> model = keras.Sequential([keras.layers.Masking(), keras.layers.GlobalMaxPooling1D()])
        >>> padded = np.float32([[[-2], [-1], [0]]])
        >>> convert(model)(padded).numpy().tolist()
        [[-1.0]]
    """
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"convert takes a Keras model or layer, not {type(model).__name__}")
    wanted = SETTING.resolve(behavior)
    left_alone = _convert(model, wanted, keep_behaviors=False)
    if left_alone:
        warnings.warn(
            "rfpad.keras.convert left these layers as they are, so they follow no behavior. "
            f"To change that, build them on rfpad.keras's layers.{''.join(left_alone)}",
            BehaviorWarning,
            stacklevel=2,
        )
    return model


def _convert(model: Any, wanted: Behavior, *, keep_behaviors: bool) -> list[str]:
    """Convert a model, and return a line for each layer that was left alone."""
    changes, left_alone = [], []
    for path, layer in named_layers(model):
        place = printable(f"{path} ({type(layer).__name__})")
        if keep_behaviors and isinstance(layer, Versioned):
            continue
        try:
            changes.append((layer, *_plan_change(layer, wanted)))
        except _LeaveAloneError as reason:
            left_alone.append(f"\n  {place}: {reason}")
            changes.append((layer, type(layer), wanted))
        except NotModelledError as error:
            raise NotModelledError(f"{place}: {error}") from None
    strategy = getattr(model, "distribute_strategy", None) or tf.distribute.get_strategy()
    check_workers_agree(strategy, wanted)

    # Nothing has changed so far, so an error leaves the model whole.
    hooks.remove(model)
    for layer, cls, chosen in changes:
        if cls is not type(layer):
            _become(layer, cls)
        if isinstance(layer, Versioned):
            layer._adopt(chosen)
            layer.__dict__.update(_converted_to=wanted)
        saving.unmark(layer)
        private.forget_traces(layer)
    # A behavior that reads the padded batch keeps its numbers, so its masks go where they went.
    if stops_at_lengths(wanted.plan(describe("conv", 1, kernel=3, padding=1))):
        hooks.install(model)
        if isinstance(model, keras.Model):
            saving.mark(model, str(wanted))
    return left_alone


def _restore(model: Any, behavior: str) -> None:
    _convert(model, SETTING.resolve(behavior), keep_behaviors=True)


saving.ConvertedModel.restore = _restore


def _spelt_out(layer: Any, ours: type[Versioned]) -> dict[str, Any]:
    """Return the attributes with which our layer does what this stock one does."""
    attributes = dict(ours._more_arguments)
    if "count_include_pad" in attributes:
        attributes["count_include_pad"] = False
    if hasattr(layer, "padding"):
        name = layer.padding.lower()
        attributes["padding"] = "same_upper" if name == "same" else name
    return attributes


def describe_stock(layer: Any, ours: type[Versioned], behavior: Behavior, **changes: Any) -> Layer:
    """Describe the stock layer that has this layer's attributes, with some of them changed."""
    trial: Any = object.__new__(ours)
    vars(trial).update(vars(layer) | changes)
    vars(trial).update(_spelt_out(trial, ours))
    described: Layer = trial._describe(behavior)
    return described


def _plan_change(layer: Any, behavior: Behavior) -> tuple[type, Behavior]:
    """Return the class and the behavior that a layer is to have."""
    ours = OURS.get(stock_class(type(layer)))
    if isinstance(layer, _CONV_LSTMS):
        raise _LeaveAloneError("rfpad has no such layer")
    if isinstance(layer, Versioned):
        if vars(layer).get("_converted_to") == behavior:
            return type(layer), layer.behavior  # the same conversion again keeps its pins
        behavior.plan(layer._describe(behavior))
    if ours is None or isinstance(layer, ours):
        return type(layer), behavior
    if ours is resizing.UpSampling2D and layer.interpolation != "nearest":
        raise _LeaveAloneError(f"{layer.interpolation} interpolation reads past a sequence's end")
    if method := subclasses.own_computation(layer, hooks.own_attributes(layer)):
        raise _LeaveAloneError(f"it has its own {method}")
    if issubclass(ours, Versioned):
        for name in (*dir(ours), *ours._more_arguments, "_behavior"):
            if not hasattr(stock_class(ours), name) and hasattr(layer, name):
                raise _LeaveAloneError(f"its attribute {name} is in the way")
        behavior = _like_stock(layer, ours, behavior)
    cls: type = type(layer)
    return ours if cls in OURS else subclasses.underlaid(cls, ours), behavior


def _like_stock(layer: Any, ours: type[Versioned], behavior: Behavior) -> Behavior:
    """Return the behavior, with a flag pinned if that is needed to keep the stock results."""
    try:
        described = describe_stock(layer, ours, behavior)
    except ArgumentError as error:
        raise _LeaveAloneError(str(error)) from None
    if stock_may_shift(described):
        raise _LeaveAloneError('TensorFlow\'s 3-D "same" may shift windows at such a long stride')

    behavior.plan(described)  # raises for a layer that the behavior's toolkit does not have
    reads_mask = ours is pooling.GlobalAveragePooling1D  # the one stock pool that does
    for candidate in with_one_pin(behavior):
        if same_results(described, candidate, described, stock_reads_mask=reads_mask):
            return candidate
    raise _LeaveAloneError(f'behavior "{behavior}" cannot give its results')


def stock_may_shift(layer: Layer) -> bool:
    """Whether TensorFlow's own kernel may misplace the windows of this layer."""
    padded = layer.windows if "same_upper" in layer.padding else ()
    is_affected = len(padded) == 3 and layer.op != "conv_transpose"
    return is_affected and any(window.stride > window.span + 1 for window in padded)


def _become(layer: Any, cls: type) -> None:
    """Change a layer's class, so that all who hold the layer or its weights still do."""
    if issubclass(cls, Versioned):
        layer.__dict__.update(_spelt_out(layer, cls))
    object.__setattr__(layer, "__class__", cls)
    private.refresh_call_signature(layer)
    layer.supports_masking = True
