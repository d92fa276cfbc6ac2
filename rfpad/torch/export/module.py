"""The module that `with_lengths` returns."""

import itertools
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import rfpad_torch
from rfpad import given_lengths
from rfpad.settings import SETTING
from rfpad.torch.export.arguments import Argument, Declared, Signature, ambiguity, readings
from rfpad.torch.export.graph import device_of_lengths
from rfpad.torch.export.isolation import restored
from rfpad.torch.export.outputs import Fill
from rfpad.torch.export.program import Program, build
from rfpad.torch.export.refusal import Places, RefusedError, refused
from rfpad.torch.export.watching import Opaque
from rfpad.torch.ragged.boundary.arguments import by_name
from rfpad_torch import internals
from rfpad_torch.arrays import upload

_MOST_PROGRAMS = 8
_MOST_READINGS = 256
_TRACING = threading.RLock()
"""A trace changes the model and some of torch's state for a while, so traces take turns."""
_KEEPS_CHANGING = (
    "with_lengths traces the model again at each call, which is slow, because a Python value that "
    "the model can reach keeps changing. Keep a step count or a schedule in a buffer, or give "
    "with_lengths a submodule that does not refer to it."
)
_BAD_LENGTHS = (
    "with_lengths: a length is below 1, above the padded size, or one that the model does not "
    "take. Call the module eagerly, with n on the CPU, to see which."
)


def wrap(
    model: nn.Module, example: Any, axes: int | Sequence[int] | None, fill: Fill, declared: Declared
) -> "WithLengths":
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    tensors = example if isinstance(example, tuple) and example else (example,)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"example holds a {type(tensor).__name__}. Give a batch as a tensor, or a tuple "
                "with a tensor for each argument. Fix other arguments in a module around the model."
            )
    x, more = tensors[0], dict([*by_name(model.forward, tensors, {}).items()][1:])
    if x.dim() < 2 or not x.numel():
        raise ValueError(
            f"example has the shape {list(x.shape)}. Give a batch that is not empty, with "
            "the batch on axis 0 and at least one more axis."
        )
    declared.check(list(more))

    def traced(axes: tuple[int, ...]) -> WithLengths:
        first = Argument.of_input(x.shape, axes)
        options = [readings(name, tensor.shape, first, declared) for name, tensor in more.items()]
        return _only_reading(options, lambda rest: WithLengths(model, tensors, axes, rest, fill))

    if axes is None:
        module = _find_axes(traced, x)
    else:
        module = traced(given_lengths.named_axes(axes, x.dim()))
    module.compare_with_model(tensors)
    return module


def _only_reading(
    options: list[list[Argument]], traced: Callable[[tuple[Argument, ...]], "WithLengths"]
) -> "WithLengths":
    """Trace each reading of the other arguments. The model must rule out all but one."""
    if math.prod(map(len, options)) > _MOST_READINGS:
        raise ValueError(
            "The example's arguments can be read in too many ways. Name them in shared=, per_row= "
            "and ragged=, or give an example whose batch and padded sizes no other axis has."
        )
    outcomes: dict[tuple[Argument, ...], WithLengths | RefusedError] = {}
    for reading in itertools.product(*options):
        try:
            outcomes[reading] = traced(reading)
        except RefusedError as error:
            outcomes[reading] = error
    possible = {key: x for key, x in outcomes.items() if not getattr(x, "is_misfit", False)}
    if len(possible) > 1 and any(isinstance(x, WithLengths) for x in possible.values()):
        raise ambiguity(*list(possible)[:2])
    outcome = next(iter((possible or outcomes).values()))
    if isinstance(outcome, RefusedError):
        raise outcome
    return outcome


def _find_axes(
    traced: Callable[[tuple[int, ...]], "WithLengths"], example: Tensor
) -> "WithLengths":
    """Try channels first, channels last, and then single axes, until the model fixes no size."""
    rank = example.dim()
    options = [tuple(range(2, rank)), tuple(range(1, rank - 1)), *((a,) for a in range(1, rank))]
    outcomes: list[WithLengths | RefusedError] = []
    fixed: list[WithLengths | RefusedError] = []
    for axes in dict.fromkeys(filter(None, options)):
        try:
            outcomes.append(traced(axes))
        except RefusedError as error:
            (fixed if error.axis_is_fixed else outcomes).append(error)
        if outcomes and rank != 3:
            break
    if len(outcomes) == 2 and any(isinstance(outcome, WithLengths) for outcome in outcomes):
        raise ValueError(
            f"The lengths may belong to axis 1 or axis 2 of the example, of shape "
            f"{list(example.shape)}. Say which, with axes=1 or axes=2."
        )
    outcome = (outcomes or fixed)[0]
    if isinstance(outcome, RefusedError):
        raise outcome
    return outcome


