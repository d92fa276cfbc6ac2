"""Why two convs or pools differ, by the prover, and the rfpad layer that matches the old one."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from behavior_versions import ConfigError
from rfpad.core import layer as described
from rfpad.core.axes import SlidingAxis, TransposedAxis
from rfpad.core.plan import Plan
from rfpad.core.source import Inputs
from rfpad.histories import parse_behavior
from rfpad.measure.snapshots.comparison.ports.layers import KERAS, ONNX, TORCH, Layer, Stage
from rfpad.measure.snapshots.comparison.ports.reason import Reason
from rfpad.proof import PlanDifference, compare
from rfpad.upgrade.reports.drawing import draw

_VERSION = "5"
"""It follows the definitions that torch, Keras and ONNX share, given the arguments below."""
_SPELLINGS = {
    "kernel": ("kernel_size", "pool_size", "kernel_shape"),
    "stride": ("stride", "strides"),
    "dilation": ("dilation", "dilation_rate", "dilations"),
    "padding": ("padding", "auto_pad", "pads"),
    "groups": ("groups", "group"),
    "ceil_mode": ("ceil_mode",),
    "count_include_pad": ("count_include_pad",),
    "padding_mode": ("padding_mode",),
    "output_padding": ("output_padding",),
}
_MODES = {"constant": "zeros", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_MODES_OF_TORCH = {"Refl": "reflect", "Repl": "replicate", "Circ": "circular"}
_NAMES = {
    TORCH: ("Conv{}d", "ConvTranspose{}d", "MaxPool{}d", "AvgPool{}d"),
    KERAS: ("Conv{}D", "Conv{}DTranspose", "MaxPooling{}D", "AveragePooling{}D"),
}
_LARGEST = 2**20


class Windows(NamedTuple):
    """A conv or a pool as it ran, with the padding layer before it."""

    stage: Stage
    layer: described.Layer
    behavior: str
    plan: Plan
    sizes: tuple[int, ...]


def differing_windows(old: Stage, new: Stage) -> Iterator[Reason]:
    before, after = _windows(old), _windows(new)
    if before is None or after is None or before.layer.rank != after.layer.rank:
        return
    if before.sizes != after.sizes:
        if before.layer.windows == after.layer.windows:
            yield from _padded_by_code(before, after)
        return
    if before.layer.windows != after.layer.windows or before.layer.groups != after.layer.groups:
        names = [name for name in _SPELLINGS if name in ("kernel", "stride", "dilation", "groups")]
        options = _options(before, after, names)
        yield Reason(old.core, new.core, [_advice(before, after)], options)
        return
    tensor = (old.pad or old.core).inputs[0]
    inputs = Inputs(before.sizes, nonnegative=bool((tensor.whole.sample >= 0).all()))
    if (difference := compare(before.plan, after.plan, inputs).difference) is None:
        return
    drawing = [f"  {line}" for line in _drawing(before.plan, after.plan, inputs)]
    sentences = [_why(before, after, difference), *["", *drawing, ""] * bool(drawing)]
    sentences.append(_advice(before, after))
    names = ["padding", "padding_mode", "ceil_mode", "count_include_pad", "output_padding"]
    if new.pad:
        yield Reason(old.pad or old.core, new.pad, sentences)
    else:
        yield Reason(
            old.core, new.core, sentences, {} if old.pad else _options(before, after, names)
        )


def _padded_by_code(old: Windows, new: Windows) -> Iterator[Reason]:
    """The snapshots show that an input has grown, but not at which end."""
    cores, growth = (old.stage.core, new.stage.core), list(map(operator.sub, new.sizes, old.sizes))
    if min(growth) >= 0 and not (new.stage.core.sources or new.stage.pad):
        advice = f"The code before it pads its input. {_advice(old, new)}"
        yield Reason(*cores, [advice, "Take that code out if you use this layer."])
    elif max(growth) <= 0 and not (old.stage.core.sources or old.stage.pad):
        sizes = [" x ".join(map(str, side.sizes)) for side in (old, new)]
        sentence = (
            f"The old side's layer gets an input of size {sizes[0]} from the code before it, and "
            f"this one gets {sizes[1]}. If that code pads, give this layer the same padding."
        )
        yield Reason(*cores, [sentence])


def _options(old: Windows, new: Windows, names: list[str]) -> dict[str, tuple[str, str]]:
    """Those of these arguments that differ, as each side has written them."""
    options = {}
    for name in names:
        values = [getattr(side.layer, name) for side in (old, new)]
        if name == "padding":
            values = [(side.layer.output_padding, *_pads(side)) for side in (old, new)]
        if values[0] != values[1]:
            spelt = [_spelling(side.stage.core, name) for side in (old, new)]
            shown = (
                repr(side.stage.core.option(own, side.layer.arguments().get(name)))
                for side, own in zip((old, new), spelt, strict=True)
            )
            before, after = shown
            if before != after:
                options[spelt[1]] = before, after
    return options


def _spelling(layer: Layer, name: str) -> str:
    given = (own for own in _SPELLINGS[name] if layer.option(own, "NOTSET") != "NOTSET")
    return next(given, _SPELLINGS[name][-1 if layer.framework == ONNX else 0])


def _pads(windows: Windows) -> list[tuple[int, int]]:
    """The cells before and after each axis, at the size that the input had."""
    pads = []
    for axis, size in zip(windows.plan.axes, windows.sizes, strict=True):
        if isinstance(axis, SlidingAxis):
            pads.append((axis.front(size), axis.back(size)))
        elif isinstance(axis, TransposedAxis):
            full = (size - 1) * axis.window.stride + axis.window.span
            pads.append((axis.crop, full - axis.crop - axis.output_size(size)))
    return pads


def _why(old: Windows, new: Windows, difference: PlanDifference) -> str:
    size, kind = " x ".join(map(str, old.sizes)), difference.kind
    verb = "crops" if old.plan.op == "conv_transpose" else "pads"
    pads = [", ".join(map(str, _pads(side))) for side in (old, new)]
    detail = f" Before and after each axis, the old side {verb} {pads[0]} and the new {pads[1]}."
    detail *= pads[0] != pads[1]
    if kind is None:
        return f"On an input of size {size}, it has another number of outputs.{detail}"
    if old.plan.padding_mode != new.plan.padding_mode:
        modes = old.plan.padding_mode, new.plan.padding_mode
        return f"The old side's padding is {modes[0]!r}, and the new side's is {modes[1]!r}."
    if not kind.same_cells:
        return f"On an input of size {size}, its windows lie elsewhere.{detail}"
    if old.plan.zero_padding == new.plan.zero_padding:
        return "A window that reaches past the input's end has another divisor."
    side = "old" if old.plan.zero_padding else "new"
    effect = "can win a max" if old.plan.op == "max_pool" else "count in a mean"
    return f"Only on the {side} side is the padding zeros, which {effect}."


def _drawing(old: Plan, new: Plan, inputs: Inputs) -> list[str]:
    """Shorten the input by whole strides, which keeps what happens at its edges."""
    sizes = []
    for axis, size in zip(old.axes, inputs.sizes, strict=True):
        assert size is not None
        assert isinstance(axis, SlidingAxis | TransposedAxis)
        least = axis.window.span + 1
        sizes.append(size if size < least else least + (size - least) % axis.window.stride)
    for tried in (tuple(sizes), inputs.sizes):
        if difference := compare(old, new, inputs._replace(sizes=tried)).difference:
            return draw((old, new), difference, ("old", "new"))
    return []


def _advice(old: Windows, new: Windows) -> str:
    layer, core = old.layer, new.stage.core
    replaced = f" in place of {core.title} and the padding before it" if new.stage.pad else ""
    if core.framework not in _NAMES:
        return f"To match the old side, give the node {_attributes(old)}{replaced}."
    behavior = old.behavior
    if old.plan != parse_behavior(behavior).plan(layer):
        behavior = "2"  # the last version at which zeros of padding can win a max
    is_torch = core.framework == TORCH
    name = _NAMES[core.framework][described.OPS.index(layer.op)].format(layer.rank)
    arguments = layer.arguments() | {"kernel": layer.kernel}
    usual = described.describe(layer.op, layer.rank, kernel=1, stride=1).arguments()
    usual |= {"count_include_pad": False if behavior == _VERSION else None}
    given = {key: value for key, value in arguments.items() if usual.get(key) != value}
    if layer.op.endswith("pool"):
        given = {"stride": arguments["stride"]} | given
    first = [_short(given.pop("kernel"))]
    if layer.op.startswith("conv"):
        channels = [_channels(core, tensors[0].shape) for tensors in (core.inputs, core.outputs)]
        if core.kind.startswith("Depthwise"):
            name = f"Depthwise{name}"
            given |= {"depth_multiplier": channels[1] // channels[0]}
            given.pop("groups", None)
        elif core.family == "separable":
            name, first = f"Separable{name}", [channels[1], *first]
            given |= {"depth_multiplier": core.option("depth_multiplier", 1)}
            given.pop("groups", None)
        else:
            first = [*(channels if is_torch else channels[1:]), *first]
        if not any(path.endswith("bias") for path in core.call.weights):
            given["bias" if is_torch else "use_bias"] = False
    if not is_torch:
        names = {"stride": "strides", "dilation": "dilation_rate"}
        given = {names.get(key, key): value for key, value in given.items()}
        for key, default in (("activation", "linear"), ("data_format", "channels_last")):
            if core.option(key, default) != default:
                given[key] = core.option(key)
    given["behavior"] = int(behavior) if behavior.isdigit() else behavior
    words = [*map(repr, first), *(f"{key}={_short(value)!r}" for key, value in given.items())]
    call = f"rfpad.{core.framework}.{name}({', '.join(words)})".replace("'", '"')
    return f"To match the old side, write {call}{replaced}."


def _short(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    if any(isinstance(part, list) for part in value):
        return [tuple(part) if isinstance(part, list) else part for part in value]
    return value[0] if len(set(value)) == 1 else tuple(value)


def _attributes(old: Windows) -> str:
    layer, pads = old.layer, _pads(old)
    given: dict[str, object] = {"strides": list(layer.stride)}
    given |= {"kernel_shape": list(layer.kernel)} if layer.op.endswith("pool") else {}
    given |= {"dilations": list(layer.dilation)} if max(layer.dilation) > 1 else {}
    given["pads"] = [pad[end] for end in (0, 1) for pad in pads]
    if layer.op.endswith("pool"):
        given["ceil_mode"] = int(layer.ceil_mode)
    if layer.op == "conv_transpose":  # A node cannot crop less than nothing.
        given["pads"] = [max(pad[end], 0) for end in (0, 1) for pad in pads]
        given["output_padding"] = [max(-after, 0) for _, after in pads]
    if layer.op == "avg_pool":
        given["count_include_pad"] = int(old.plan.zero_padding)
    text = ", ".join(f"{key}={value}" for key, value in given.items())
    if layer.padding_mode != "zeros" or (layer.op == "max_pool" and old.plan.zero_padding):
        return f"{text}, but put those pads in a Pad node that pads with {layer.padding_mode}"
    return text


def _windows(stage: Stage) -> Windows | None:
    """None if the options do not tell, or do not explain the shape of the output."""
    core = stage.core
    # A subclass may have anything in an attribute of a well-known name.
    with contextlib.suppress(ConfigError, ValueError, TypeError, LookupError):
        sizes = _spatial(core, (stage.pad or core).inputs[0].shape)
        arguments = _arguments(core, len(sizes))
        op = "conv" if core.family == "separable" else core.family
        layer = described.describe(op, len(sizes), **arguments)
        if stage.pad:
            if set(layer.padding) != {(0, 0)} or stage.pad not in core.sources:
                return None
            pads, mode = _padding(stage.pad, core)
            if mode != "zeros" and op != "conv":
                return None
            counts = True if core.family == "avg_pool" else None
            layer = layer._replace(padding=pads, padding_mode=mode, count_include_pad=counts)
        behavior = (core.call.record.behavior or _VERSION).removeprefix("rfpad:")
        plan = parse_behavior(behavior).plan(layer)
        plan = plan._replace(zero_padding=True) if stage.pad else plan
        counted = tuple(axis.output_size(size) for axis, size in zip(plan.axes, sizes, strict=True))
        is_small = max(*sizes, *(window.span for window in layer.windows)) <= _LARGEST
        if is_small and counted == _spatial(core, core.outputs[0].shape):
            return Windows(stage, layer, behavior, plan, sizes)
    return None


def _arguments(core: Layer, rank: int) -> dict[str, Any]:
    given = {name: core.option(_spelling(core, name)) for name in _SPELLINGS}
    given = {name: value for name, value in given.items() if value is not None}
    if core.framework == ONNX:
        given.setdefault("stride", 1)
        given.setdefault("padding", [0] * 2 * rank)
        if isinstance(pads := given["padding"], list):
            given["padding"] = list(zip(pads[:rank], pads[rank:], strict=True))
        if "kernel" not in given:
            given["kernel"] = next(iter(core.call.weights.values())).shape[2:]
    if core.kind.startswith(("Depthwise", "Separable")):
        given["groups"] = _channels(core, core.inputs[0].shape)
    is_plain = core.framework == KERAS and not core.call.record.behavior
    if is_plain and core.family == "conv_transpose" and given["padding"] == "valid":
        # Keras gives each cell a whole stride, even if the kernel is shorter.
        windows = described.describe(core.family, rank, **given).windows
        given.setdefault("output_padding", [max(w.stride - w.span, 0) for w in windows])
    if given["padding"] == "same" and not core.call.record.behavior:
        given["padding"] = "same_upper"
    if core.family == "avg_pool" and not core.call.record.behavior:
        given.setdefault("count_include_pad", False)
    if core.option("divisor_override") or core.option("output_shape"):
        raise ValueError("no plan has this option")
    return given


def _padding(pad: Layer, core: Layer) -> tuple[tuple[described.Padding, ...], str]:
    rank = len(core.inputs[0].shape) - 2
    if pad.option("value") or pad.option("constant_value") not in (None, 0, [0]):
        raise ValueError("the padding is neither zeros nor cells of the input")
    if pad.framework == ONNX:
        given, mode = pad.option("pads"), _MODES[pad.option("mode", "constant")]
        if given is None and (computed := pad.call.inputs["1"]):  # as torch exports them
            given = computed.whole.sample.astype(int).tolist()
        pairs = list(zip(given[2 : rank + 2], given[rank + 4 :], strict=True))
    elif pad.framework == TORCH:
        given, mode = pad.option("padding"), _MODES_OF_TORCH.get(pad.kind[:4], "zeros")
        pairs = list(zip(given[::2], given[1::2], strict=True))[::-1]
    else:
        given, mode = pad.option("padding"), "zeros"
        pairs = [given] if rank == 1 else given
    return described.describe("conv", rank, kernel=1, padding=pairs).padding, mode


def _spatial(core: Layer, shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[1:-1] if core.is_channels_last else shape[2:]


def _channels(core: Layer, shape: tuple[int, ...]) -> int:
    return shape[-1 if core.is_channels_last else 1]
