"""Finds each behavior that a model keeps, in rfpad's layers and in bound modules."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from rfpad.torch.binding.module import all_kept_by, kept_by, load_record
from rfpad.torch.checkpoints import RECORD_KEY, RecordedModule


class Record(NamedTuple):
    """The place of one behavior in a model."""

    key: str
    """Its key in the model's state dict."""
    text: Callable[[], str]
    """Returns the behavior that is there now."""
    load: Callable[[Any, str], None]
    """Takes a stored record and its key, as loading a checkpoint does."""


def records_in(model: nn.Module) -> Iterator[Record]:
    """Yield the records of a model, each module's before those of its parts."""
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        for kept in all_kept_by(module):
            text = functools.partial(_bound_text, module, kept.key)
            yield Record(prefix + kept.key, text, functools.partial(load_record, module))
        if isinstance(module, RecordedModule):
            text = functools.partial(_layer_text, module)
            yield Record(prefix + RECORD_KEY, text, module._load_record)


def _bound_text(module: Any, key: str) -> str:
    module._kept_behaviors()  # this reads a record that a loader has filled in place
    kept = kept_by(module, key)
    assert kept is not None
    return kept.text


def _layer_text(layer: RecordedModule) -> str:
    layer._read_expected_record()
    return str(layer.behavior)
