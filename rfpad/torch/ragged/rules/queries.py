"""Functions that ask about a tensor, or take its values out into Python."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged.dispatch import combining
from rfpad.torch.ragged.dispatch.dispatcher import QUERIES
from rfpad.torch.ragged.dispatch.registry import name_of, spellings
from rfpad.torch.ragged.values.shapes import cell_counts, sizes_of
from rfpad.torch.ragged.values.sizes import make_size
from rfpad.torch.ragged.values.tensor import Sequences
from rfpad_torch import internals

Query = Callable[..., Any]


def query(*functions: Any) -> Callable[[Query], Query]:
    """Declare how to answer these functions. The answer gets their own arguments, and no `Op`."""

    def register(answer: Query) -> Query:
        QUERIES.update(dict.fromkeys(spellings(*functions), answer))
        return answer

    return register


def _ask_storage(func: Any) -> Query:
    return lambda x, *args, **kwargs: func(x.held.tensor, *args, **kwargs)


def _diverge(name: str) -> Query:
    return lambda x, *_, **__: x.batch.diverge(f"it uses Tensor.{name}, which rfpad cannot follow")


# fmt: off
_OF_STORAGE = (
    Tensor.dtype, Tensor.device, Tensor.layout, Tensor.is_cpu, Tensor.is_cuda, Tensor.is_meta,
    Tensor.is_mps, Tensor.is_xpu, Tensor.is_xla,  # type: ignore[attr-defined]
    Tensor.is_nested, Tensor.is_sparse,
    Tensor.is_quantized, Tensor.is_mkldnn, Tensor.is_leaf, Tensor.grad_fn, Tensor.itemsize,
    Tensor.element_size, Tensor.get_device, Tensor.is_contiguous, Tensor.is_inference,
    torch.is_floating_point, torch.is_complex, torch.is_signed,
)
_OF_MEMORY = (
    Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, Tensor.stride,
    Tensor.storage_offset, Tensor.untyped_storage, Tensor.storage, torch.as_strided,
    Tensor.register_hook, Tensor.retain_grad, Tensor.backward, Tensor.grad, Tensor.__reduce_ex__,
    internals.BASE,
)
# fmt: on
QUERIES.update({func: _ask_storage(func) for func in spellings(*_OF_STORAGE)})
QUERIES.update({func: _diverge(name_of(func)) for func in spellings(*_OF_MEMORY)})
QUERIES[Tensor.data.__set__] = _diverge("data")  # type: ignore[attr-defined]


@query(Tensor.dim, Tensor.ndim, Tensor.ndimension)
def rank(x: Sequences) -> int:
    return len(x.extents)


@query(Tensor.size, Tensor.shape)
def size(x: Sequences, dim: int | None = None) -> Any:
    return x.sizes() if dim is None else x.sizes()[dim]


@query(torch.numel, Tensor.nelement)
def numel(x: Sequences) -> Any:
    return math.prod(x.sizes())


@query(Tensor.__len__)
def length(x: Sequences) -> int:
    if not x.extents:
        raise TypeError("len() of a 0-d tensor")
    return int(x.sizes()[0])


@query(Tensor.requires_grad)
def requires_grad(x: Sequences) -> bool:
    return x.needs_gradient


@query(Tensor.requires_grad_)
def set_requires_grad(x: Sequences, requires_grad: bool = True) -> Sequences:
    if x.needs_gradient != requires_grad:
        x.held = x.current().map(lambda tensor: tensor.detach().requires_grad_(requires_grad))
    return x


QUERIES[Tensor.requires_grad.__set__] = set_requires_grad  # type: ignore[attr-defined]


@query(Tensor.__hash__)
def identity(x: Sequences) -> int:
    return id(x)


@query(Tensor.__repr__)
def text(x: Sequences, **options: Any) -> str:
    return " | ".join(map(repr, x.rows()))


@query(Tensor.__format__)
def formatted(x: Sequences, spec: str) -> str:
    return text(x) if x.extents else format(item(x), spec)


@query(Tensor.__deepcopy__)
def deep_copy(x: Sequences, memo: Any) -> Any:
    return x.clone()


def _numbers(x: Sequences) -> Any:
    """The one value of each sequence, as a `Size`."""
    count = x.batch.count
    if set(cell_counts(x.extents, count)) != {1}:
        x.batch.diverge("it takes a number from a tensor that has several")
    cells = x.packed().view(-1)
    whole: Any = None
    if x.combine is not None:
        whole = math.nan
        with contextlib.suppress(combining.CannotCombineError, RuntimeError):
            own = combining.combined(x).reshape(1)
            if (own.dtype, own.device) == (cells.dtype, cells.device):
                cells = torch.cat([cells, own])  # so that one read from the device gets both
            else:
                whole = own.item()
    read = cells.tolist()
    whole = read.pop() if len(read) > count else whole
    values = [int(value) if isinstance(value, bool) else value for value in read]
    together = None if whole is None else (whole,) * (count + 1)
    return make_size(x.batch, values, None, together)


@query(Tensor.item)
def item(x: Sequences) -> Any:
    return bool(_numbers(x)) if x.dtype == torch.bool else _numbers(x)


@query(Tensor.__bool__, torch.is_nonzero)
def truth(x: Sequences) -> bool:
    return bool(_numbers(x))


@query(Tensor.__int__)
def whole_number(x: Sequences) -> int:
    return int(_numbers(x))


@query(Tensor.__index__)
def index(x: Sequences) -> int:
    if x.dtype.is_floating_point or set(cell_counts(x.extents, x.batch.count)) != {1}:
        raise TypeError("only integer tensors of a single element can be converted to an index")
    return int(_numbers(x))


@query(Tensor.__float__)
def fraction(x: Sequences) -> float:
    return float(_numbers(x))


@query(Tensor.tolist)
def to_list(x: Sequences) -> Any:
    rows = x.rows()
    if len({row.shape for row in rows}) > 1:
        x.batch.diverge("it makes a list of a ragged tensor")
    if not x.extents:
        return item(x)
    x.batch.size_was_read |= x.batch_axis is not None
    x.batch.has_answered_unpadded |= list(rows[0].shape) != sizes_of(x.extents)

    def joined(values: Any) -> Any:
        if isinstance(values[0], list):
            return [joined(column) for column in zip(*values, strict=True)]
        if isinstance(values[0], bool):
            return bool(make_size(x.batch, list(map(int, values))))
        return make_size(x.batch, values)

    return joined([row.tolist() for row in rows])


@query(Tensor.__iter__)
def iterate(x: Sequences) -> Any:
    return iter(x.unbind(0))
