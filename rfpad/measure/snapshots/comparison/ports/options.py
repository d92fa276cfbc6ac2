"""The options that mean the same in each framework, however it spells them."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rfpad.measure.snapshots.comparison.ports.layers import KERAS, ONNX, TORCH, Layer, Stage
from rfpad.measure.snapshots.comparison.ports.reason import Reason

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
        if after.name:
            spelling = f" The old side calls it {before.name}." if before.name else ""
            wanted = _written(new, after.name, before.value)
            advice = f"Write {name}={wanted}." + spelling * (before.name != name)
        else:
            advice = f"{new.kind} has no such option, so write this layer yourself, or change it "
            advice += "on the old side."
        holder = new.implied[name][0] if name in new.implied else new
        yield Reason(old, holder, [advice], {name: (shown[0], shown[1])})


def _written(layer: Layer, name: str, value: Any) -> str:
    if name == "approximate" and layer.framework != KERAS:
        value = "tanh" if value else "none"
    elif name == "coordinate_transformation_mode":
        value = "align_corners" if value else "half_pixel"
    elif name in ("mode", "interpolation") and layer.framework != ONNX and value != "nearest":
        value = {4: "bi", 5: "tri"}.get(len(layer.outputs[0].shape), "") + str(value)
    elif name == "linear_before_reset":
        value = int(value)
    elif name in ("dim", "axis"):
        value = layer.outputs[0].shape.index(value) if value in layer.outputs[0].shape else "?"
    return repr(value)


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
            "activation": _first(layer, "activation", "nonlinearity", otherwise="tanh"),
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


def _resizing(layer: Layer) -> Options:
    mode = _first(layer, "interpolation", "mode", onnx="nearest")
    mode = mode._replace(value=mode.value and re.sub("^(bi|tri)", "", str(mode.value)))
    if mode.value not in ("linear", "cubic"):
        return {"mode": mode}
    if layer.framework == ONNX:
        name = "coordinate_transformation_mode"
        return {"mode": mode, "corners": Option(layer.option(name) == "align_corners", name)}
    own = "align_corners" if layer.framework == TORCH else None
    return {"mode": mode, "corners": Option(layer.option("align_corners", False), own)}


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
