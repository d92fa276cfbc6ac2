"""Gives the attributes that a model has set their values for the whole batch."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.boundary.choosing import short_row
from rfpad.torch.ragged.boundary.samples import Call, Sampler
from rfpad.torch.ragged.boundary.splitting import Splitter
from rfpad.torch.ragged.dispatch import combining
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.fallback.trials import findings_about
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.journal import SavedItems, refill
from rfpad.torch.ragged.values.padding import LAYOUTS, to_user
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.tensor import Sequences

_Place = tuple[int, Any]
"""The id of a list or a dict, and an index or a key in it."""


def settle(batch: SequenceBatch, splitter: Splitter, sampler: Sampler, *, ran_alone: bool) -> None:
    """Leave no followed value in a module. `ran_alone` says if any part ran once per sequence."""
    oldest: dict[int, SavedItems] = {}
    for change in batch.journal.changes:
        if isinstance(change.undo, SavedItems):
            oldest.setdefault(id(change.undo.target), change.undo)
    changed = [saved for saved in oldest.values() if saved.has_changed()]
    may_count_rows = batch.count > 1 and (batch.size_was_read or ran_alone)
    numbers = _new_numbers(changed) if may_count_rows else {}
    for saved in changed:
        items = SavedItems(saved.target).items
        settled = trees.map_leaves(lambda leaf: _plain(batch, leaf, splitter.longest), items)
        if settled is not items:
            refill(saved.target, settled)
    if numbers:
        with _rewound(changed):
            counts = _counts_of_rows(batch, numbers, changed, splitter, sampler)
        for (container, key), count in counts.items():
            oldest[container].target[key] = count


def _plain(batch: SequenceBatch, value: Any, longest: int) -> Any:
    """A cache gets what the longest sequence has left in it."""
    if type(value) in SIZE_TYPES and value.batch is batch:
        return value.combined if value.together is not None else value.values[longest]
    if type(value) is not Sequences or value.batch is not batch:
        return value
    if (whole := combining.whole_or_none(value)) is not None:
        return whole
    if value.batch_axis is None:
        return value.row(longest)
    tensor, layout = to_user(value)
    LAYOUTS[tensor] = layout
    return tensor


def _new_numbers(changed: list[SavedItems]) -> dict[_Place, Any]:
    """The Python numbers in these containers that were not there before."""
    old = _numbers({id(saved.target): saved.items for saved in changed})
    new = _numbers({id(saved.target): saved.target for saved in changed})
    return {place: value for place, value in new.items() if old.get(place) is not value}


def _numbers(containers: dict[int, Any]) -> dict[_Place, Any]:
    return {
        (identity, key): value
        for identity, container in containers.items()
        if isinstance(container, list | dict)
        for key, value in trees.items_of(container).items()
        if type(value) in (int, float, *SIZE_TYPES)
    }


@contextlib.contextmanager
def _rewound(changed: list[SavedItems]) -> Iterator[None]:
    """A block in which the containers hold what they held before the call."""
    with contextlib.ExitStack() as stack:
        for saved in changed:
            stack.callback(SavedItems(saved.target))
            saved()
        yield


def _counts_of_rows(
    batch: SequenceBatch,
    numbers: dict[_Place, Any],
    changed: list[SavedItems],
    splitter: Splitter,
    sampler: Sampler,
) -> dict[_Place, Any]:
    """The stock values of the numbers that depend on the batch size, as by `seen += len(x)`.

    The model has seen a batch of one, so its own values for them are too small.
    """

    def after(call: Call) -> dict[_Place, Any]:
        def run() -> dict[_Place, Any]:
            sampler.bound(call)()
            return _numbers({id(saved.target): saved.target for saved in changed})

        return sampler.outcome_of(run, is_stock=True) or {}

    # The index in a list moves with each call, so it is no part of the key.
    names = frozenset(place if isinstance(place[1], str) else place[0] for place in numbers)
    findings, question = findings_about(sampler.model), ("counts rows", batch.purpose, names)
    if findings.get(question) is False:
        return {}
    one, two = (after(splitter.alone([short_row(splitter)] * copies)) for copies in (1, 2))
    places = [place for place in numbers if _differ(one.get(place), two.get(place))]
    # Without a trial that shows the number, a later call may still find that it counts rows.
    findings[question] = bool(places) or not numbers.keys() <= one.keys() & two.keys()
    for place in list(places):
        value = numbers[place]
        if type(value) in SIZE_TYPES and value.padded is None:  # It comes from the data.
            if value.together is None or isinstance(value, float):
                raise _refusal(place)
            places.remove(place)  # It is a count of cells, which is already that of the batch.
    stock = after(splitter.whole()) if places else {}
    for place in places:
        if place not in stock:
            raise _refusal(place)
    return {place: stock[place] for place in places}


def _differ(one: float | None, two: float | None) -> bool:
    """A mean over two copies of a sequence may be rounded in another way."""
    if one is None or two is None:
        return False
    return one != two if type(one) is int else not math.isclose(one, two, rel_tol=1e-5)


def _refusal(place: _Place) -> LengthsError:
    where = place[1] if isinstance(place[1], str) else "a list"
    return LengthsError(
        f"the model keeps a number in {where} that depends on the batch size, which is 1 in len(x) "
        "and in a part that runs once per sequence. Use x.size(0) in place of len(x), or compute "
        "that number outside the model."
    )
