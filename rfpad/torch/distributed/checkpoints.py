"""Carries each layer's behavior through `torch.distributed.checkpoint`.

That package finds a model's state by walking its parameters and buffers, and the record is
neither. As a buffer it would make `DistributedDataParallel` run a collective in each forward pass,
and stock checkpoints would no longer load. So two of the package's functions are hooked instead.
Neither hook changes anything for a model that has no rfpad layer.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import distributed, nn

from rfpad.advice import BehaviorWarning
from rfpad.core.hooks import hooked
from rfpad.torch.binding import module as bound
from rfpad.torch.binding.kept import KEY_PREFIX
from rfpad.torch.checkpoints import RECORD_KEY, owner_of
from rfpad.torch.records import records_in
from rfpad_torch import internals


def carrying_records() -> AbstractContextManager[None]:
    """Hook the package during a block. If it is not imported yet, that happens once it is."""
    module, function = internals.MODEL_STATE_LOADER
    hooks: dict[str, dict[str, Callable[..., Any]]] = {
        module: {function: _load_model_state},
        "torch.distributed.checkpoint.default_planner": {
            "create_default_local_load_plan": _plan_reading
        },
    }
    return hooked(hooks, _warn_of_failure)


def _warn_of_failure(function: str) -> None:
    warnings.warn(
        f"this release of torch has no {function}, so a distributed checkpoint may not bring "
        "its behavior to every rank. Build the model with the checkpoint's behavior, or upgrade "
        "rfpad.",
        BehaviorWarning,
        stacklevel=2,
    )


def _load_model_state(
    original: Callable[..., Any], model: nn.Module, state_dict: dict[str, Any], info: Any
) -> Any:
    """Give each layer its record, on every rank, and leave the other keys to torch."""
    loaders = {internals.checkpoint_key(model, key): load for key, _, load in records_in(model)}
    if not loaders or not info.handle_model:
        return original(model, state_dict, info)
    records = [{key: state_dict[key] for key in loaders if key in state_dict}]
    if info.broadcast_from_rank0:
        distributed.broadcast_object_list(records, src=0)
    for key, load in loaders.items():
        if key in records[0]:
            load(records[0][key], key)
    # A copy of the same type keeps the modules' versions, which it holds as an attribute.
    rest = type(state_dict)(item for item in state_dict.items() if item[0] not in loaders)
    if hasattr(state_dict, "__dict__"):
        vars(rest).update(vars(state_dict))
    return original(model, rest, info)


def _plan_reading(
    original: Callable[..., Any],
    state_dict: dict[str, Any],
    metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Ask a checkpoint only for the records that it has. A stock model's has none."""
    wanted = {}
    for key, value in state_dict.items():
        if (name := key.rpartition(".")[2]) == RECORD_KEY or name.startswith(KEY_PREFIX):
            if key not in metadata.state_dict_metadata:
                continue
            if value.shape != (stored_shape := metadata.state_dict_metadata[key].size):
                # A behavior with very many pins has a longer record.
                value.set_(value.new_zeros(stored_shape))
            if (owner := owner_of(value)) is not None and name == RECORD_KEY:
                owner._expect_record(value, key)
            elif owner is not None:
                bound.expect_record(owner, value, key)
        wanted[key] = value
    return original(wanted, metadata, *args, **kwargs)