class _Programs(Opaque):
    """The programs for the latest states of a model. `torch.export` does not look inside."""

    misses = 0
    """How many calls in a row have needed a new trace."""

    def __init__(self) -> None:
        self.by_number: dict[int, Program] = {}
        self.states: dict[int, Any] = {}

    def find(self, state: Any) -> int | None:
        for number, program in reversed([*self.by_number.items()]):
            if self.states.get(number) == state and program.watch.holds():
                self.misses = 0
                return number
        return None

    def add(self, state: Any, program: Program) -> int:
        number = max(self.by_number, default=-1) + 1
        self.states[number], self.by_number[number] = state, program
        for table in (self.states, self.by_number):
            table.pop(number - _MOST_PROGRAMS, None)
        self.misses += 1
        if self.misses == _MOST_PROGRAMS:
            warnings.warn(_KEEPS_CHANGING, stacklevel=1)
        return number


class WithLengths(nn.Module):
    """Runs a traced graph on the model's own weights. It traces again if the model changes."""

    _more: tuple[Argument, ...] = ()
    _fill: Fill = None

    def __init__(
        self,
        model: nn.Module,
        example: Sequence[Tensor],
        axes: tuple[int, ...],
        more: tuple[Argument, ...],
        fill: Fill,
    ) -> None:
        super().__init__()
        self.model, self.axes, self.training = model, axes, model.training
        self._shape, self._more, self._fill = tuple(example[0].shape), more, fill
        self._programs = _Programs()
        self._program_number(*self._situation(example))

    def extra_repr(self) -> str:
        return f"axes={self.axes}"

    def forward(self, x: Tensor, n: Any, *more: Tensor) -> tuple[Any, Any]:
        """Return the model's output for the padded batch `x`, and its lengths."""
        self._check_shapes(x, more)
        n, tensors = self._lengths(x, n), (x, *more)
        number = self._program_number(*self._situation(tensors))
        program = self._programs.by_number[number]
        if torch.compiler.is_dynamo_compiling():
            # Asking for the behavior makes the compiler start again when that changes.
            if SETTING.current() != program.behavior:
                raise RuntimeError("The behavior changed while the model was being compiled.")
            self._guard(number)
        n = upload(self._checked(program, x, n), device_of_lengths(x.device))
        if program.own_gradient and torch.is_grad_enabled():
            reason = "it sets its own gradient, which the traced graph lacks"
            advice = "Call the module under torch.no_grad(), and train inside rfpad.torch.lengths."
            raise refused(program.own_gradient, reason, advice)
        if rfpad_torch.autocasts(x):  # The graph holds the casts already.
            with torch.autocast(x.device.type, enabled=False):
                y, lengths = program.run(None, self.model, program.constants, tensors, n)
        else:
            y, lengths = program.run(None, self.model, program.constants, tensors, n)
        if program.own_gradient:
            y = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in y]
        return internals.unflatten(y, program.structure), internals.unflatten(
            lengths, program.structure
        )

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _guard(self, number: int) -> bool:
        """Make the compiler start again when a value that the program was traced with changes."""
        internals.compile_again_unless(self._programs.by_number[number].watch.holds)
        return True

    def _check_shapes(self, x: Tensor, more: Sequence[Tensor]) -> None:
        expected = ["n" if axis in self.axes else size for axis, size in enumerate(self._shape)][1:]
        if x.dim() != len(self._shape) or any(
            size != "n" and size != x.shape[axis] for axis, size in enumerate(expected, 1)
        ):
            raise ValueError(
                f"x has the shape {list(x.shape)}, but the module was traced for "
                f"{['batch', *expected]}. To let another axis vary, name it in axes=."
            )
        if len(more) != len(self._more):
            names = ", ".join(["x", "n", *(argument.name for argument in self._more)])
            raise TypeError(
                f"Call the module as module({names}), or give with_lengths an example with a "
                "tensor for each of the model's arguments."
            )
        for argument, given in zip(self._more, more, strict=True):
            argument.check(given, x, self.axes)

    def _lengths(self, x: Tensor, n: Any) -> Tensor:
        """`n` as `[batch, ragged axes]`."""
        if not rfpad_torch.is_tracing() and not self._stay_on_device(n):
            n = given_lengths.on_known_axes(n, x.shape, self.axes)
        n = n if isinstance(n, Tensor) else torch.tensor(n, device="cpu")
        if n.is_floating_point() or n.is_complex() or n.dtype == torch.bool:
            raise ValueError(
                "n does not hold whole numbers. A compiled or exported module needs each input's "
                "length in cells, such as mask.sum(1)."
            )
        n = n.unsqueeze(1) if n.dim() == 1 else n
        if n.dim() != 2 or n.shape[0] != x.shape[0] or not 1 <= n.shape[1] <= len(self.axes):
            raise ValueError(
                f"n has the shape {list(n.shape)}. Give a row for each of the {x.shape[0]} inputs, "
                f"with a column for each of the axes {list(self.axes)}."
            )
        n = n.to(torch.int64)
        # As in `lengths`, the axes that n leaves out have no padding.
        rest = [n.new_full((x.shape[0], 1), x.shape[axis]) for axis in self.axes[n.shape[1] :]]
        return torch.cat([n, *rest], 1) if rest else n

    def _stay_on_device(self, n: Any) -> bool:
        """Whether these are lengths that their device can check, while the host goes on."""
        if not isinstance(n, Tensor) or n.device.type not in ("cuda", "meta"):
            return False
        is_table = n.dim() == 1 or (n.dim() == 2 and n.shape[1] <= len(self.axes))
        return is_table and n.dtype in (torch.int32, torch.int64)

    def _checked(self, program: Program, x: Tensor, n: Tensor) -> Tensor:
        """Make a call fail, also once it is exported, if the trace does not hold for `n`."""
        n = n if n.is_cpu else n.to(device_of_lengths(n.device))
        padded = torch.cat([n.new_full((1, 1), x.shape[axis]) for axis in self.axes], 1)
        rows = torch.cat([n, padded])
        holds = program.check(None, rows)
        if not rfpad_torch.is_tracing() and n.is_cpu:
            if not holds.all():
                row, condition = (~holds).T.nonzero()[0].tolist()
                what = f"Input {row} has the length" if row < len(n) else "x is padded to"
                raise ValueError(
                    f"{what} n = {rows[row].squeeze().tolist()}, but with_lengths needs "
                    f"{program.conditions[condition]}."
                )
            return n
        internals.assert_in_graph(holds.all(), _BAD_LENGTHS)
        if not rfpad_torch.is_tracing() or not internals.is_exporting():
            return n
        # ONNX has no assertion, but its runtime rejects an index that is out of range.
        faults = (~holds).sum().reshape(1)
        return n + n.new_zeros(1).index_select(0, faults)

    def _situation(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """What a compiler must watch, because it decides which graph is right."""
        is_cast = rfpad_torch.autocasts(tensors[0])
        autocast = torch.get_autocast_dtype(tensors[0].device.type) if is_cast else None
        return tuple(x.dtype for x in tensors), tuple(x.device for x in tensors), autocast

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _program_number(self, dtypes: Any, devices: Any, autocast: Any) -> int:
        """Find or make the program for the model as it is now. A compiler runs this for real."""
        state = dtypes, devices, autocast, SETTING.current(), torch.get_default_dtype()
        if (number := self._programs.find(state)) is not None:
            return number
        with _TRACING, internals.no_modes(), torch.inference_mode(False):
            if (number := self._programs.find(state)) is not None:  # Another thread was tracing.
                return number
            arguments = Argument.of_input(self._shape, self.axes), *self._more
            signature = Signature(arguments, dtypes, devices, self.axes, self._fill)
            kind = "cpu" if devices[0].type == "meta" else devices[0].type  # meta has no autocast
            with torch.autocast(kind, autocast, enabled=autocast is not None):
                return self._programs.add(state, build(self.model, signature))

    @torch.no_grad()
    def compare_with_model(self, example: Sequence[Tensor]) -> None:
        """Run the real model once, to catch one that does something else while it is traced."""
        if not self._programs.by_number[0].is_repeatable:
            return
        is_split = True, *(argument.is_per_row for argument in self._more)
        first = [x[:1] if split else x for x, split in zip(example, is_split, strict=True)]
        x, *more = map(Tensor.clone, first)
        found = self(x, [[x.shape[axis] for axis in self.axes]], *more)[0]
        with _TRACING, restored(self.model):
            expected = internals.flatten(self.model(*map(Tensor.clone, first)))[0]
        for ours, theirs in zip(internals.flatten(found)[0], expected, strict=False):
            if isinstance(ours, Tensor) and not _is_close(ours, theirs):
                reason = "its traced graph does not give the model's own result on the example"
                raise refused(Places(self.model)(()), reason)

    def __getstate__(self) -> dict[str, Any]:
        # Graphs cannot be pickled. A copy traces its own model at its first call.
        return {**vars(self), "_programs": _Programs()}


def _is_close(ours: Tensor, theirs: Any) -> bool:
    if not isinstance(theirs, Tensor) or ours.numel() != theirs.numel():
        return False
    if not ours.is_floating_point():
        return True  # Rounding can change an argmax.
    tolerance = (
        0.25 if ours.element_size() < 4 or torch.is_autocast_enabled(ours.device.type) else 0.01
    )
    ours, theirs = (
        tensor.flatten().cpu().double().nan_to_num(0, 0, 0) for tensor in (ours, theirs)
    )
    return bool((ours - theirs).norm() <= tolerance * theirs.norm() + 1e-3 * len(ours) ** 0.5)
