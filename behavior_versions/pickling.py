"""How a behavior is pickled, in a form that `torch.load` accepts under `weights_only`.

That loader calls only what is on its list. This module puts `restore` and the registries there,
whether torch is imported before or after them. It never imports torch.
"""

import sys
import weakref
from typing import Any

# A class keeps its module's globals alive, and Python would then finalize those too late.
_waiting: "weakref.WeakSet[Any]" = weakref.WeakSet()


def restore(registry: Any, text: str) -> Any:
    """Make a behavior from its text. Pickles name this function."""
    return registry.parse(text)


def allow_in_checkpoints(registry: type) -> None:
    """Let `torch.load` restore the behaviors of a registry."""
    if "<locals>" in registry.__qualname__:  # pickle cannot name such a class
        return
    _waiting.update((restore, registry))
    _tell_torch()
    if _waiting and _ImportListener not in sys.meta_path:
        sys.meta_path.insert(0, _ImportListener)


def _tell_torch() -> None:
    # Only the module's own names count, because documentation builds put a mock in torch's place.
    names = getattr(sys.modules.get("torch.serialization"), "__dict__", {})
    if "add_safe_globals" in names:
        names["add_safe_globals"](list(_waiting))
        _waiting.clear()


class _ImportListener:
    """Finds no module. torch imports more of itself after its loader, and so calls this in time."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> None:
        if _waiting and name.startswith("torch."):
            _tell_torch()
