"""Fourier transforms."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.ragged.dispatch.op import (
    REQUIRED,
    Op,
    axes_in,
    axis_in,
    constant,
    decline,
    follow,
)
from rfpad.torch.ragged.dispatch.registry import rule
from rfpad.torch.ragged.rules.common import (
    extent_from,
    filled,
    holds_batch,
)
from rfpad.torch.ragged.values.shapes import (
    lengths_along,
    ragged_axes,
    replaced,
    size_of,
)
from rfpad.torch.ragged.values.sizes import derive
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch.arrays import upload


@rule("fft.fft fft.ifft fft.rfft fft.irfft")
def fourier(op: Op) -> Any:
    x = op.x
    n, dim, norm = op.parse(n=None, dim=-1, norm=None)
    axis, n = axis_in(x, dim), constant(n)
    op.mixes_rows = holds_batch(x, [axis])
    if n is None and ragged_axes([x.extents[axis]]):
        size = x.sizes()[axis] if op.name != "irfft" else decline()
        shape = replaced(x.extents, axis, extent_from(size // 2 + 1 if op.name == "rfft" else size))

        def compute() -> Tensor:
            y = _of_own_length(x, axis, norm, is_inverse=op.name == "ifft")
            return y.narrow(axis + 1, 0, size_of(shape[axis]))

        return op.give(shape, x.batch_axis, compute, work=math.inf)
    y = op.func(filled(x.padded(), x.extents, 0, [axis]), n, axis + 1, norm)
    return op.wrap(y, replaced(x.extents, axis, y.shape[axis + 1]), x.batch_axis)


def _of_own_length(x: Sequences, axis: int, norm: str | None, *, is_inverse: bool) -> Tensor:
    """Bluestein's algorithm: a transform of any length is a convolution with a chirp."""
    size = size_of(x.extents[axis])
    lengths = np.array(lengths_along(x.extents[axis], x.batch.count)).clip(1)[:, None]
    turns = np.arange(1 - size, size) ** 2 % (2 * lengths) / lengths
    cells = filled(x.padded(), x.extents, 0, [axis]).movedim(axis + 1, -1)
    dtype = torch.result_type(cells, 1j)

    def on_device(rows: Any) -> Tensor:
        values = upload(torch.from_numpy(rows).to(dtype), x.device)
        return values.view(len(rows), *[1] * (cells.dim() - 2), -1)

    chirp = on_device(np.exp((1j if is_inverse else -1j) * np.pi * turns))
    own = chirp[..., size - 1 :]
    spectrum = torch.fft.fft(cells * own, 2 * size) * torch.fft.fft(chirp.conj(), 2 * size)
    y = torch.fft.ifft(spectrum)[..., size - 1 : 2 * size - 1] * own
    power = {None: is_inverse, "backward": is_inverse, "forward": not is_inverse, "ortho": 0.5}[
        norm
    ]
    scaled: Tensor = y * on_device(lengths ** -float(power))
    return scaled.movedim(-1, axis + 1)


@rule("fft.fftn fft.ifftn fft.fft2 fft.ifft2", composite=True)
def fourier_on_several_axes(op: Op) -> Any:
    x = op.x
    sizes, dim, norm = op.parse(s=None, dim=(-2, -1) if op.name[-1] == "2" else None, norm=None)
    for axis in axes_in(x, dim) if sizes is None and dim else decline():
        x = follow(getattr(torch.fft, op.name[:-1]), x, dim=axis, norm=norm)
    return x


@rule("stft", composite=True)
def short_time_fourier(op: Op) -> Any:
    x = op.x
    names = "hop_length win_length window center pad_mode normalized onesided return_complex"
    defaults = dict.fromkeys(names.split()) | {"center": True, "pad_mode": "reflect"}
    n_fft, *values = op.parse(n_fft=REQUIRED, **defaults)
    options = {k: v for k, v in zip(defaults, values, strict=True) if v is not None}
    op.require_constant(n_fft, *values)
    if len(x.extents) not in (1, 2) or not options.get("return_complex"):
        decline()
    if options["center"]:
        x = follow(functional.pad, x[None], (n_fft // 2,) * 2, options["pad_mode"])[0]
    hop = options.get("hop_length", n_fft // 4)
    frames = extent_from(derive(lambda n: max((n - n_fft) // hop + 1, 0), x.sizes()[-1]))
    padded = x.padded()
    y = op.func(padded.flatten(0, -2), n_fft, **options | {"center": False})
    shape = (*x.extents[:-1], y.shape[1], frames)
    return op.wrap(y.unflatten(0, padded.shape[:-1]), shape, op.x.batch_axis)
