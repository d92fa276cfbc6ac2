"""Pairs each torch.nn class with its twin in rfpad, and says when the two compute the same."""

import functools
from typing import Any, cast

from torch import nn

from behavior_versions.errors import printable
from rfpad.core.layer import Layer
from rfpad.histories import Behavior
from rfpad.histories.stock import same_results
from rfpad.torch import layers
from rfpad.torch.layers.base import VersionedLayer, prepare

TWINS: dict[type[nn.Module], type[VersionedLayer]] = {
    getattr(nn, name): getattr(layers, name) for name in layers.__all__ if hasattr(nn, name)
}


def computes_the_same(layer: Layer, behavior: Behavior, stock: Layer) -> bool:
    """Whether a layer gives a stock layer's results, and uses torch's kernel for equal rounding."""
    return same_results(layer, behavior, stock) and prepare(layer, behavior).native is not None


def label(name: str, module: nn.Module) -> str:
    """Name a module in a message."""
    return printable(f"{name or 'the model'} ({type(module).__name__})")


def stock_base(kind: type[nn.Module]) -> type[nn.Module] | None:
    """Find the torch.nn conv or pool class that a class derives from."""
    return next((base for base in kind.__mro__ if base in TWINS), None)


@functools.cache
def twin_class(kind: Any) -> type[nn.Module]:
    """Return rfpad's layer for a stock class. For a subclass, make a class that is both."""
    stock = stock_base(kind)
    if stock is None:
        return kind  # type: ignore[no-any-return]
    if kind is stock:
        return TWINS[stock]

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # pickle cannot find this class by its name.
        return _blank_twin, (kind,), self.__getstate__()

    namespace: dict[str, Any] = {"__reduce_ex__": reduce}
    if (after_first_call := getattr(kind, "cls_to_become", None)) is not None:
        namespace["cls_to_become"] = twin_class(after_first_call)
    return type(kind.__name__, (TWINS[stock], kind), namespace)


def original_class(kind: Any) -> type[nn.Module]:
    """Undo `twin_class`, or raise `LookupError` for a class that it did not make."""
    original = kind.__bases__[-1]
    if issubclass(original, VersionedLayer) or twin_class(original) is not kind:
        raise LookupError(kind)
    return cast(type[nn.Module], original)


def _blank_twin(kind: type) -> nn.Module:
    """Make an empty instance of a twin class. Pickles name this function."""
    return object.__new__(twin_class(kind))
