"""Fourier transforms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.ragged.dispatch.op import (
    Count,
    Found,
    Op,
    axes_in,
    axis_in,
    constant,
    decline,
    follow,
)
from rfpad.torch.ragged.dispatch.registry import family, rule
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

_Transform = Callable[..., Tensor]
_Axes = Sequence[int] | None


@family({torch.fft.fft: "forward", torch.fft.ifft: "inverse"})
@family({torch.fft.rfft: "to half", torch.fft.irfft: "from half"})
def fourier(
    op: Op, kind: str, x: Sequences, n: Count | None = None, dim: int = -1, norm: str | None = None
) -> Found:
    """Without `n`, each sequence's transform has that sequence's length."""
    axis, n = axis_in(x, dim), constant(n)
    if n is not None or not ragged_axes([x.extents[axis]]):
        padded = op.call(filled(x.padded(), x.extents, 0, [axis]), n, axis + 1, norm)
        y = op.wrap(padded, replaced(x.extents, axis, padded.shape[axis + 1]), x.batch_axis)
        return Found(y, mixes_rows=holds_batch(x, [axis]))
    if kind == "from half":
        decline()
    size = x.sizes()[axis]
    shape = replaced(x.extents, axis, extent_from(size // 2 + 1 if kind == "to half" else size))

    def compute() -> Tensor:
        whole = _of_own_length(x, axis, norm, is_inverse=kind == "inverse")
        return whole.narrow(axis + 1, 0, size_of(shape[axis]))

    y = op.give(shape, x.batch_axis, compute, work=math.inf)
    return Found(y, mixes_rows=holds_batch(x, [axis]))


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
    power = {"backward": is_inverse, "forward": not is_inverse, "ortho": 0.5}[norm or "backward"]
    scaled: Tensor = y * on_device(lengths ** -float(power))
    return scaled.movedim(-1, axis + 1)


@family({torch.fft.fftn: torch.fft.fft, torch.fft.ifftn: torch.fft.ifft}, composite=True)
def fourier_on_several_axes(
    op: Op,
    one_axis: _Transform,
    x: Sequences,
    s: _Axes = None,
    dim: _Axes = None,
    norm: str | None = None,
) -> Sequences:
    """Transform one axis after the other."""
    for axis in axes_in(x, dim) if s is None and dim else decline():
        x = follow(one_axis, x, dim=axis, norm=norm)
    return x


@family({torch.fft.fft2: torch.fft.fft, torch.fft.ifft2: torch.fft.ifft}, composite=True)
def fourier_on_two_axes(
    op: Op,
    one_axis: _Transform,
    x: Sequences,
    s: _Axes = None,
    dim: _Axes = (-2, -1),
    norm: str | None = None,
) -> Sequences:
    """The same, by default on the last two axes."""
    return fourier_on_several_axes(op, one_axis, x, s, dim, norm)


@rule(torch.stft, composite=True)
def short_time_fourier(
    op: Op, x: Sequences, n_fft: int, *, center: bool, pad_mode: str, **options: Any
) -> Sequences:
    """Pad each sequence at its own ends, and then frame the whole batch."""
    op.require_constant(n_fft, *options.values())
    if len(x.extents) not in (1, 2) or not options.get("return_complex"):
        decline()
    batch_axis = x.batch_axis
    if center:
        x = follow(functional.pad, x[None], (n_fft // 2,) * 2, pad_mode)[0]
    hop = options.get("hop_length") or n_fft // 4
    frames = extent_from(derive(lambda n: max((n - n_fft) // hop + 1, 0), x.sizes()[-1]))
    padded = x.padded()
    y = op.call(padded.flatten(0, -2), n_fft, center=False, **options)
    shape = (*x.extents[:-1], y.shape[1], frames)
    return op.wrap(y.unflatten(0, padded.shape[:-1]), shape, batch_axis)
