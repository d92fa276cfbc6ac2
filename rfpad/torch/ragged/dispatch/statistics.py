"""A buffer into which the model writes a statistic of the batch, such as a codebook's counts.

During the call, each sequence reads what it would have written alone. Afterwards the buffer gets
the value for the whole batch.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged.dispatch import combining, loop
from rfpad.torch.ragged.values.batch import SequenceBatch
from rfpad.torch.ragged.values.padding import lift
from rfpad.torch.ragged.values.tensor import Sequences


def shadow(batch: SequenceBatch, buffer: Tensor) -> Sequences:
    """Let a followed tensor stand for the buffer from now on."""
    value, memory = lift(batch, buffer.detach().clone()), loop.memory_of(buffer)
    value.aliases.born = 0
    batch.shadows[memory] = buffer, value
    batch.journal.add(functools.partial(batch.shadows.pop, memory))
    return value


def shadowed(batch: SequenceBatch, value: Any) -> Any:
    """The followed tensor that stands for a plain one, or else the value itself."""
    if not isinstance(value, Tensor) or type(value) is Sequences:
        return value
    buffer, own = batch.shadows.get(loop.memory_of(value), (None, value))
    if buffer is not None and (buffer.shape, buffer.stride()) != (value.shape, value.stride()):
        batch.diverge("it writes a statistic into a part of a buffer", whole_model=True)
    return own


def settle(batch: SequenceBatch) -> None:
    """Write each buffer's value for the whole batch."""
    for buffer, value in batch.shadows.values():
        batch.journal.save_tensor(buffer)
        try:
            with torch.no_grad():
                buffer.copy_(combining.combined(value))
        except (combining.CannotCombineError, RuntimeError):
            batch.diverge("it writes values of a sequence into a tensor that all sequences share")
