"""`batch_dependence` for torch models."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from rfpad.measure.dependence import DependenceReport
from rfpad.measure.dependence.batch import Side, check_side
from rfpad.measure.dependence.driver import check_tolerance, find_dependence
from rfpad.torch.dependence.runner import TorchRunner, evaluation, without_tf32
from rfpad.torch.layers import kinds
from rfpad.torch.ragged.boundary.options import Names, checked_options

__all__ = ["batch_dependence"]


def batch_dependence(
    model: nn.Module,
    x: Tensor,
    n: Any,
    /,
    *args: Any,
    axes: int | Sequence[int] | None = None,
    side: Side | None = None,
    tolerance: float | None = None,
    shared: Names = (),
    per_row: Names = (),
    **kwargs: Any,
) -> DependenceReport:
    """Find the first module whose result for a sequence depends on the rest of the batch.

    It runs `model(x, *args, **kwargs)`, then each sequence alone, and compares the real cells of
    every module's result. Inside `lengths`, the batch runs as it does there. Dropout and TF32 are
    off, but a batch norm keeps its mode. The model and the random state are left as they were.

    Args:
        model: Any torch module, converted or not.
        x: The model's first input, a padded batch.
        n: The lengths, `[batch]` or `[batch, k]`, or a mask that is true or 1 on real cells.
        *args: Further arguments of the model. They are split and cropped as `lengths` does it.
        axes: The axes of `x` that the lengths belong to. By default, the first spatial ones.
        side: `"left"` if the padding is in front. By default it follows from a mask or from the
            enclosing `lengths`, and is otherwise `"right"`.
        tolerance: The relative error that counts as rounding. By default it is 1e-4 in float32,
            and more for a layer that is measured to amplify rounding errors.
        shared: As in `lengths`.
        per_row: As in `lengths`.
        **kwargs: Keyword arguments of the model, which are cropped like `args`.

    Returns:
        A report with the first `module` that differs, its `error`, the `cause` and the `fix`.

    Raises:
        TypeError: If `model` is no module, or `x` is no tensor.
        ValueError: If `n` does not fit `x`, its axes or side are in doubt, the model is compiled,
            or no module's result can be compared.

    Example:
        >>> model = nn.Sequential(nn.Tanh(), nn.GroupNorm(1, 2))
        >>> x = torch.arange(16.0).view(2, 2, 4) / 16
        >>> report = batch_dependence(model, x, [4, 2])
        >>> report.module, report.fix
        ('1', 'Run the model inside rfpad.torch.lengths(model, n).')
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    for name, module in model.named_modules():
        kinds.refuse_hidden_layers(module, name or "the model")
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}. Pass the model's first input, a tensor.")
    check_tolerance(tolerance)
    check_side(side)
    options = checked_options(axes, shared=shared, per_row=per_row)
    with evaluation(model), without_tf32():
        return find_dependence(TorchRunner(model, x, n, args, kwargs, options, side), tolerance)
