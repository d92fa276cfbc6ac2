"""The class that a bound module takes on, and how its behavior enters and leaves a state dict.

Each module of a bound model holds its behavior itself, so a part can be called, copied or saved
alone. A state dict has a record for the model, and another only for a part that needs its own.
"""

import copyreg
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from behavior_versions import Choice
from behavior_versions.errors import printable
from rfpad import advice
from rfpad.torch import checkpoints, libraries
from rfpad.torch.binding.kept import KEY_PREFIX, Kept, parse, supported
from rfpad.torch.binding.methods import scoped_members
from rfpad_torch import internals

_CALLING_OTHERS = (
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict),
    *(nn.TransformerEncoderLayer, nn.TransformerDecoderLayer),
)
"""torch's classes that can be given a toolkit's modules or functions."""


class BoundModule(nn.Module):
    """Comes before the module's own class among the bases. Pickles hold its two tuples."""

    _unbound_class: type[nn.Module]
    _kept: tuple[Kept, ...] = ()
    """One for each toolkit."""
    _bound_as_model: tuple[str, ...] = ()
    """The keys of those that `bind` gave to this module itself, and not to a model around it."""
    _unread_records: list[tuple["BoundModule", Tensor, str]] | None = None
    """Records that a loader fills in place, each with its module and key."""

    def __init_subclass__(cls) -> None:
        """Keep the made class out of any table in which a toolkit collects its subclasses."""

    def _kept_behaviors(self) -> tuple[Kept, ...]:
        while self._unread_records:
            # If this raises, the record stays, and so each call raises.
            owner, record, key = self._unread_records[0]
            load_record(owner, record, key)
        return self._kept

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith(KEY_PREFIX) and kept_by(self, name):
            load_record(self, value, name)  # some loaders set each key as an attribute
            return
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            self._take_in(value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        if module is not None:
            self._take_in(module)

    def _take_in(self, child: nn.Module) -> None:
        for kept in self._kept:
            for part in parts(child, lambda _, part, key=kept.key: bool(kept_by(part, key))):  # type: ignore[misc]
                keep(part, kept)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for kept in self._kept_behaviors():
            record = checkpoints.encode(kept.text)
            above = _record_above(destination, prefix, kept.key)
            if kept.key in self._bound_as_model or above is None or not above.equal(record):
                destination[prefix + kept.key] = record
                checkpoints.note_owner(record, self)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **more: Any) -> None:
        for kept in self._kept:
            if (key := prefix + kept.key) in state_dict:
                load_record(self, state_dict.pop(key), key, state_dict)
        super()._load_from_state_dict(state_dict, prefix, *rest, **more)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._kept_behaviors()
        reduced: Any = super().__reduce_ex__(max(protocol, 2))
        make, arguments, *state = reduced
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            arguments = (self._unbound_class, *arguments[1:])  # pickle cannot name the made class
            return blank, (self._unbound_class.__new__, arguments), *state
        return blank, (make, arguments), *state


def blank(make: Callable[..., Any], arguments: tuple[Any, ...]) -> nn.Module:
    """Make an empty module, and give it its bound class. Pickles name this function."""
    module: nn.Module = make(*arguments)
    _become_bound(module)
    return module


def all_kept_by(module: nn.Module) -> tuple[Kept, ...]:
    """Return the behaviors that any module keeps through `bind`."""
    return module._kept if isinstance(module, BoundModule) else ()


def kept_by(module: nn.Module, key: str) -> Kept | None:
    """Return the behavior that a module keeps under a record's key, with or without its prefix."""
    name = key.rpartition(".")[2]
    return next((kept for kept in all_kept_by(module) if kept.key == name), None)


def is_model(module: nn.Module, key: str) -> bool:
    """Whether `bind` was called on this very module."""
    return key in vars(module).get("_bound_as_model", ())


def keep(module: nn.Module, kept: Kept) -> None:
    """Make one module run under a behavior."""
    _become_bound(module)
    others = (other for other in all_kept_by(module) if other.key != kept.key)
    vars(module)["_kept"] = (*others, kept)


def parts(
    module: nn.Module, is_left_out: Callable[[str, nn.Module], bool], prefix: str = ""
) -> Iterator[nn.Module]:
    """Yield the modules in a tree that may read a flag, except those in a branch left out."""
    seen, pending = set(), [(prefix, module)]
    while pending:
        path, part = pending.pop()
        if id(part) in seen or is_left_out(path, part) or isinstance(part, torch.jit.ScriptModule):
            continue
        seen.add(id(part))
        pending += [(f"{path}{name}.", child) for name, child in part.named_children()]
        if isinstance(part, (BoundModule, *_CALLING_OTHERS)) or _toolkit_classes(type(part)):
            yield part


