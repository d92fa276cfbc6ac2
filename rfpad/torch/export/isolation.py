"""Keeps a trace from changing the model, and notices the state that a graph could not keep."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from rfpad import engine
from rfpad.torch.export.refusal import CannotFollowError, named, refused
from rfpad.torch.export.tensors import Traced
from rfpad.torch.export.tracing import Tracer
from rfpad.torch.export.watching import Watch
from rfpad.torch.ragged.values.journal import SavedItems, containers_of
from rfpad_torch import internals


@contextlib.contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """After this block, the attributes of each module are what they were."""
    saved = [
        SavedItems(container)
        for module in model.modules()
        for container in containers_of(module, is_changing=True)
    ]
    try:
        yield
    finally:
        for restore in saved:
            restore()


@contextlib.contextmanager
def isolated(tracer: Tracer, watch: Watch) -> Iterator[None]:
    """The block in which a model is traced."""
    modules = dict(tracer.model.named_modules())
    before = {name: internals.own_attributes(module) for name, module in modules.items()}
    draws, numbers = _python_draws(), watch.numbers()
    with restored(tracer.model), contextlib.ExitStack() as cleanup:
        engine.interceptors.append(_refuse_old_layers)
        cleanup.callback(engine.interceptors.remove, _refuse_old_layers)
        with internals.as_if_compiling(), _no_autocast_cache(), torch.enable_grad():
            yield
        for name, module in modules.items():
            _refuse_state(tracer, name, module, before[name])
        if any(numbers.get(place, new) != new for place, new in watch.numbers().items()):
            reason = (
                "each call changes a number that it holds, such as a count or the state of a "
                "random generator, which a graph would freeze"
            )
            raise refused(tracer.places(()), reason)
        if draws != _python_draws():
            reason = "it draws from Python's or NumPy's random numbers, which a graph would freeze"
            raise refused(tracer.places(()), reason)


def _python_draws() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextlib.contextmanager
def _no_autocast_cache() -> Iterator[None]:
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _refuse_state(tracer: Tracer, name: str, module: nn.Module, before: dict[str, Any]) -> None:
    """Refuse a module that passes something on from one call to the next."""
    after = internals.own_attributes(module)
    for key, old in before.items():
        new = after.get(key)
        is_count = type(old) in (bool, int, float) and type(new) is type(old) and new != old
        if is_count or (new is not old and id(old) in tracer.read):
            raise refused(
                named(name, module), f"each call assigns to self.{key}, which a graph would freeze"
            )


def _refuse_old_layers(layer: Any, behavior: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """An rfpad layer at an old version reads its padded batch, which one input cannot show."""
    if isinstance(x, Traced) and x.value.ragged() and behavior.plan(layer).depends_on_padding:
        raise CannotFollowError(
            f'under behavior "{behavior}" this {layer.op} depends on the padding of its batch, so '
            "with_lengths would change its numbers",
            "To move on purpose, call rfpad.torch.convert(model, behavior=5) first, and give "
            "rfpad's functions that behavior too.",
        )
    others = [
        interceptor for interceptor in engine.interceptors if interceptor is not _refuse_old_layers
    ]
    run = others[-1] if others and not isinstance(x, Traced) else engine.run_observed
    return run(layer, behavior, x, *args, **kwargs)
