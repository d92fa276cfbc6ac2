"""The options that mean the same in each framework, however it spells them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rfpad.measure.snapshots.comparison.ports.layers import KERAS, ONNX, TORCH, Layer, Stage
from rfpad.measure.snapshots.comparison.ports.reason import Reason
from rfpad.measure.snapshots.comparison.ports.resizing import resizing_like, resizing_of

_FUNCTIONS = {"swish": "silu", "hardsilu": "hardswish", "relu6": "clip", "hardtanh": "clip"}
_KERAS_DEFAULTS: dict[str, dict[str, object]] = {
    "leakyrelu": {"slope": 0.2},
    "gelu": {"approximate": False},
    "elu": {"alpha": 1},
}


class Option(NamedTuple):
    value: Any
    """In a form that all frameworks share."""
    name: str | None = None
    """What this framework calls it. None if it has no such option, and always does the same."""


Options = dict[str, Option]


def differing_options(old: Layer, new: Layer) -> Iterator[Reason]:
    """Compare two layers of one family."""
    if old.family == "activation":
        yield from _differing_activations(old, new)
    else:
        yield from _differences(old, new, _options(old), _options(new))
    if (is_training := _is_training(new)) != _is_training(old):
        yield training_reason(old, new, is_new=is_training)


def training_reason(old: Layer, new: Layer, *, is_new: bool) -> Reason:
    layer = new if is_new else old
    fix = {TORCH: "Call the model's eval()", KERAS: "Call the model with training=False"}
    sentence = (
        f"Only the {'new' if is_new else 'old'} side runs {layer.title} in training mode. "
        f"{fix.get(layer.framework, 'Export the model in eval mode')}."
    )
    return Reason(old, new, [sentence], {"training": (str(not is_new), str(is_new))})


def lone_training(old: Layer, new: Layer) -> Iterator[Reason]:
    """For layers of different families, of which one may do nothing outside training."""
    if _is_training(old) != _is_training(new):
        yield training_reason(old, new, is_new=_is_training(new))


def built_in_activations(old: Stage, new: Stage) -> Iterator[Reason]:
    """Compare the `activation` of a Keras conv or dense layer with the other side's next layer."""
    sides = []
    for stage in (old, new):
        sides.append(stage.core if stage.core.has_activation else stage.activation)
    before, after = sides
    if before is not old.core and after is not new.core:
        return
    if before and after:
        yield from _differing_activations(before, after)
    elif before and not new.norm and new.ends[-1].users:
        sentence = f"{before.title} of the old side ends with {_spelt(before)}. Add that after it."
        yield Reason(before, new.core, [sentence])
    elif after and not old.norm and old.ends[-1].users:
        sentence = f"It ends with {_spelt(after)}, and the old side does not. Remove that."
        yield Reason(old.core, after, [sentence])


def _differing_activations(old: Layer, new: Layer) -> Iterator[Reason]:
    (before, old_options), (after, new_options) = _activation(old), _activation(new)
    if before == after:
        yield from _differences(old, new, old_options, new_options)
    elif before and after:
        sentence = f"It computes {_spelt(new)}, where the old side computes {_spelt(old)}."
        yield Reason(old, new, [sentence])


def _spelt(layer: Layer) -> str:
    if name := layer.option("activation"):
        return f"the activation {name!r}"
    options = _activation(layer)[1].values()
    given = ", ".join(f"{o.name}={layer.option(o.name, o.value)!r}" for o in options if o.name)
    return f"{layer.kind}({given})"


def _differences(old: Layer, new: Layer, olds: Options, news: Options) -> Iterator[Reason]:
    for meaning, after in news.items():
        before = olds.get(meaning, after)
        if None in (before.value, after.value) or _is_equal(before.value, after.value):
            continue
        shown = [
            repr(layer.option(option.name or "", option.value))
            for layer, option in ((old, before), (new, after))
        ]
        name = after.name or before.name or meaning
        if after.name and (wanted := _written(old, new, after.name, before.value)):
            spelling = f" The old side calls it {before.name}." if before.name else ""
            advice = f"Write {wanted}." + spelling * (before.name != name)
        elif after.name:
            advice = f"No {name} gives what the old side computes, so write this layer yourself."
        elif meaning == "slope" and new.option("activation") == "leaky_relu":
            advice = f"Put keras.layers.LeakyReLU({before.value}) in place of that activation."
        else:
            advice = f"{new.kind} has no such option, so write this layer yourself, or change it "
            advice += "on the old side."
        holder = new.implied[name][0] if name in new.implied else new
        yield Reason(old, holder, [advice], {name: (shown[0], shown[1])})


def _written(old: Layer, new: Layer, name: str, value: Any) -> str | None:
    """The arguments that give `new` this value, or None if there are none."""
    if new.family == "resize":
        arguments = resizing_like(old, new).items()
        return ", ".join(f"{key}={given!r}" for key, given in arguments) or None
    if name == "approximate" and new.framework != KERAS:
        value = "tanh" if value else "none"
    elif name in ("linear_before_reset", "reset_after"):
        value = int(value) if new.framework == ONNX else bool(value)
    elif name == "nonlinearity" and value not in ("tanh", "relu"):
        return None
    elif name in ("dim", "axis"):
        value = _axis_like(old, new)
    return None if value is None else f"{name}={value!r}"


