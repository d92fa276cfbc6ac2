"""Running a torch model on a batch or on one of its sequences, and leaving it as it was."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rfpad import given_lengths
from rfpad.measure.dependence.batch import PaddedBatch, Side, with_side
from rfpad.measure.dependence.driver import Advice, Culprit
from rfpad.torch.dependence import advice
from rfpad.torch.ragged import trees
from rfpad.torch.ragged.boundary.arguments import by_name
from rfpad.torch.ragged.boundary.options import Options
from rfpad.torch.ragged.boundary.splitting import Splitter
from rfpad.torch.ragged.calls import patches
from rfpad.torch.ragged.calls.whole_call import WholeCall
from rfpad.torch.ragged.dispatch import draws
from rfpad.torch.scopes import SCOPES, scope_of, using
from rfpad_torch import internals

_NAMES = ("shared", "per_row")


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
        options: Options,
        side: Side | None,
    ) -> None:
        self.model, self._x, self._args, self._kwargs = model, x, args, kwargs
        self.input_dtype = str(x.dtype).removeprefix("torch.")
        plain = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        scope = scope_of(plain)
        self._is_scoped = scope is not None
        self.is_exact = bool(SCOPES.get())
        if scope is not None:
            axes = scope.options.axes if options.axes is None else options.axes
            shared, per_row = (getattr(options, k) or getattr(scope.options, k) for k in _NAMES)
            options, side = (
                Options(axes, shared=shared, per_row=per_row),
                side or scope.options.side,
            )
        self._names_axes, self._options = options.axes is not None, options
        with patches.installed(), using(()), self.state_kept():
            self.batch, self._splitter = self._take_apart(plain, given_lengths.read(n), side)

    def _take_apart(
        self, model: nn.Module, n: Any, side: Side | None
    ) -> tuple[PaddedBatch, Splitter]:
        """Read the lengths and the arguments as `lengths` does, once the side is settled."""
        arguments, shape = ((self._x, *self._args), self._kwargs), tuple(self._x.shape)

        def reader(side: Side | None, axes: given_lengths.Axes) -> WholeCall:
            options = self._options._replace(axes=axes, side=side or "right")
            return WholeCall([types.SimpleNamespace(model=model)], model.forward, options)

        side = side or given_lengths.side_of(n, shape, self._options.axes)
        ragged = reader(side, self._options.axes).find_axes(n, *arguments).ragged
        batch = PaddedBatch(shape, ragged.lengths, ragged.axes)
        batch = with_side(batch, side, _as_array(self._x), self._named_tensors())
        call = reader(batch.side, ragged.axes)
        splitter = call.find_axes(ragged.lengths, *arguments)
        call.read_arguments(splitter)
        return batch, splitter

    def run(self, row: int | None, scale: float = 1.0) -> None:
        if row is None:
            self._call((self._x, *self._args), self._kwargs)
        else:
            self._run_alone(row, scale)

    @contextlib.contextmanager
    def state_kept(self) -> Iterator[None]:
        """The model works on copies of its buffers, since a batch norm writes into them."""
        buffers = {module: dict(internals.own_buffers(module)) for module in self.model.modules()}
        devices = {weight.device for weight in self.model.parameters()} - {torch.device("cpu")}
        kind = next((device.type for device in devices), "cuda")
        try:
            for module, own in buffers.items():
                internals.own_buffers(module).update(trees.clone_tensors(own))
            indices = [device.index for device in devices]
            with torch.random.fork_rng(indices, device_type=kind), draws.kept():
                yield
        finally:
            for module, own in buffers.items():
                internals.own_buffers(module).update(own)

    def has_optional_results(self, module: Any) -> bool:
        return isinstance(module, nn.RNNBase)  # Its last state comes from the padding.

    def advise(self, culprit: Culprit) -> Advice:
        axes = self.batch.axes
        options = f", axes={axes[0] if len(axes) == 1 else axes}" if self._names_axes else ""
        options += ', side="left"' if self.batch.side == "left" else ""
        named = {keyword: getattr(self._options, keyword) for keyword in _NAMES}
        options += "".join(
            f", {keyword}={list(names)}" for keyword, names in named.items() if names
        )
        scope = None if self._is_scoped else f"rfpad.torch.lengths(model, n{options})"
        return advice.advise(self.model, culprit.module, scope)

    def _run_alone(self, row: int, scale: float) -> None:
        (x, *args), kwargs = self._splitter.alone(row)
        with using(()):
            self._call((x if scale == 1 else x * scale, *args), kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        args, kwargs = trees.clone_tensors((args, kwargs))  # The model may work in place.
        self.model(*args, **kwargs)

    def _named_tensors(self) -> dict[str, Any]:
        _, *given = by_name(self.model.forward, (self._x, *self._args), self._kwargs).items()
        return {name: _as_array(value) for name, value in given if isinstance(value, Tensor)}


def _as_array(tensor: Tensor) -> Any:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).numpy(force=True)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """With TF32, which is the default for convs on a GPU, a batch and a row differ by 4e-4."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as stack:
        # torch 2.9 added these settings. The older ones write into them, and may refuse to be read.
        owners = [backends.cuda.matmul]
        for library in backends.cudnn, backends.mkldnn:
            owners += [getattr(library, name, None) for name in ("conv", "rnn", "matmul")]
        owners = owners if hasattr(backends, "fp32_precision") else []
        for owner in filter(None, owners):
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        with contextlib.suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for owner in filter(None, owners):
            owner.fp32_precision = "ieee"
        yield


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
            if module.training and isinstance(module, internals.BatchNorm):
                stack.enter_context(module.register_forward_pre_hook(spare_single_cells))
                stack.enter_context(module.register_forward_hook(train_again, always_call=True))
                continue
            module.training = False
            if isinstance(module, nn.TransformerEncoderLayer):
                # Without a hook it runs as one fused kernel, and its submodules are not seen.
                stack.enter_context(module.register_forward_pre_hook(lambda *_: None))
        yield
