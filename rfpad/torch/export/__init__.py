"""`with_lengths`: a model as an ordinary module that takes lengths, to compile and to export.

The model is traced once, on one input whose ragged sizes are symbols. A rule for each op then says
how to do it for all inputs of a padded batch at once.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from rfpad_torch import internals, releases

__all__ = ["with_lengths"]


def with_lengths(
    model: nn.Module, example: Tensor, axes: int | Sequence[int] | None = None
) -> nn.Module:
    """Make a module that gives each input of a padded batch its result alone.

    The module shares the model's weights. It trains, and works under `torch.compile`,
    `torch.export` and ONNX export, for any batch size and length.

    Args:
        model: A module that takes one tensor, whose first axis is the batch.
        example: One input batch. The model is traced with its type, device and fixed sizes.
        axes: The axes of the input that have lengths. By default they are the axes on which the
            model takes any size, such as the time of a recording or both sides of an image.

    Returns:
        A module that is called as `y, out_lengths = module(x, n)`. `n` has the shape `[batch]`, or
        `[batch, k]` for `k` ragged axes, and the padding comes after the real cells. `y` is the
        model's output with zeros for padding. `out_lengths` has the structure of `y`, with `None`
        for a tensor that has no ragged axis.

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
    # This loads torch's compiler, which takes a second.
    from rfpad.torch.export.module import wrap

    return wrap(model, example, axes)
