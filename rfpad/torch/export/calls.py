"""Compares what a model's code does for batches of different sizes.

A trace shows the model one input, so it cannot see what the model would do for more.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from rfpad.torch.export.refusal import Site

_SETTINGS = (bool, int, float, str, slice, torch.Size)


class Call(NamedTuple):
    settings: Hashable
    """The arguments that are Python values."""
    draws: list[tuple[Any, ...]]
    """The shape of each random draw."""


class Calls:
    """The torch functions that one run of a model has called, by their place."""

    def __init__(self) -> None:
        self.by_site: dict[Site, list[Call]] = defaultdict(list)

    def add(self, site: Site, leaves: list[Any], draws: list[tuple[Any, ...]]) -> None:
        settings = tuple(
            id(leaf) if isinstance(leaf, torch.nn.Parameter) else repr(leaf)
            for leaf in leaves
            if isinstance(leaf, (*_SETTINGS, torch.nn.Parameter))
        )
        self.by_site[site].append(Call(settings, draws))

    def settings(self, site: Site) -> set[Hashable]:
        return {call.settings for call in self.by_site.get(site, ())}

    @property
    def has_draws(self) -> bool:
        return any(call.draws for calls in self.by_site.values() for call in calls)


def drawn_once(two: Calls, three: Calls) -> set[tuple[Site, int]]:
    """The calls whose draws do not grow with the batch, each by its place and its turn there."""
    return {
        (site, turn)
        for site, calls in two.by_site.items()
        if len(calls) == len(three.by_site.get(site, ()))
        for turn, call in enumerate(calls)
        if call.draws and call.draws == three.by_site[site][turn].draws
    }


def special_for_one_row(one: Calls, two: Calls, three: Calls) -> Site | None:
    """A place where the model does the same for two and three rows, but not for one."""
    for site in (*two.by_site, *one.by_site):
        if one.settings(site) != two.settings(site) == three.settings(site):
            return site
    return None


def changed_on_second_run(first: Calls, second: Calls) -> Site | None:
    """A place that both runs reach, with other Python values. Filling a cache is not one."""
    for site in first.by_site.keys() & second.by_site.keys():
        if not second.settings(site) <= first.settings(site):
            return site
    return None
