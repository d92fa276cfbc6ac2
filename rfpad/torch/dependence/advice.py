"""The likely reason why a torch module depends on its batch, and the fix."""

from torch import nn

from rfpad.measure.dependence import Cause
from rfpad.measure.dependence.driver import Advice
from rfpad.torch.layers.kinds import NORMS, WINDOWS, is_old_layer, uses_batch_statistics

_COMBINES = (
    "Inside lengths, only a loss or a table of scores still combines the sequences. If that is not "
    "what you want here, run each sequence through the model alone."
)


def advise(model: nn.Module, module: nn.Module, scope: str | None) -> Advice:
    """Explain a module's difference. `scope` is the `lengths` call that is missing, if one is."""
    # The fix has every step that the model needs, not only those for its first faulty module.
    steps = []
    norms = list(filter(uses_batch_statistics, model.modules()))
    if any(norm.running_mean is None for norm in norms):
        steps.append("Build the batch norms with track_running_stats=True, and call model.eval().")
    elif norms:
        steps.append("Call model.eval().")
    if any(map(is_old_layer, model.modules())):
        steps.append("Call rfpad.torch.convert(model, behavior=5).")
    if scope:
        steps.append(f"Run the model inside {scope}.")
    return Advice(*_cause(module), " ".join(steps) or _COMBINES)


def _cause(module: nn.Module) -> tuple[Cause, str]:
    kind = type(module).__name__.lower()
    if uses_batch_statistics(module):
        reason = "it takes its statistics from the whole batch, as a batch norm in training does."
        return Cause.NORMALIZATION, reason
    if isinstance(module, NORMS) or "norm" in kind:
        return Cause.NORMALIZATION, "its statistics count the cells past a sequence's end."
    if is_old_layer(module):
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
