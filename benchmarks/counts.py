"""Counts what a call asks of an accelerator. The counts depend on no machine."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rfpad_torch import internals

_NO_WORK = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty"}
_WAITS_FOR_VALUES = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in internals.leaves(value) if isinstance(leaf, Tensor)]


def _is_view(op: Any) -> bool:
    return bool(op.is_view) or torch.Tag.inplace_view in op.tags


class Counts(internals.DispatchMode):  # type: ignore[misc]
    """The ops that start a kernel, the copies to the device, and the reads from it."""

    kernels = uploads = reads = 0
    waiting_uploads = 0
    """The uploads that make the host wait for the device's earlier work."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        given, made = _tensors((args, kwargs)), _tensors(result)
        if all(tensor.is_cpu for tensor in given + made) or _is_view(op) or name in _NO_WORK:
            return result
        source = args[name == "copy_"] if name in ("_to_copy", "copy_") else None
        has_mask = name in _INDEXING and any(i.dtype == torch.bool for i in _tensors(args[1]))
        if name in _WAITS_FOR_VALUES or has_mask or (source is not None and result.is_cpu):
            self.reads += 1
        elif any(tensor.is_cpu and (tensor.dim() or tensor is source) for tensor in given):
            is_async = (kwargs or {}).get("non_blocking") or (name == "copy_" and any(args[2:]))
            self.uploads += 1
            self.waiting_uploads += not is_async
        else:
            self.kernels += bool(made)
        return result


class _Values(internals.DispatchMode):  # type: ignore[misc]
    """Keeps the values of each meta tensor on the host, and computes with them."""

    def __init__(self) -> None:
        super().__init__()
        self._memory: dict[int, tuple[Tensor, Tensor]] = {}

    def _on_host(self, x: Tensor) -> Tensor:
        if x.is_cpu:
            return x
        memory = self._memory[internals.storage_id(x)][1].untyped_storage()
        return torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())

    def _on_device(self, values: Tensor) -> Tensor:
        x = torch.empty_like(values, device="meta")
        self._memory[internals.storage_id(x)] = x.detach(), torch.empty_like(values).copy_(values)
        return x

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        given, device = _tensors((args, kwargs)), kwargs.get("device")
        is_on_device = not all(tensor.is_cpu for tensor in given)
        if types or _is_view(op) or not (is_on_device or str(device) == "meta"):
            return op(*args, **kwargs)
        is_mixed = is_on_device and any(tensor.is_cpu and tensor.dim() for tensor in given)
        if is_mixed and name != "copy_" and name not in _INDEXING:
            raise RuntimeError(f"{name}() got tensors of the host and of the device")
        own = internals.map_only(Tensor, self._on_host, (args, kwargs))
        result = op(*own[0], **own[1] | ({} if device is None else {"device": "cpu"}))
        if name.endswith("_"):
            return args[0]
        is_read = str(device) == "cpu"
        return result if is_read else internals.map_only(Tensor, self._on_device, result)


class _Numbers(TorchFunctionMode):
    """torch drops Python numbers that are meant for the meta device. This uploads them instead."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            device = kwargs.get("device") or getattr(args[0], "device", None)
            if str(device) == "meta" and not isinstance(args[-1], Tensor):
                return func(*args, **kwargs | {"device": "cpu"}).to(device)
        return func(*args, **kwargs)


@contextlib.contextmanager
def simulated_device() -> Iterator[None]:
    """A block in which the meta device holds values, so that it takes an accelerator's path."""
    autocasts = torch.is_autocast_enabled
    with (
        _Values(),
        _Numbers(),
        mock.patch.object(Tensor, "is_meta", property(lambda _: False)),
        mock.patch("torch.is_autocast_enabled", lambda *on: on != ("meta",) and autocasts(*on)),
    ):
        yield
