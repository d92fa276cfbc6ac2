"""The likely reason why a module depends on its batch, and the fix."""

from typing import NamedTuple

from torch import nn

from behavior_versions.errors import printable
from rfpad.measure.dependence import Cause
from rfpad.torch.layers.base import VersionedLayer
from rfpad.torch.whole_model.kinds import NORMS, WINDOWS

_SCOPE = "Run the model inside rfpad.torch.lengths(model, n)."
_CONVERT = (
    "Call rfpad.torch.convert(model, behavior=5), and run it inside rfpad.torch.lengths(model, n)."
)
_OWN_MASK = "rfpad does not handle this. Mask it in the model's code; rfpad.masking has the parts."


class Suspect(NamedTuple):
    """The first module that differs."""

    module: nn.Module
    caller: tuple[str, nn.Module] | None
    """If its input differs already: the module whose own code made that input."""
    is_scoped: bool


def explain(suspect: Suspect) -> tuple[Cause, str, str]:
    """The cause, a sentence on it, and the fix."""
    module, kind = suspect.module, type(suspect.module).__name__.lower()
    if suspect.caller is not None:
        name, caller = suspect.caller
        cause, reason, fix = _own_code(caller, suspect.is_scoped)
        where = f"its input differs already, so look in {printable(name) or 'the model'}"
        return cause, f"{where}: {reason}", fix
    if isinstance(module, nn.modules.batchnorm._BatchNorm) and (
        module.training or module.running_mean is None
    ):
        fix = (
            "Call model.eval()." if module.running_mean is not None else "Keep running statistics."
        )
        return (
            Cause.NORMALIZATION,
            "it takes its statistics from the whole batch, as a batch norm in training does.",
            f"{fix} In training, rfpad.torch.lengths(model, n) keeps the padding out of them.",
        )
    if isinstance(module, (*NORMS, nn.LayerNorm, nn.RMSNorm)) or "norm" in kind:
        fix = _OWN_MASK if suspect.is_scoped else _CONVERT
        return Cause.NORMALIZATION, "its statistics count the cells past a sequence's end.", fix
    if isinstance(module, VersionedLayer) and suspect.is_scoped:
        reason = f'under behavior "{module.behavior}", its windows depend on the batch\'s padding.'
        return Cause.PADDING, reason, "Call rfpad.torch.convert(model, behavior=5)."
    if isinstance(module, WINDOWS):
        return Cause.PADDING, "its windows read the cells past a sequence's end.", _CONVERT
    if isinstance(module, nn.RNNBase):
        return (
            Cause.OTHER,
            "a recurrent layer runs through the padding, to its last state or backwards from it.",
            "rfpad does not handle this. Pack its input, with pack_padded_sequence.",
        )
    return _own_code(module, suspect.is_scoped)


def _own_code(module: nn.Module, is_scoped: bool) -> tuple[Cause, str, str]:
    kind = type(module).__name__.lower()
    if "attention" in kind or "attn" in kind or isinstance(module, nn.Softmax):
        fix = "rfpad does not handle this. Pass the model an attention mask."
        return Cause.OTHER, "attention without a mask attends to the padding.", fix
    return (
        Cause.OTHER,
        "its own code reads the padding, as attention without a mask or a mean does.",
        _OWN_MASK if is_scoped else f"{_SCOPE} Attention needs a mask as well.",
    )
