"""Running a torch model on a batch or on one of its sequences, and leaving it as it was."""

import contextlib
import dataclasses
import inspect
import random
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from rfpad.measure.dependence.batch import PaddedBatch, Side, with_side
from rfpad.measure.dependence.driver import Advice, Culprit
from rfpad.torch.dependence import advice
from rfpad.torch.dependence.arguments import (
    Axes,
    crop_argument,
    map_tensors,
    possible_batches,
    read_lengths,
)
from rfpad.torch.layers import kinds
from rfpad.torch.scopes import SCOPES, scope_of, using


class TorchRunner:
    """The `ModelRunner` of torch. Creating it may run the model, to learn which axes are ragged."""

    package = "torch"

    def __init__(
        self,
        model: nn.Module,
        x: Tensor,
        n: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        axes: Axes,
        side: Side | None,
    ) -> None:
        self.model, self._x, self._args, self._kwargs = model, x, args, kwargs
        self.input_dtype = str(x.dtype).removeprefix("torch.")
        plain = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        scope = scope_of(plain)
        self._is_scoped = scope is not None
        self.is_exact = bool(SCOPES.get())
        if scope is not None:
            axes = scope.axes if axes is None else axes
            side = side or cast(Side, scope.side)
        lengths, side, sizes = read_lengths(n, side)
        options = possible_batches(tuple(x.shape), lengths, axes, sizes)
        batch = self._choose(options, side or "right")
        self._names_axes = axes is not None or _filled(options) != [batch] != options
        self.batch: PaddedBatch = with_side(batch, side, _as_array(x), self._named_tensors())

    def run(self, row: int | None, scale: float = 1.0) -> None:
        if row is None:
            self._call((self._x, *self._args), self._kwargs)
        else:
            self._run_alone(self.batch, row, scale)

    @contextlib.contextmanager
    def state_kept(self) -> Iterator[None]:
        """The model works on copies of its buffers, since a batch norm writes into them."""
        buffers = {module: dict(module._buffers) for module in self.model.modules()}
        python_state, numpy_state = random.getstate(), np.random.get_state()
        devices = {each.device for each in self.model.parameters()} - {torch.device("cpu")}
        kind = next((device.type for device in devices), "cuda")
        try:
            for module, own in buffers.items():
                module._buffers.update(map_tensors(own, Tensor.clone))
            with torch.random.fork_rng([device.index for device in devices], device_type=kind):
                yield
        finally:
            for module, own in buffers.items():
                module._buffers.update(own)
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    def has_optional_results(self, module: Any) -> bool:
        return isinstance(module, nn.RNNBase)  # Its last state comes from the padding.

    def advise(self, culprit: Culprit) -> Advice:
        axes = self.batch.axes
        options = f", axes={axes[0] if len(axes) == 1 else axes}" if self._names_axes else ""
        options += ', side="left"' if self.batch.side == "left" else ""
        scope = None if self._is_scoped else f"rfpad.torch.lengths(model, n{options})"
        return advice.advise(self.model, culprit.module, scope)

    def _run_alone(self, batch: PaddedBatch, row: int, scale: float = 1.0) -> None:
        x = self._x[batch.index(row)]
        x = x if scale == 1 else x * scale

        def own(value: Any) -> Any:
            return x if value is self._x else crop_argument(value, batch, row)

        kwargs = {name: own(value) for name, value in self._kwargs.items()}
        with using(()):
            self._call((x, *map(own, self._args)), kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        args, kwargs = map_tensors((args, kwargs), Tensor.clone)  # The model may work in place.
        self.model(*args, **kwargs)

    def _choose(self, options: list[PaddedBatch], side: Side) -> PaddedBatch:
        """`[batch, channels, time]` and `[batch, time, features]` look alike until a layer runs."""
        if len(options) > 1:
            working = [
                each for each in options if self._works(dataclasses.replace(each, side=side))
            ]
            options = working or _filled(options)[:1] or options[:1]
        filled = _filled(options)
        has_padding = not filled or (options[0].lengths != options[0].lengths[0]).any()
        if len(filled or options) > 1 and self._x.dim() == 3 and has_padding:
            first = next(each for each in self.model.modules() if not any(each.children()))
            if not isinstance(first, kinds.WINDOWS + kinds.NORMS):  # These have time last.
                raise ValueError(
                    f"n may belong to axis 1 or axis 2 of the input, of shape "
                    f"{list(self._x.shape)}. Say which, with axes=1 or axes=2."
                )
        return (filled or options)[0]

    def _works(self, batch: PaddedBatch) -> bool:
        """Whether the model takes a cropped sequence. It refuses one with cropped channels."""
        short = [row for row in batch.rows if batch.lengths[row].tolist() != batch.sizes]
        if not short:
            return True
        try:
            with self.state_kept():
                self._run_alone(batch, max(short, key=lambda row: batch.lengths[row].min()))
        except Exception:
            return False
        return True

    def _named_tensors(self) -> dict[str, Any]:
        names = list(inspect.signature(self.model.forward).parameters)[1:]
        given = dict(zip(names, self._args, strict=False)) | self._kwargs
        return {name: _as_array(each) for name, each in given.items() if isinstance(each, Tensor)}


def _filled(options: list[PaddedBatch]) -> list[PaddedBatch]:
    """The choices of axes that the longest sequence fills."""
    return [each for each in options if each.lengths.max(0).tolist() == each.sizes]


def _as_array(tensor: Tensor) -> Any:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).numpy(force=True)


@contextlib.contextmanager
def evaluation(model: nn.Module) -> Iterator[None]:
    """Switch dropout off, which would make every layer differ. A batch norm keeps its mode."""

    def spare_single_cells(norm: nn.Module, args: Any) -> None:
        # torch refuses to train on one cell for each channel.
        norm.training = bool(SCOPES.get()) or args[0].numel() > args[0].shape[1]

    def train_again(norm: nn.Module, *_: Any) -> None:
        norm.training = True

    with contextlib.ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if module.training and isinstance(module, kinds.BATCH_NORM):
                stack.enter_context(module.register_forward_pre_hook(spare_single_cells))
                stack.enter_context(module.register_forward_hook(train_again, always_call=True))
                continue
            module.training = False
            if isinstance(module, nn.TransformerEncoderLayer):
                # Without a hook it runs as one fused kernel, and its submodules are not seen.
                stack.enter_context(module.register_forward_pre_hook(lambda *_: None))
        yield