def load_record(module: nn.Module, stored: object, key: str, state_dict: Any = None) -> None:
    """Give a module and its parts a checkpoint's behavior, with a warning if a flag differs.

    A part that has a record of its own in the state dict is left to that record.
    """
    own = kept_by(module, key)
    assert own is not None
    if not (isinstance(stored, Tensor) and stored.is_meta):  # that came with no weights either
        saved = checkpoints.read_record(stored, key, functools.partial(parse, own.setting))
        adopted = Kept(own.setting, Choice(supported(saved, own.choice.behavior), True))

        def has_own_record(path: str, part: nn.Module) -> bool:
            has_one = (
                is_model(part, own.key) if state_dict is None else path + own.key in state_dict
            )
            return has_one and part is not module

        receivers = list(parts(module, has_own_record, key.removesuffix(own.key)))
        before = {kept.text: kept for part in receivers if (kept := kept_by(part, key))}
        if changed := [text for text, kept in before.items() if _differ(kept, adopted)]:
            _warn_of_adoption(key, str(saved), adopted.text, changed[0])
        if own.text == adopted.text and own.choice.pinned:
            adopted = own
        for part in receivers:
            keep(part, adopted)
    if unread := vars(module).get("_unread_records"):
        unread[:] = [entry for entry in unread if (entry[0], entry[2]) != (module, own.key)]


def expect_record(module: "BoundModule", record: Tensor, key: str) -> None:
    """Read this record before the next call of any part, unless `load_state_dict` brings one."""
    unread = module._unread_records or []
    unread.append((module, record, key.rpartition(".")[2]))
    for part in parts(module, lambda *_: False):
        vars(part)["_unread_records"] = unread


def _differ(old: Kept, new: Kept) -> bool:
    ours, theirs = old.choice.behavior, new.choice.behavior
    return old.text != new.text and (type(ours) is not type(theirs) or bool(ours.differing(theirs)))


def _warn_of_adoption(key: str, saved: str, adopted: str, own: str) -> None:
    taken = "that" if saved == adopted else f'"{adopted}", which has the same flags,'
    retired = "" if saved == adopted else ", which is retired"
    # `warnings.warn` would show this for the first model only, and point into torch.
    warnings.warn_explicit(
        f'{printable(key)}: the weights were saved under behavior "{saved}"{retired}, so the model '
        f'now has {taken} in place of "{own}". Flags that it read when it was built do not '
        f'follow, so build the model under "{adopted}".',
        advice.BehaviorWarning,
        *advice.call_site(),
    )


def _record_above(state_dict: Any, prefix: str, key: str) -> Tensor | None:
    while prefix:
        prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
        if isinstance(record := state_dict.get(prefix + key), Tensor):
            return record
    return None


def _toolkit_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not libraries.is_foundation(base.__module__)]


def _become_bound(module: nn.Module) -> None:
    if not isinstance(module, BoundModule):
        module.__class__ = swapped_class(module, _bound_class)


def swapped_class(module: nn.Module, swap: Callable[[Any], type[nn.Module]]) -> type[nn.Module]:
    """Apply `swap` to the module's own class, under what `parametrize` and `bind` have added."""

    def swap_unbound(kind: Any) -> type[nn.Module]:
        if "_unbound_class" not in vars(kind):
            return swap(kind)
        swapped: Any = swap(kind._unbound_class)
        return _bound_class(swapped)

    kind: Any = type(module)
    if not internals.own_children(module) or not parametrize.is_parametrized(module):
        return swap_unbound(kind)
    # torch keeps parametrized weights in a class of their own, which deep copies share.
    namespace = {name: value for name, value in vars(kind).items() if name != "_plain_lookup"}
    return type(kind.__name__, (swap_unbound(kind.__bases__[0]),), namespace)


@functools.cache
def _bound_class(kind: Any) -> type[nn.Module]:
    names = {name for base in _toolkit_classes(kind) for name in vars(base)}
    namespace = scoped_members(kind, (names | {"__call__", "forward"}) - vars(BoundModule).keys())
    if issubclass(kind, (nn.Sequential, nn.ModuleList)):
        namespace["insert"] = _taking_in(kind.insert)
    namespace |= {"_unbound_class": kind, "__doc__": kind.__doc__}
    namespace |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    if (after_first_call := getattr(kind, "cls_to_become", None)) is not None:
        namespace["cls_to_become"] = _bound_class(after_first_call)
    made: type[nn.Module] = type(kind)(kind.__name__, (BoundModule, kind), namespace)
    return made


def _taking_in(insert: Callable[..., Any]) -> Callable[..., Any]:
    """A container's `insert` is the one way to add a part that goes around `add_module`."""

    @functools.wraps(insert)
    def inserting(self: BoundModule, index: int, module: nn.Module) -> Any:
        self._take_in(module)
        return insert(self, index, module)

    return inserting


def show_record(key: str) -> None:
    """Let loaders that get each key of a state dict as an attribute find the record."""

    def record(module: BoundModule) -> Tensor:
        if (kept := kept_by(module, key)) is None:
            raise AttributeError(key)
        return checkpoints.encode(kept.text)

    setattr(BoundModule, key, property(record))
