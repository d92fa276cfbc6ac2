"""torch's convs and transposed convs. On a padded batch, they run on rfpad's engine."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from rfpad import engine
from rfpad.core.layer import Layer
from rfpad.torch.ragged.dispatch import strategy
from rfpad.torch.ragged.dispatch.op import Op, decline, follow
from rfpad.torch.ragged.dispatch.registry import rule
from rfpad.torch.ragged.rules.common import constants, features, hashable
from rfpad.torch.ragged.rules.windows import ARGUMENTS, LIKE_TORCH, described, sliding
from rfpad.torch.ragged.values.shapes import has_padding
from rfpad_torch import conv_dtype

_HALF = ("float16", "bfloat16")


@rule("F.conv#d F.conv_transpose#d")
def conv(op: Op) -> Any:
    x, kind, rank = op.x, op.name[:-2], int(op.name[-2])
    given = op.parse(**ARGUMENTS[kind])
    op.require_constant(given)
    weight, bias, *given = given
    if not x.dtype.is_floating_point or len(x.extents) not in (rank + 1, rank + 2):
        decline()
    options = hashable(map(constants, given) if op.sizes else given)
    layer = described(kind, rank, weight.shape[2:], options)
    spatial = range(len(x.extents) - rank, len(x.extents))
    if op.name == "conv1d" and _is_linear(layer) and strategy.rows_are_short(op.batch, x, spatial):
        features(op, x, spatial[0] - 1)
        y = follow(functional.linear, x.movedim(spatial[0] - 1, -1), weight.flatten(1), bias)
        return y.movedim(-1, spatial[0] - 1).clone()

    def run(rows: Tensor, lengths: Tensor | None) -> Tensor:
        # The engine knows where torch's half floats on a CPU would let padding in.
        is_sound = not (rows.is_cpu and conv_dtype(rows) in _HALF)
        if lengths is None and (is_sound or not has_padding(x.extents[-rank:])):
            return op.run_on(rows)  # type: ignore[no-any-return]
        return engine.compute(layer, LIKE_TORCH, rows, weight, bias, lengths)[0]  # type: ignore[no-any-return]

    return sliding(op, x, layer, LIKE_TORCH, spatial, weight, run)


def _is_linear(layer: Layer) -> bool:
    """Whether a conv over one axis treats each cell on its own."""
    return layer.kernel == layer.stride == (1,) and layer.padding == ((0, 0),) and layer.groups == 1
