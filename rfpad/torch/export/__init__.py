"""`with_lengths`: a model as an ordinary module that takes lengths, to compile and to export.

The model is traced once, on one input whose ragged sizes are symbols. A rule for each op then says
how to do it for all inputs of a padded batch at once.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from rfpad.torch.export.arguments import Declared
from rfpad.torch.ragged.boundary.options import Names, checked_options
from rfpad.torch.ragged.values.padding import Fill
from rfpad_torch import internals, releases

__all__ = ["with_lengths"]


def with_lengths(
    model: nn.Module,
    example: Tensor | tuple[Tensor, ...],
    axes: int | Sequence[int] | None = None,
    *,
    fill: Fill | None = None,
    shared: Names = (),
    per_row: Names = (),
    ragged: Names = (),
) -> nn.Module:
    """Make a module that gives each input of a padded batch its result alone.

    The module shares the model's weights. It trains, and works under `torch.compile`,
    `torch.export` and ONNX export, for any batch size and length.

    Args:
        model: A module whose first argument is a tensor with the batch on axis 0.
        example: One input batch, or a tuple with a tensor for each of the model's arguments. The
            model is traced with their types, devices and fixed sizes.
        axes: The axes of the input that have lengths. By default they are the axes on which the
            model takes any size, such as the time of a recording or both sides of an image.
        fill: What the results hold past their lengths: a number, or a vector with a number for
            each feature. By default masks, and scores that the model has just masked, keep the
            stock model's values there, and all else holds 0.
        shared: The names of arguments that every input gets whole.
        per_row: The names of arguments that have a row for each input.
        ragged: The names of arguments that are padded like the input. rfpad asks for these three
            where the model's own use of an argument leaves doubt.

    Returns:
        A module that is called as `y, out_lengths = module(x, n, *other_arguments)`. `n` has the
        shape `[batch]`, or `[batch, k]` for `k` ragged axes, and the padding comes after the real
        cells. `y` is the model's output. `out_lengths` has the structure of `y`, with `None` for a
        tensor that has no ragged axis.

    Raises:
        ValueError: The model branches on a size or on its data, or uses an op that rfpad cannot
            mask. The message names the module, the line and the reason.

    Example:
        >>> import torch
        >>> from rfpad.torch import with_lengths
        >>> model = torch.nn.AvgPool1d(2, ceil_mode=True)
        >>> module = with_lengths(model, torch.zeros(1, 1, 8), axes=2)
        >>> x = torch.tensor([[[1.0, 3.0, 5.0, 7.0]], [[2.0, 4.0, 6.0, 0.0]]])
        >>> y, out_lengths = module(x, torch.tensor([4, 3]))
        >>> y.tolist(), out_lengths.tolist()
        ([[[2.0, 6.0]], [[3.0, 6.0]]], [2, 2])
    """
    releases.require(internals.WITH_LENGTHS)
    options = checked_options(fill=fill, shared=shared, per_row=per_row)
    padded = (ragged,) if isinstance(ragged, str) else tuple(ragged)
    declared = Declared(options.shared, options.per_row, padded)
    # This loads torch's compiler, which takes a second.
    from rfpad.torch.export.module import wrap

    return wrap(model, example, axes, options.fill, declared)  # type: ignore[arg-type]
