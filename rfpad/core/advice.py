"""Warnings for eager calls whose numbers rest on a behavior that nobody chose."""

import sys
import warnings
from types import FrameType

from rfpad.core.layer import Layer
from rfpad.core.source import Inputs
from rfpad.histories import Behavior

Site = tuple[str, int]

LIBRARIES = ("rfpad", "behavior_versions", "torch", "keras", "tensorflow")

_warned: set[Site] = set()
_used_forward: dict[Site, set[Behavior]] = {}
_recomputed: set[Site] = set()


class BehaviorWarning(UserWarning):
    """Results depend on a behavior that was not chosen, or not the one that was."""


def call_site() -> Site:
    """The innermost line outside rfpad and the frameworks."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in LIBRARIES:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def warn_if_unpinned(
    layer: Layer, behavior: Behavior, sizes: tuple[int, ...], ragged: int, site: Site
) -> None:
    """Warn, once for each site, if the newest version could change this call's result."""
    if site in _warned or 0 in sizes:
        return
    newest = behavior.at(behavior.versions[-1])
    old, new = behavior.plan(layer), newest.plan(layer)
    if old.as_called(ragged) == new.as_called(ragged):
        return
    from rfpad.upgrade.prover.proof import compare

    if compare(old, new, Inputs(tuple(sizes), ragged)).is_equal:
        return
    _warn(
        f"no behavior version is set, so this {layer.op} runs at version {behavior.version}, and "
        f"version {newest.version} could give another result. Call "
        f"rfpad.set_behavior_version({behavior.version}) to keep a trained model's numbers, or "
        f"rfpad.set_behavior_version({newest.version}) for a new model.",
        site,
    )
    _warned.add(site)


def watch_recomputation(layer: Layer, behavior: Behavior, site: Site, *, recomputing: bool) -> None:
    """Warn if a backward pass repeats a call under another behavior than its forward pass had."""
    if not recomputing:
        if site in _recomputed:  # a new training step
            _recomputed.discard(site)
            _used_forward.pop(site, None)
        _used_forward.setdefault(site, set()).add(behavior)
        return
    _recomputed.add(site)
    for earlier in tuple(_used_forward.get(site, ())):
        if earlier != behavior and earlier.plan(layer) != behavior.plan(layer):
            _warn(
                f"this {layer.op} ran at {earlier}, but the backward pass recomputes it at "
                f"{behavior}, so its gradients may be wrong. A scope does not reach a "
                "recomputation: pass behavior= to the op, or use a layer.",
                site,
            )
            return


def _warn(message: str, site: Site) -> None:
    warnings.warn_explicit(message, BehaviorWarning, *site)
