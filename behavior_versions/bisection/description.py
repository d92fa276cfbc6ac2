"""Describing a registry as JSON, for a process that cannot import the toolkit."""

from collections.abc import Mapping
from typing import Any

from behavior_versions.flags import flag
from behavior_versions.registry import Behavior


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
    old = registry.to_json({name: each.old for name, each in registry.flags.items()})
    new = registry.to_json({name: each.new for name, each in registry.flags.items()})
    flags = [
        each._replace(old=old[name], new=new[name])._asdict()
        for name, each in registry.flags.items()
    ]
    return {"history": registry.history, "versions": list(registry.versions), "flags": flags}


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
    for each in description["flags"]:
        is_boolean = isinstance(each["old"], bool) and isinstance(each["new"], bool)
        body["__annotations__"][each["name"]] = bool if is_boolean else Any
        body[each["name"]] = flag(**{key: each[key] for key in each if key != "name"})
    history, versions = description["history"], description["versions"]
    return type("StandIn", (Behavior,), body, history=history, versions=versions)
