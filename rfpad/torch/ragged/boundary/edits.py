"""Carries what a model writes into its arguments over to the caller's own objects, once.

A model may run several times for one call. So each run records its edits and takes them back, and
the edits are joined like any other result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.values.journal import MUTABLE, SavedItems, container_of, refill

Edits = dict[trees.Path, Any]
"""By its path in `(args, kwargs)`, the new items of each container, or an array's new values."""


class _Given(str):
    """Stands for a part of the arguments. As a text, it is equal in all runs."""

    path: trees.Path

    @classmethod
    def at(cls, path: trees.Path) -> "_Given":
        self = cls(path)
        self.path = path
        return self


def recording(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Edits]:
    """The model's result and its edits. The arguments are left as they were."""
    parts = [(path, part) for path, part in trees.walk((args, kwargs)) if len(path) > 1]
    arrays = [(path, part, part.copy()) for path, part in parts if type(part) is np.ndarray]
    owners = {id(part): (path, part) for path, part in parts if container_of(part) is not None}
    saved = [(path, part, SavedItems(container_of(part))) for path, part in owners.values()]
    try:
        result = forward(*args, **kwargs)
        changed = [(path, part, before) for path, part, before in saved if before.has_changed()]
        edits: Edits = {path: _edit(path, before) for path, _, before in changed}
        edits |= {path: now.copy() for path, now, old in arrays if now.tobytes() != old.tobytes()}
        if not changed:
            return result, edits
        edited = {id(part): _Given.at(path) for path, part, _ in changed}
        outcome: tuple[Any, Edits] = trees.replace_parts((result, edits), edited)
        return outcome
    finally:
        for _, _, restore in saved:
            restore()
        for _, array, old in arrays:
            if array.tobytes() != old.tobytes():
                array[...] = old


def _edit(path: trees.Path, before: SavedItems) -> dict[Any, Any]:
    """A container's old size and its new items. An item that it held before goes by its path."""
    old, new = trees.items_of(before.items), trees.items_of(before.target)
    keys = {id(item): key for key, item in old.items()}

    def described(key: Any, item: Any) -> Any:
        if key in old and old[key] is item:
            return _Given.at((*path, key))
        is_moved = id(item) in keys and not isinstance(before.target, set)
        return _Given.at((*path, keys[id(item)])) if is_moved else item

    items = {key: described(key, item) for key, item in new.items()}
    return {"size": str(len(old)), "items": items}


def apply(outcome: tuple[Any, Edits], args: Any, kwargs: dict[str, Any]) -> Any:
    """Make the edits in the caller's arguments, and return the result."""
    if not outcome[1]:
        return outcome[0]
    given = dict(trees.walk((args, kwargs)))
    for path, part in list(given.items()):
        if isinstance(part, set) or type(part) in MUTABLE:
            given |= {(*path, key): item for key, item in trees.items_of(part).items()}
    for path, edit in outcome[1].items():
        target = given.get(path)
        if type(edit) is np.ndarray:
            fits = getattr(target, "shape", None) == edit.shape
        else:
            fits = str(len(container_of(target) or ())) == edit["size"]
        if not fits:
            raise LengthsError(
                f"the model changes a {type(target).__name__} among its arguments that has an item "
                "for each sequence, and the changes cannot be joined. Pass a copy that has tensors "
                "with a row for each sequence in its place."
            )
    result, edits = trees.map_leaves(
        lambda part: given[part.path] if type(part) is _Given else part, outcome
    )
    for path, edit in edits.items():
        if type(edit) is np.ndarray:
            given[path][...] = edit
        else:
            container, items = container_of(given[path]), edit["items"]
            refill(container, items if isinstance(container, dict) else list(items.values()))
    return result
