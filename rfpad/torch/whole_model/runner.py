"""Running a model so that each module's results are seen, and nothing is changed."""

import contextlib
import random
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rfpad.measure.dependence import (
    Array,
)
from rfpad.torch.whole_model import scope

Key = tuple[str, int]
"""A module's name, and which of its calls it is."""


class Seen(NamedTuple):
    module: nn.Module
    values: list[Array]
    caller: str | None


Sink = Callable[[Key, Seen], None]


class Runner:
    """Runs a model, each time from the same state, and shows what its modules return."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.eps = 0.0
        """Of the coarsest float type seen so far."""

    def run(self, args: Any, kwargs: Any, sink: Sink, input_of: Key | None = None) -> None:
        calls, running = Counter[str](), list[Key]()
        names = {module: name for name, module in _named_layers(self.model)}

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            running.append((names[module], calls[names[module]]))
            calls[names[module]] += 1
            if running[-1] == input_of:
                sink(running[-1], Seen(module, self._arrays((args, kwargs))[:1], None))

        def after(module: nn.Module, args: Any, output: Any) -> None:
            key = running.pop()
            if input_of is None:
                sink(key, Seen(module, self._arrays(output), running[-1][0] if running else None))

        with contextlib.ExitStack() as stack:
            stack.enter_context(_same_state(self.model))
            for module in names:
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(after))
            args, kwargs = scope.map_tensors((args, kwargs), Tensor.clone)
            self.model(*args, **kwargs)

    def _arrays(self, value: Any) -> list[Array]:
        tensors: list[Tensor] = []
        if isinstance(value, tuple) and value and isinstance(value[0], nn.utils.rnn.PackedSequence):
            value = nn.utils.rnn.pad_packed_sequence(value[0], batch_first=True)[0], value[1:]
        scope.map_tensors(value, tensors.append)
        arrays = []
        for tensor in tensors:
            if tensor.is_floating_point():
                self.eps = max(self.eps, torch.finfo(tensor.dtype).eps)
            if tensor.is_nested:  # as inside a TransformerEncoder that is given a mask
                tensor = tensor.to_padded_tensor(0)
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            # A copy, since the next layer may work in place.
            arrays.append(tensor.detach().to("cpu", dtype, copy=True).numpy(force=True))
        return arrays


def _named_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Without the modules that compute a weight, and never see the batch."""
    return [each for each in model.named_modules() if "parametrizations" not in each[0].split(".")]


@contextlib.contextmanager
def evaluation(model: nn.Module) -> Iterator[None]:
    """Dropout would make every layer differ. A batch norm in training really does."""
    modes = {module: module.training for module in model.modules()}

    def spare_single_cells(norm: nn.Module, args: Any) -> None:
        norm.training = args[0].numel() > args[0].shape[1]  # torch refuses to train on one

    with contextlib.ExitStack() as stack, torch.no_grad():
        for module, training in modes.items():
            stack.callback(setattr, module, "training", training)
            if training and isinstance(module, nn.modules.batchnorm._BatchNorm):
                stack.enter_context(module.register_forward_pre_hook(spare_single_cells))
            else:
                module.training = False
        yield


@contextlib.contextmanager
def _same_state(model: nn.Module) -> Iterator[None]:
    """Run on copies of the buffers, and put them and the random generators back afterwards."""
    buffers = {module: dict(module._buffers) for module in model.modules()}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = {each.device for each in model.parameters()} - {torch.device("cpu")}
    kind = next((device.type for device in devices), "cuda")
    try:
        for module, own in buffers.items():
            module._buffers.update(scope.map_tensors(own, Tensor.clone))
        with torch.random.fork_rng([device.index for device in devices], device_type=kind):
            yield
    finally:
        for module, own in buffers.items():
            module._buffers.update(own)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
