"""The kinds of module that the tools for whole models must tell apart."""

import torch
from torch import nn

from rfpad import engine
from rfpad.given_lengths import LengthsError
from rfpad.torch.layers.base import VersionedLayer
from rfpad_torch import internals

WINDOWS: tuple[type, ...] = (VersionedLayer, *internals.WINDOW_LAYERS, nn.Upsample)
NORMS: tuple[type, ...] = (internals.NormWithStatistics, nn.GroupNorm)


def is_old_layer(module: nn.Module) -> bool:
    """Whether it is an rfpad layer whose behavior makes it depend on the batch's padding."""
    if not isinstance(module, VersionedLayer) or not hasattr(module, "_recipe"):
        return False
    return engine.cached_plan(module.behavior, module._recipe.layer).depends_on_padding


def uses_batch_statistics(module: nn.Module) -> bool:
    """Whether it is a batch norm that takes its statistics from the batch that it gets."""
    if not isinstance(module, internals.BatchNorm):
        return False
    return module.training or module.running_mean is None


def refuse_hidden_layers(module: nn.Module, place: str) -> None:
    """Raise if the module runs its layers where rfpad cannot see them."""
    is_spread = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
    if internals.is_compiled(module) or is_spread or isinstance(module, torch.jit.ScriptModule):
        raise LengthsError(
            f"{place} is compiled, scripted or in DataParallel, so rfpad cannot see its layers "
            "run. Pass the plain module; DistributedDataParallel works too. To compile or export "
            "a model with its lengths, use rfpad.torch.with_lengths."
        )
