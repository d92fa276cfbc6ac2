"""Errors and warnings for calls whose numbers rest on a behavior that nobody chose."""

import sys
import warnings
from collections.abc import Iterator

from behavior_versions import ConfigError
from rfpad.core.layer import Layer
from rfpad.core.plan import PastLength, Plan
from rfpad.core.source import Inputs
from rfpad.core.stack import Line, first_outside, line_of
from rfpad.histories import Behavior
from rfpad.settings import SETTING

Site = Line

LIBRARIES = ("rfpad", "behavior_versions", "torch", "keras", "tensorflow")

_warned: set[Site] = set()


class BehaviorWarning(UserWarning):
    """Results depend on a behavior that nobody chose, or on another one than was chosen.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     y = rfpad.max_pool(np.float32([[[-1, -2]]]), 2, padding=1)
        >>> print(caught[0].message)
        no behavior version is set, so this max_pool runs at version 1, where zero padding ...
    """


def call_site() -> Site:
    """Return the innermost line of code outside rfpad and the frameworks."""
    return line_of(first_outside(sys._getframe(1), LIBRARIES))


def refuse_to_ignore_lengths(layer: Layer, behavior: Behavior, given: str = "lengths") -> None:
    """Raise if a behavior that nobody chose would read a batch's padding as data.

    A layer that was built before any choice may do so once the program has chosen the same.
    """
    if behavior.plan(layer).past_length is not PastLength.READ:
        return
    if _is_chosen_since(layer, behavior):
        return
    when = "was set when it was built" if SETTING.choice().pinned else "is set"
    raise ConfigError(
        f"this {layer.op} is given {given}, but no behavior version {when}. So it is at version "
        f"{behavior.version}, which would read the batch's padding as data. Before you build or "
        f"call anything, call rfpad.set_behavior_version({behavior.versions[-1]}) for a new model, "
        f"or rfpad.set_behavior_version({behavior.version}) to keep a trained model's numbers."
    )


def _is_chosen_since(layer: Layer, behavior: Behavior) -> bool:
    current, is_chosen = SETTING.choice()
    return is_chosen and current.plan(layer) == behavior.plan(layer)


def warn_if_unpinned(
    layer: Layer, behavior: Behavior, sizes: tuple[int, ...], ragged: int, site: Site
) -> None:
    """Warn, once for each line of code, if the newest version computes something else there."""
    if site in _warned or 0 in sizes:
        return
    newest = behavior.at(behavior.versions[-1])
    old, new = behavior.plan(layer), newest.plan(layer)
    if old.as_called(ragged) == new.as_called(ragged) or _is_chosen_since(layer, behavior):
        return
    inputs = Inputs(tuple(sizes), ragged)
    if not _differ(old, new, inputs):
        return
    effects = " and ".join(_effects(old, new, inputs)) or "it computes other numbers"
    _warn(
        f"no behavior version is set, so this {layer.op} runs at version {behavior.version}, where "
        f"{effects}. Call rfpad.set_behavior_version({behavior.version}) to keep a trained model's "
        f"numbers, or rfpad.set_behavior_version({newest.version}) for a new model.",
        site,
    )
    _warned.add(site)


def _differ(old: Plan, new: Plan, inputs: Inputs) -> bool:
    from rfpad.proof import compare  # A program that has chosen a version never needs it.

    return not compare(old, new, inputs).is_equal


def _effects(old: Plan, new: Plan, inputs: Inputs) -> Iterator[str]:
    """Yield a clause for each thing that the old plan does to these inputs and the new does not."""
    dense = inputs._replace(ragged=0)
    if _differ(old, old._replace(zero_padding=new.zero_padding), dense):
        is_max = old.op.endswith("max_pool")
        yield "zero padding can win the max" if is_max else "zero padding counts in the mean"
    if _differ(old, old._replace(axes=new.axes), dense):
        is_global = old.op.startswith("global")
        moved = 'the windows of "same" padding move with the size of the input'
        yield "padding moves the window off the last cells" if is_global else moved


def _warn(message: str, site: Site) -> None:
    warnings.warn_explicit(message, BehaviorWarning, *site)
