"""How a layer resizes, in ONNX's terms, and the arguments that make another layer do the same."""

import re
from typing import NamedTuple

from rfpad.measure.snapshots.comparison.ports.layers import KERAS, ONNX, TORCH, Layer


class Resizing(NamedTuple):
    mode: str | None
    grid: str
    """Where the new cells lie among the old, as in `coordinate_transformation_mode`."""
    detail: object = None
    """How "nearest" rounds, or the coefficient of "cubic"."""


_FLOORED = Resizing("nearest", "asymmetric", "floor")
_CENTRED = Resizing("nearest", "half_pixel", "round_prefer_ceil")


def resizing_of(layer: Layer) -> Resizing:
    if layer.framework == ONNX:
        mode = str(layer.option("mode", "nearest"))
        grid = str(layer.option("coordinate_transformation_mode", "half_pixel"))
        details = {
            "nearest": layer.option("nearest_mode", "round_prefer_floor"),
            "cubic": layer.option("cubic_coeff_a", -0.75),
        }
        return Resizing(mode, grid.removeprefix("pytorch_"), details.get(mode))
    given, is_keras = (
        layer.option("interpolation") or layer.option("mode"),
        layer.framework == KERAS,
    )
    if given in ("nearest", "nearest-exact"):
        return _FLOORED if given == "nearest" and not is_keras else _CENTRED
    name = re.sub("^(bi|tri)", "", str(given)) if given else None
    grid = "align_corners" if layer.option("align_corners") else "half_pixel"
    return Resizing(name, grid, (-0.5 if is_keras else -0.75) if name == "cubic" else None)


def resizing_like(old: Layer, new: Layer) -> dict[str, object]:
    """Nothing if the new side's framework cannot resize in that way."""
    wanted, now = resizing_of(old), resizing_of(new)
    mode, grid, detail = wanted
    if mode not in ("nearest", "linear", "cubic"):
        return {}
    if mode == "cubic" and KERAS in (old.framework, new.framework):  # It has other coefficients.
        return {}
    if new.framework == ONNX:
        last = "nearest_mode" if mode == "nearest" else "cubic_coeff_a"
        names = "mode", "coordinate_transformation_mode", last
        both = zip(names, wanted, now, strict=True)
        return {name: value for name, value, given in both if value not in (given, None)}
    if mode == "nearest":
        if _only_repeats(old) and wanted in (_FLOORED, _CENTRED):
            wanted = _FLOORED if new.framework == TORCH else _CENTRED
        if new.framework == KERAS:
            return {"interpolation": mode} if wanted == _CENTRED else {}
        if (name := {_FLOORED: mode, _CENTRED: "nearest-exact"}.get(wanted)) is None:
            return {}
        is_set = new.option("align_corners") is not None  # torch refuses it with this mode.
        return {"mode": name, "align_corners": None} if is_set else {"mode": name}
    name = {4: "bi", 5: "tri"}.get(len(new.outputs[0].shape), "") + mode
    if new.framework == KERAS:
        return {"interpolation": name} if grid == "half_pixel" else {}
    if grid not in ("half_pixel", "align_corners") or detail not in (None, -0.75):
        return {}
    arguments: dict[str, object] = {"mode": name} if mode != now.mode else {}
    is_aligned = grid == "align_corners"
    if is_aligned != (now.grid == "align_corners"):
        arguments["align_corners"] = is_aligned
    return arguments


def _only_repeats(layer: Layer) -> bool:
    """Whether each size grows by a whole factor, where both ways to find the nearest cell agree."""
    sizes = zip(layer.inputs[0].shape, layer.outputs[0].shape, strict=False) if layer.inputs else ()
    return all(after % before == 0 for before, after in sizes)
