"""Describing a registry as JSON, for a process that cannot import the toolkit."""

from collections.abc import Mapping
from typing import Any

from behavior_versions.flags import Flag, change, flag
from behavior_versions.registry import Behavior

_VERSION_LISTS = ("versions", "deprecated", "retired")


def describe(registry: type[Behavior]) -> dict[str, Any]:
    """Describe a registry's versions and flags with values that JSON can hold.

    Args:
        registry: The toolkit's `Behavior` subclass.

    Returns:
        The data that `stand_in` takes.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> describe(Demo)["versions"]
        [1, 2]
    """
    flags = [describe_flag(registry, declared) for declared in registry.flags.values()]
    lists = {name: list(getattr(registry, name)) for name in _VERSION_LISTS}
    return {"history": registry.history, **lists, "flags": flags}


def describe_flag(registry: type[Behavior], declared: Flag) -> dict[str, Any]:
    """Convert a flag's declaration to values that JSON can hold.

    Args:
        registry: The toolkit's `Behavior` subclass.
        declared: One of its flags, or one of that flag's `steps`.

    Returns:
        The fields of the flag, with a dict for each later change.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     size: tuple[int, int] = flag(since=2, old=(3, 3), new=(5, 5), why="It sees more.")
        >>> describe_flag(Demo, Demo.flags["size"])["new"]
        [5, 5]
    """

    def plain(value: object) -> Any:
        return registry.to_json({declared.name: value})[declared.name]

    later = [step._replace(new=plain(step.new))._asdict() for step in declared.later]
    return declared._asdict() | {
        "old": plain(declared.old),
        "new": plain(declared.new),
        "later": later,
    }


def stand_in(description: Mapping[str, Any]) -> type[Behavior]:
    """Build a registry whose behaviors have the same text as those of the described one.

    Args:
        description: What `describe` returned.

    Returns:
        A registry. Its flags other than booleans take any value; the real registry validates it.

    Example:
        >>> class Demo(Behavior, history="demo", versions=[1, 2]):
        ...     eps: float = flag(since=2, old=1e-5, new=1e-6, why="It is more exact.")
        >>> str(stand_in(describe(Demo)).at(2, eps=1e-5))
        'demo:2,eps=1e-05'
    """
    body: dict[str, Any] = {"__annotations__": {}}
    for described in description["flags"]:
        arguments = {**described, "later": [change(**step) for step in described["later"]]}
        name = arguments.pop("name")
        values = [arguments["old"], arguments["new"], *(step.new for step in arguments["later"])]
        body["__annotations__"][name] = bool if all(type(v) is bool for v in values) else Any
        body[name] = flag(**arguments)
    lists = {name: description[name] for name in _VERSION_LISTS}
    return type("StandIn", (Behavior,), body, history=description["history"], **lists)
