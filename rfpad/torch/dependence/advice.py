"""The likely reason why a torch module depends on its batch, and the fix."""

from torch import nn

from rfpad.core.axes import SlidingAxis, Split
from rfpad.core.plan import PastLength
from rfpad.measure.dependence import Cause
from rfpad.measure.dependence.driver import Advice
from rfpad.torch.layers.base import VersionedLayer
from rfpad.torch.layers.kinds import BATCH_NORM, NORMS, WINDOWS

_COMBINES = (
    "Inside lengths, only a loss or a table of scores still combines the sequences. If that is not "
    "what you want here, run each sequence through the model alone."
)


def advise(model: nn.Module, module: nn.Module, scope: str | None) -> Advice:
    """Explain a module's difference. `scope` is the `lengths` call that is missing, if one is."""
    # The fix has every step that the model needs, not only those for its first faulty module.
    steps = []
    norms = [layer for layer in model.modules() if isinstance(layer, BATCH_NORM)]
    if any(norm.running_mean is None for norm in norms):
        steps.append("Build the batch norms with track_running_stats=True, and call model.eval().")
    elif any(norm.training for norm in norms):
        steps.append("Call model.eval().")
    if any(_is_old(layer) for layer in model.modules()):
        steps.append("Call rfpad.torch.convert(model, behavior=5).")
    if scope:
        steps.append(f"Run the model inside {scope}.")
    return Advice(*_cause(module), " ".join(steps) or _COMBINES)


def _is_old(module: nn.Module) -> bool:
    """Whether this is a layer of rfpad that depends on its batch even when it has the lengths."""
    if not isinstance(module, VersionedLayer):
        return False
    plan = module.behavior.plan(module._recipe.layer)
    sliding = [axis for axis in plan.axes if isinstance(axis, SlidingAxis)]
    follows_batch = any(isinstance(a.before, Split) and not a.per_sequence for a in sliding)
    return follows_batch or plan.past_length is not PastLength.PADDING


def _cause(module: nn.Module) -> tuple[Cause, str]:
    kind = type(module).__name__.lower()
    if isinstance(module, BATCH_NORM) and (module.training or module.running_mean is None):
        reason = "it takes its statistics from the whole batch, as a batch norm in training does."
        return Cause.NORMALIZATION, reason
    if isinstance(module, NORMS) or "norm" in kind:
        return Cause.NORMALIZATION, "its statistics count the cells past a sequence's end."
    if isinstance(module, VersionedLayer) and _is_old(module):
        reason = f'under behavior "{module.behavior}", its windows depend on the batch\'s padding.'
        return Cause.PADDING, reason
    if isinstance(module, WINDOWS):
        return Cause.PADDING, "its windows read the cells past a sequence's end."
    if isinstance(module, nn.RNNBase):
        return Cause.OTHER, "a recurrent layer runs through the padding."
    if "attention" in kind or "attn" in kind or isinstance(module, nn.Softmax):
        return Cause.OTHER, "attention without a mask attends to the padding."
    reason = "its own code reads the padding or the padded size, as a mean or attention does."
    return Cause.OTHER, reason
