"""torch's modules and tensors."""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from rfpad.core.hooks import hooked
from rfpad.core.stack import frames_from, module_of
from rfpad.measure.frameworks.base import (
    Array,
    CapturedTensor,
    Framework,
    Interceptor,
    Weight,
    positional_names,
    wrap_method,
)
from rfpad_torch import internals

_COMPILED = (
    "A function ran under torch.compile, where modules cannot be seen. Compile the model instead "
    "of the function that calls it, or run with TORCHDYNAMO_DISABLE=1."
)


class Torch(Framework):
    packages = ("torch",)

    def install(self, interceptor: Interceptor, undo: contextlib.ExitStack) -> None:
        def on_call(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self.is_aside() or not self.is_module(module):
                return original(module, *args, **kwargs)
            return interceptor.intercept(
                self, module, lambda: original(module, *args, **kwargs), args, kwargs
            )

        def on_scripted(original: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, method, *args, **kwargs)
            if torch.compiler.is_compiling() or interceptor.is_in_call or self.is_aside():
                return run()
            return interceptor.intercept(self, internals.owner_of_script(method), run, args, kwargs)

        def on_compiled(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if any(args):  # torch also comes here to switch its compiler off, with no callback.
                interceptor.miss(_COMPILED)
            return original(*args, **kwargs)

        wrap_method(undo, nn.Module, "__call__", on_call)
        if hasattr(torch, "ScriptMethod"):
            wrap_method(undo, torch.ScriptMethod, "__call__", on_scripted)
        hooks = {internals.COMPILER_ENTRY[0]: {internals.COMPILER_ENTRY[1]: on_compiled}}
        undo.enter_context(hooked(hooks, lambda _: interceptor.miss(_COMPILED)))

    def is_aside(self) -> bool:
        """Whether this call builds a graph, computes a weight, or is repeated by checkpointing."""
        callers = map(module_of, itertools.islice(frames_from(sys._getframe(1)), 5))
        return bool(
            torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
            or "torch.nn.utils.parametriz" in " ".join(callers)
            or internals.is_in_backward()
            or internals.is_fx_tracing()
        )

    def random_state(self) -> str:
        return str(torch.initial_seed())

    def random_position(self) -> object:
        if torch.cuda.is_initialized():
            return object()
        with internals.no_torch_function(), internals.no_torch_dispatch():
            return torch.get_rng_state().numpy().tobytes()

    def is_module(self, candidate: object) -> bool:
        # A module that stands for one of RETURNN or Keras is captured by that framework.
        kind = type(candidate)
        if not issubclass(kind, nn.Module) or kind.__name__ == "RFModuleAsPTModule":
            return False
        return not any(base.__module__.startswith("keras.") for base in kind.__mro__)

    def named_modules(self, model: Any) -> Iterable[tuple[str, Any]]:
        # The modules under `parametrizations` compute a weight, and never see the input.
        return [each for each in model.named_modules() if _owner(each[0]) == each[0]]

    def weights(self, model: Any) -> Iterator[Weight]:
        for path, module in model.named_modules():
            owner, unsaved = _owner(path), internals.unsaved_buffers(module)
            tables = internals.own_parameters(module), internals.own_buffers(module)
            for name, tensor in (*tables[0].items(), *tables[1].items()):
                if tensor is not None and not nn.parameter.is_lazy(tensor) and not tensor.is_meta:
                    inner = f"{path[len(owner) :]}.{name}".lstrip(".")
                    yield Weight(owner, inner, tensor, name not in unsaved)

    def revision(self, tensor: Any) -> object:
        with internals.no_torch_function():
            return _revision(tensor)

    def read(self, candidate: Any) -> CapturedTensor | None:
        if not isinstance(candidate, torch.Tensor):
            if not isinstance(candidate, nn.utils.rnn.PackedSequence):
                return None
            with torch.no_grad():
                candidate = nn.utils.rnn.pad_packed_sequence(candidate, batch_first=True)[0]
        # Inside `rfpad.torch.lengths`, looking at a tensor must not count as the model's use of it.
        if hasattr(type(candidate), "as_padded"):
            candidate = candidate.as_padded()
        with internals.no_torch_function():
            tensor, dtype, revision = candidate, candidate.dtype, _revision(candidate)
            if revision is None or dtype is not torch.float32:
                tensor = _dense(tensor.detach())
            mask = _real_cells(candidate) if type(candidate) is torch.Tensor else None
            return CapturedTensor(tensor.numpy(force=True), _name_of(dtype), mask, revision)

    def argument_names(self, module: Any) -> tuple[str, ...]:
        if isinstance(module, torch.jit.ScriptModule):
            return ()
        return positional_names(type(module).forward)


def _owner(path: str) -> str:
    if "parametrizations" not in path:
        return path
    return f".{path}.".partition(".parametrizations.")[0].strip(".")


def _revision(tensor: torch.Tensor) -> object:
    if tensor.is_inference() or tensor.is_nested or tensor.layout is not torch.strided:
        return None
    # An `id` is used again when its tensor is gone, and a dead reference equals no other.
    reference = weakref.ref(tensor)
    hash(reference)  # It cannot be hashed for the first time once its tensor is gone.
    return id(tensor), reference, internals.version_of(tensor), tensor.data_ptr()


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a form that NumPy has."""
    if tensor.is_nested:  # as inside a TransformerEncoder that is given a mask
        tensor = tensor.to_padded_tensor(0)
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    is_narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.float() if is_narrow else tensor


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _real_cells(tensor: torch.Tensor) -> Array | None:
    """The mask of a result of `rfpad.torch.lengths`."""
    if mask_of := getattr(sys.modules.get("rfpad.torch"), "mask_of", None):
        with contextlib.suppress(ValueError):
            real: Array = mask_of(tensor).numpy(force=True)
            return None if real.all() else real
    return None


FRAMEWORK = Torch()
