"""Why a layer of a port differs."""

from collections.abc import Mapping
from typing import NamedTuple

from rfpad.measure.snapshots.comparison.calls import Pair
from rfpad.measure.snapshots.comparison.ports.layers import Layer


class Reason(NamedTuple):
    """Something that the snapshots show to differ, and what to write instead."""

    old: Layer
    new: Layer
    sentences: list[str]
    options: Mapping[str, tuple[str, str]] = {}
    """By the name that the new side gives them."""
    weights: tuple[str, ...] = ()


class Fault(NamedTuple):
    """The calls that a report names, and what it says of them."""

    pair: Pair
    sentences: list[str]
    weights: tuple[str, ...] = ()
    is_explained: bool = False
    is_in_input: bool = False
