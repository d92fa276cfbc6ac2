"""The few torch functions that would hide something from the tracer, or fix a size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.sizes.symbols import SYMBOLS
from rfpad_torch.modes import widest_float

_DATA: Any = Tensor.data
_READS_MEMORY = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr, _DATA.__set__)


class Functions(TorchFunctionMode):
    def __init__(self, note_own_gradient: Callable[[], None], run: Callable[..., Any]) -> None:
        super().__init__()
        self._note_own_gradient, self._run = note_own_gradient, run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(self._call, func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        has_symbol = any(isinstance(arg, SYMBOLS) for arg in (*args, *kwargs.values()))
        if func in _READS_MEMORY:
            raise CannotFollowError("it reads or replaces a tensor's memory, as .numpy() does")
        if func is Tensor.register_hook:
            self._note_own_gradient()
        elif func == _DATA.__get__:
            func = Tensor.detach
        elif func is functional.batch_norm:
            func = _batch_norm
        elif func is torch.einsum and isinstance(args[0], str):  # It would plan by the sizes.
            factors = args[1] if isinstance(args[1], list | tuple) else args[1:]
            func, args = torch.ops.aten.einsum.default, (args[0], factors)
        elif func in (torch.tensor, torch.as_tensor) and has_symbol:
            func = _tensor
        elif func is torch.linspace and has_symbol:
            func = _linspace
        elif func in (Tensor.__getitem__, Tensor.__setitem__):
            args = (*_select_symbols(*args[:2]), *args[2:])
        return func(*args, **kwargs)


def _tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    kinds = {torch.SymInt: torch.int64, torch.SymBool: torch.bool}
    return torch.full(
        (), data, dtype=dtype or kinds.get(type(data), torch.get_default_dtype()), device=device
    )


def _linspace(start: Any, end: Any, steps: Any, dtype: Any = None, device: Any = None) -> Tensor:
    if not (dtype := dtype or torch.get_default_dtype()).is_floating_point:
        raise CannotFollowError("rfpad has no rule for a linspace of whole numbers")
    wide = widest_float(torch.device(device or torch.get_default_device()))
    share = torch.arange(steps, dtype=wide, device=device) / torch.sym_max(steps - 1, 1)
    return (share * (end - start) + start).to(dtype)  # type: ignore[no-any-return]


def _batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`functional.batch_norm` without its demand for two cells, which other rows can meet."""
    return torch.batch_norm(
        input, weight, bias, running_mean, running_var, training, momentum, eps, True
    )


def _select_symbols(x: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Apply the indices that are sizes, as in `x[:, t - 1]`. torch would ask for their value."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(isinstance(item, torch.SymInt) for item in items):
        return x, index
    if any(isinstance(item, Tensor | list | bool) for item in items):
        return x, index
    for place in reversed(range(len(items))):
        if isinstance(items[place], torch.SymInt):
            if any(item is Ellipsis for item in items[:place]):
                axis = -sum(item is not None for item in items[place:])
            else:
                axis = sum(item is not None for item in items[:place])
            x = x.select(axis, items.pop(place))
    return x, tuple(items)