def _axis_like(old: Layer, new: Layer) -> int | None:
    """The axis of `new` that stands for the one along which `old` works."""
    before, after = old.outputs[0].shape, new.outputs[0].shape
    axis = _first(old, "dim", "axis").value % len(before)
    if before == after:
        return int(axis)
    # Of several axes of one size, the batch stays in front and the channels change ends.
    alike = [place for place, size in enumerate(after) if size == before[axis]]
    if axis and len(alike) > 1:
        alike = [place for place in alike if place]
    return alike[-1 if axis == 1 else 0] if alike else None


def _is_equal(old: Any, new: Any) -> bool:
    if isinstance(old, float | int) and isinstance(new, float | int):
        return math.isclose(old, new, rel_tol=1e-6)
    return bool(old == new)


def _first(layer: Layer, *names: str, onnx: Any = None, otherwise: Any = None) -> Option:
    """The option by any of these names. A file may leave out the last one, which is ONNX's."""
    for name in names:
        if (value := layer.option(name)) is not None:
            return Option(value, name)
    return Option(onnx, names[-1]) if layer.framework == ONNX else Option(otherwise)


def _options(layer: Layer) -> Options:
    if layer.family in ("batch_norm", "norm"):
        return {
            "eps": _first(layer, "eps", "epsilon", onnx=1e-5),
            "groups": _first(layer, "groups", "num_groups"),
        }
    if layer.family == "resize":
        return _resizing(layer)
    if layer.family == "recurrent":
        is_torch = layer.framework == TORCH
        is_gru = "GRU" in layer.kind
        return {
            "activation": _recurrent_activation(layer),
            "gates": _first(layer, "recurrent_activation", otherwise="sigmoid"),
            "reset": _first(
                layer,
                "reset_after",
                "linear_before_reset",
                onnx=0 if is_gru else None,
                otherwise=True if is_gru and is_torch else None,
            ),
        }
    return {}


def _recurrent_activation(layer: Layer) -> Option:
    if layer.framework != TORCH:
        return _first(layer, "activation")
    # `nonlinearity` itself is concealed.
    function = {"RNN_TANH": "tanh", "RNN_RELU": "relu"}.get(str(layer.option("mode")))
    return Option(function, "nonlinearity") if function else Option("tanh")


def _resizing(layer: Layer) -> Options:
    own = resizing_of(layer)
    mode = Option(own.mode, "interpolation" if layer.framework == KERAS else "mode")
    if own.mode not in ("linear", "cubic"):
        return {"mode": mode}
    name = {TORCH: "align_corners", ONNX: "coordinate_transformation_mode"}.get(layer.framework)
    corners = {"align_corners": True, "half_pixel": False}.get(own.grid, own.grid)
    return {"mode": mode, "corners": Option(corners, name)}


def _activation(layer: Layer) -> tuple[str | None, Options]:
    """A name for the function, or None if it is not known, and its parameters."""
    is_named = "activation" in layer.call.record.options
    name = str(layer.option("activation", "") if is_named else layer.kind).lower()
    name = name.replace("_", "").removesuffix("activation")
    function = _FUNCTIONS.get(name, name) or None
    if name == "relu6":
        return function, {"low": Option(0.0), "high": Option(6.0)}
    if name == "hardsigmoid":
        slope = 0.2 if layer.package == "tf_keras" else 1 / 6
        return function, {"slope": _first(layer, "alpha", onnx=0.2, otherwise=slope)}
    if is_named:
        return function, {key: Option(v) for key, v in _KERAS_DEFAULTS.get(name, {}).items()}
    if name == "relu" and layer.option("threshold"):
        return None, {}
    if name == "relu" and layer.option("negative_slope"):
        function = "leakyrelu"
    elif name == "relu" and layer.option("max_value") is not None:
        return "clip", {"low": Option(0.0), "high": _first(layer, "max_value")}
    return function, _parameters(layer, function)


def _parameters(layer: Layer, function: str | None) -> Options:
    if function == "leakyrelu":
        return {"slope": _first(layer, "negative_slope", "alpha", onnx=0.01)}
    if function == "elu":
        return {"alpha": _first(layer, "alpha", onnx=1.0)}
    if function == "clip":
        return {"low": _first(layer, "min_val", "min"), "high": _first(layer, "max_val", "max")}
    if function == "gelu":
        given = _first(layer, "approximate", onnx="none")
        return {"approximate": given._replace(value=given.value and given.value != "none")}
    if function in ("softmax", "logsoftmax"):
        axis, shape = _first(layer, "dim", "axis"), layer.outputs[0].shape
        is_known = isinstance(axis.value, int) and -len(shape) <= axis.value < len(shape)
        return {"size of the axis": axis._replace(value=shape[axis.value] if is_known else None)}
    return {}


def _is_training(layer: Layer) -> bool:
    if layer.family != "batch_norm":
        return layer.family == "dropout"  # One that changes nothing counts as a view.
    if layer.framework == KERAS:
        given = layer.call.inputs.get("training")
        return bool(given and given.whole.sample.any())
    return bool(layer.option("training") or layer.option("training_mode"))
