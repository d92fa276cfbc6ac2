"""torch's convs and transposed convs. On a padded batch, they run on rfpad's engine."""

from torch import Tensor
from torch.nn import functional

from rfpad import engine
from rfpad.core.layer import Layer
from rfpad.torch.ragged.dispatch import strategy
from rfpad.torch.ragged.dispatch.op import Op, decline, follow
from rfpad.torch.ragged.dispatch.registry import family
from rfpad.torch.ragged.rules.common import features
from rfpad.torch.ragged.rules.windows import LIKE_TORCH, PerAxis, described, sliding, spatial_axes
from rfpad.torch.ragged.values.shapes import has_padding
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import conv_dtype

_HALF = ("float16", "bfloat16")


@family({functional.conv1d: 1, functional.conv2d: 2, functional.conv3d: 3}, fresh=True)
def conv(
    op: Op,
    rank: int,
    x: Sequences,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Each sequence ends at its own length, and its own padding follows."""
    op.require_constant(weight, bias)
    layer = described(
        op,
        "conv",
        rank,
        kernel=weight.shape[2:],
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )
    spatial = _checked_axes(x, rank)
    if rank == 1 and _is_linear(layer) and strategy.rows_are_short(op.batch, x, spatial):
        features(op, x, spatial[0] - 1)
        y: Tensor = follow(
            functional.linear, x.movedim(spatial[0] - 1, -1), weight.flatten(1), bias
        )
        return y.movedim(-1, spatial[0] - 1).clone()
    return _convolved(op, x, layer, spatial, weight, bias)


@family(
    {functional.conv_transpose1d: 1, functional.conv_transpose2d: 2, functional.conv_transpose3d: 3}
)
def conv_transpose(
    op: Op,
    rank: int,
    x: Sequences,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Sequences:
    """Padding adds nothing to the real cells next to it."""
    op.require_constant(weight, bias)
    layer = described(
        op,
        "conv_transpose",
        rank,
        kernel=weight.shape[2:],
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        groups=groups,
        dilation=dilation,
    )
    return _convolved(op, x, layer, _checked_axes(x, rank), weight, bias)


def _checked_axes(x: Sequences, rank: int) -> range:
    return spatial_axes(x, rank) if x.dtype.is_floating_point else decline()


def _convolved(
    op: Op, x: Sequences, layer: Layer, spatial: range, weight: Tensor, bias: Tensor | None
) -> Sequences:
    def run(rows: Tensor, lengths: Tensor | None) -> Tensor:
        # The engine knows where torch's half floats on a CPU would let padding in.
        is_sound = not (rows.is_cpu and conv_dtype(rows) in _HALF)
        if lengths is None and (is_sound or not has_padding(x.extents[spatial[0] :])):
            return op.run_on(rows)  # type: ignore[no-any-return]
        return engine.compute(layer, LIKE_TORCH, rows, weight, bias, lengths)[0]  # type: ignore[no-any-return]

    return sliding(op, x, layer, LIKE_TORCH, spatial, weight, run)


def _is_linear(layer: Layer) -> bool:
    """Whether a conv over one axis treats each cell on its own."""
    return layer.kernel == layer.stride == (1,) and layer.padding == ((0, 0),) and layer.groups == 1
