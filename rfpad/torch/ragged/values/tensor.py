"""The tensor that a model works on inside `lengths`. It looks like one sequence alone."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from rfpad.torch.ragged.values.batch import SequenceBatch, is_followed
from rfpad.torch.ragged.values.roles import Role
from rfpad.torch.ragged.values.shapes import (
    BatchAxis,
    Ragged,
    Shape,
    lengths_along,
    padded_sizes,
    ragged_axes,
    shape_alone,
    size_of,
    sizes_of,
)
from rfpad.torch.ragged.values.sizes import batch_size, make_size
from rfpad.torch.ragged.values.storage import Apart, Padded, Storage
from rfpad_torch import internals


class Aliases:
    """The tensors that would share memory, or might, if the sequence ran alone."""

    __slots__ = ("born", "writes")

    def __init__(self, born: int) -> None:
        self.born = born
        """When the memory was made, or -1 if it belongs to a plain tensor such as a weight."""
        self.writes = 0


class View(NamedTuple):
    """How a tensor is made from the one whose memory it would certainly share."""

    parent: "Sequences"
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def make(self, parent: "Sequences") -> "Sequences":
        return Sequences.dispatch(self.func, (parent, *self.args), self.kwargs)  # type: ignore[no-any-return]


class Sequences(Tensor):
    """One tensor for each sequence of a batch.

    It has no memory of its own that torch could read by mistake. Every torch function on it goes
    through `dispatch`, and gives what it would give for each sequence alone.
    """

    dispatch: ClassVar[Callable[..., Any]]

    batch: SequenceBatch
    extents: Shape
    batch_axis: BatchAxis | None
    """`None` if it does not come from the input's cells, or if it combines the sequences."""
    held: Storage
    """An in-place op replaces it, and writes into it only while it `is_fresh`."""
    is_fresh: bool = False
    """Whether a layer has just made its storage, and nothing has read that since."""
    aliases: Aliases
    writes_seen: int
    view_of: View | None = None
    combine: Callable[[], Any] | None = None
    """For a loss or a score, computes its value over the whole batch."""
    is_cellwise: bool = False
    """Whether it comes from another argument, by ops that kept its cells apart."""
    role: Role = Role.PLAIN
    _sizes: torch.Size | None = None
    _dtype: torch.dtype
    _device: torch.device

    @staticmethod
    def make(
        batch: SequenceBatch, held: Storage, extents: Shape, batch_axis: BatchAxis | None
    ) -> "Sequences":
        like = held.tensor
        if like.requires_grad and not torch.is_grad_enabled():
            held = held.map(Tensor.detach)  # a rule may hand on its operand's storage
        dtype, device = like.dtype, like.device
        self: Sequences = internals.make_wrapper_subclass(
            Sequences,
            padded_sizes(extents),
            dtype=dtype,
            device=device,
            dispatch_sizes_strides_policy="sizes",
        )
        self.__dict__.update(
            batch=batch,
            held=held,
            extents=extents,
            batch_axis=batch_axis,
            aliases=Aliases(batch.journal.clock),
            writes_seen=0,
            _dtype=dtype,
            _device=device,
        )
        return self

    def current(self) -> Storage:
        """The storage, with the writes that were made through other views of it."""
        self.is_fresh = False
        if self.writes_seen != self.aliases.writes and self.batch.is_live:
            if self.view_of is None:
                self.batch.diverge("it writes in place into a tensor that may share its memory")
            fresh = self.view_of.make(self.view_of.parent)
            self.held, self.role = fresh.held, fresh.role
            self.writes_seen = self.aliases.writes
        return self.held

    def share_memory(self, parent: "Sequences", call: tuple[Any, Any, Any] | None) -> None:
        """Note that this may be a view of `parent`. It certainly is if `call` says how."""
        self.aliases, self.writes_seen = parent.aliases, parent.aliases.writes
        if call is not None:
            self.view_of = View(parent, *call)

    def frozen(self) -> "Sequences":
        """A copy that later writes do not reach."""
        other = Sequences.make(self.batch, self.current(), self.extents, self.batch_axis)
        other.held, other.combine, other.is_cellwise = self.held, self.combine, self.is_cellwise
        other.role = self.role
        return other

    def padded(self, *, may_share: bool = False) -> Tensor:
        """`[sequences, *shape]`. With `may_share`, the first axis is 1 if all hold the same."""
        count, held = self.batch.count, self.current()
        tensor = held.tensor if type(held) is Padded else held.padded(self.extents, count)
        if may_share or tensor.shape[0] == count:
            return tensor
        return tensor.expand(count, *tensor.shape[1:])

    def as_padded(self) -> Tensor:
        """For tools that observe a model: the tensor that a hook would see."""
        return self.batch.show(self)

    def rows(self) -> Sequence[Tensor]:
        return self.current().rows(self.extents, self.batch.count)

    def row(self, row: int) -> Tensor:
        held = self.current()
        if type(held) is not Padded:
            return self.rows()[row]
        own = held.tensor[row % len(held.tensor)]
        return own[tuple(map(slice, shape_alone(self.extents, row)))]

    def packed(self) -> Tensor:
        return self.current().packed(self.extents, self.batch.count)

    @property
    def needs_gradient(self) -> bool:
        if type(self.held) is Apart:
            return any(tensor.requires_grad for tensor in self.held.tensors)
        return self.held.tensor.requires_grad

    def sizes(self) -> torch.Size:
        """The shape as the model sees it."""
        if self._sizes is None:
            batch, key = self.batch, (self.extents, self.batch_axis)
            if (sizes := batch.tables.get(key)) is None:
                sizes = batch.tables[key] = torch.Size(self._sizes_alone())
            if self.combine is not None and self.extents and not hasattr(self.combine, "by_size"):
                sizes = torch.Size(self._sizes_when_combined(list(sizes)))
            self._sizes = sizes
        return self._sizes

    def _sizes_alone(self) -> list[Any]:
        batch = self.batch
        sizes = [
            make_size(batch, extent.lengths, extent.size) if isinstance(extent, Ragged) else extent
            for extent in self.extents
        ]
        if self.batch_axis is not None and (axis := self.batch_axis.axis) >= 0:
            own = sizes[axis]
            sizes[axis] = batch_size(batch, own) if type(own) is int else batch_size(batch) * own
        return sizes

    def _sizes_when_combined(self, sizes: list[Any]) -> list[Any]:
        """Scores that compare the sequences have the batch's size on axes that are 1 alone."""
        assert self.combine is not None
        batch, whole = self.batch, [math.nan if type(e) is Ragged else e for e in self.extents]
        with contextlib.suppress(Exception):
            whole = list(self.combine().shape)[-len(sizes) :]
        for axis, (extent, total) in enumerate(zip(self.extents, whole, strict=False)):
            if type(extent) is Ragged or total != extent:
                values, together = lengths_along(extent, batch.count), (total,) * (batch.count + 1)
                is_ragged = type(extent) is Ragged
                sizes[axis] = make_size(
                    batch, values, size_of(extent), together, is_ragged=is_ragged
                )
        return sizes

    # Models ask for these all the time, so they skip torch's dispatch.

    @property
    def shape(self) -> Any:  # type: ignore[override]
        if is_followed(self.batch):
            return self.sizes()
        return Sequences.dispatch(Tensor.size, (self,), {})

    @property
    def dtype(self) -> Any:  # type: ignore[override]
        return self._dtype

    @property
    def device(self) -> Any:  # type: ignore[override]
        return self._device

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Sequences.dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Only C++ code gets here. It may ask for a shape that is the same for all sequences."""
        self = next(leaf for leaf in internals.leaves((args, kwargs)) if type(leaf) is cls)
        name = func.overloadpacket.__name__.removeprefix("sym_")
        if name == "dim":
            return len(self.extents)
        if name == "numel" and not ragged_axes(self.extents):
            return torch.Size(sizes_of(self.extents)).numel()
        if name == "size" and len(args) == 1 and not ragged_axes(self.extents):
            return self.extents
        return self.batch.diverge(
            "it hands a tensor to TorchScript or C++ code, which rfpad cannot see"
        )
