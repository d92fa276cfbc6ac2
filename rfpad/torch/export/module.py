"""The module that `with_lengths` returns."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import rfpad_torch
from rfpad.core.settings import SETTING
from rfpad.torch.export.isolation import restored
from rfpad.torch.export.program import Program, build, settings_of
from rfpad.torch.export.refusal import Places, RefusedError, refused
from rfpad_torch import internals

_MOST_PROGRAMS = 8
_BAD_LENGTHS = (
    "with_lengths: a length is below 1, above the padded size, or one that the model does not "
    "take. Call the module eagerly to see which."
)


def wrap(model: nn.Module, example: Tensor, axes: int | Sequence[int] | None) -> "WithLengths":
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(example, Tensor):
        raise TypeError(f"example is a {type(example).__name__}. Give a batch as a tensor.")
    if example.dim() < 2 or not example.numel():
        raise ValueError(
            f"example has the shape {list(example.shape)}. Give a batch that is not empty, with "
            "the batch on axis 0 and at least one more axis."
        )
    module = (
        _find_axes(model, example)
        if axes is None
        else WithLengths(model, example, _named(axes, example.dim()))
    )
    module.compare_with_model(example[:1])
    return module


def _named(axes: int | Sequence[int], rank: int) -> tuple[int, ...]:
    named = [operator.index(each) for each in (axes if isinstance(axes, Sequence) else [axes])]
    found = tuple(each % rank for each in named if -rank < each < rank and each)
    if not named or len(named) != len(set(found)):
        raise ValueError(
            f"axes is {named}. Name each ragged axis once, from 1 to {rank - 1}: 0 is the batch."
        )
    return found


def _find_axes(model: nn.Module, example: Tensor) -> "WithLengths":
    """Try channels first, channels last, and then single axes, until the model fixes no size."""
    rank = example.dim()
    options = [tuple(range(2, rank)), tuple(range(1, rank - 1)), *((a,) for a in range(1, rank))]
    outcomes: list[WithLengths | RefusedError] = []
    fixed: list[WithLengths | RefusedError] = []
    for axes in dict.fromkeys(filter(None, options)):
        try:
            outcomes.append(WithLengths(model, example, axes))
        except RefusedError as error:
            (fixed if error.axis_is_fixed else outcomes).append(error)
        if outcomes and rank != 3:
            break
    if len(outcomes) == 2 and any(isinstance(each, WithLengths) for each in outcomes):
        raise ValueError(
            f"The lengths may belong to axis 1 or axis 2 of the example, of shape "
            f"{list(example.shape)}. Say which, with axes=1 or axes=2."
        )
    outcome = (outcomes or fixed)[0]
    if isinstance(outcome, RefusedError):
        raise outcome
    return outcome


class _Programs:
    """The programs for the latest states of a model. `torch.export` does not look inside."""

    def __init__(self) -> None:
        self.by_number: dict[int, Program] = {}
        self.states: dict[int, Any] = {}

    def add(self, state: Any, program: Program) -> int:
        number = max(self.by_number, default=-1) + 1
        self.by_number[number], self.states[number] = program, state
        for table in (self.states, self.by_number):
            table.pop(number - _MOST_PROGRAMS, None)
        return number


class WithLengths(nn.Module):
    """Runs a traced graph on the model's own weights. It traces again if the model changes."""

    def __init__(self, model: nn.Module, example: Tensor, axes: tuple[int, ...]) -> None:
        super().__init__()
        self.model, self.axes, self.training = model, axes, model.training
        self._shape = tuple(example.shape)
        self._programs = _Programs()
        self._program_number(*self._situation(example))

    def extra_repr(self) -> str:
        return f"axes={self.axes}"

    def forward(self, x: Tensor, n: Any) -> tuple[Any, Any]:
        """Return the model's output for the padded batch `x`, and its lengths."""
        n = self._lengths(x, n)
        number = self._program_number(*self._situation(x))
        program = self._programs.by_number[number]
        if torch.compiler.is_dynamo_compiling() and not self._has_settings_of(program):
            raise RuntimeError("The model changed while it was being compiled.")
        if torch.compiler.is_dynamo_compiling():
            self._guard(number)
        n = self._checked(program, x, n)
        if program.own_gradient and torch.is_grad_enabled():
            reason = "it sets its own gradient, which the traced graph lacks"
            advice = "Call the module under torch.no_grad(), and train inside rfpad.torch.lengths."
            raise refused(program.own_gradient, reason, advice)
        if torch.is_autocast_enabled(x.device.type):  # The graph holds the casts already.
            with torch.autocast(x.device.type, enabled=False):
                y, lengths = program.run(None, self.model, program.constants, x, n)
        else:
            y, lengths = program.run(None, self.model, program.constants, x, n)
        if program.own_gradient:
            y = [each.detach() if isinstance(each, Tensor) else each for each in y]
        return internals.unflatten(y, program.structure), internals.unflatten(
            lengths, program.structure
        )

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _guard(self, number: int) -> bool:
        """Make the compiler start again when a value that the program was traced with changes."""
        internals.compile_again_unless(self._programs.by_number[number].watch.holds)
        return True

    def _has_settings_of(self, program: Program) -> bool:
        """This is true. Asking makes a compiler start again when a setting changes."""
        for module, settings in zip(self.model.modules(), program.settings, strict=True):
            for name, value in settings:
                if getattr(module, name) != value:
                    return False
        return bool(SETTING.current() == program.behavior)

    def _lengths(self, x: Tensor, n: Any) -> Tensor:
        """`n` as `[batch, ragged axes]`, after a look at the shapes."""
        expected = ["n" if axis in self.axes else size for axis, size in enumerate(self._shape)][1:]
        if x.dim() != len(self._shape) or any(
            size != "n" and size != x.shape[axis] for axis, size in enumerate(expected, 1)
        ):
            raise ValueError(
                f"x has the shape {list(x.shape)}, but the module was traced for "
                f"{['batch', *expected]}. To let another axis vary, name it in axes=."
            )
        n = n if isinstance(n, Tensor) else torch.tensor(n)
        if n.is_floating_point() or n.is_complex() or n.dtype == torch.bool:
            raise ValueError(
                "n does not hold whole numbers. Give each input's length in cells, not a share or "
                "a mask."
            )
        n = n.unsqueeze(1) if n.dim() == 1 else n
        if n.dim() != 2 or n.shape[0] != x.shape[0] or not 1 <= n.shape[1] <= len(self.axes):
            raise ValueError(
                f"n has the shape {list(n.shape)}. Give a row for each of the {x.shape[0]} inputs, "
                f"with a column for each of the axes {list(self.axes)}."
            )
        n = n.to(x.device, torch.int64)
        # As in `lengths`, the axes that n leaves out have no padding.
        rest = [n.new_full((x.shape[0], 1), x.shape[axis]) for axis in self.axes[n.shape[1] :]]
        return torch.cat([n, *rest], 1) if rest else n

    def _checked(self, program: Program, x: Tensor, n: Tensor) -> Tensor:
        """Make a call fail, also once it is exported, if the trace does not hold for `n`."""
        padded = torch.cat([n.new_full((1, 1), x.shape[axis]) for axis in self.axes], 1)
        rows = torch.cat([n, padded])
        holds = program.check(None, rows)
        if not rfpad_torch.is_tracing():
            if not holds.all():
                row, condition = (~holds).T.nonzero()[0].tolist()
                what = f"Input {row} has the length" if row < len(n) else "x is padded to"
                raise ValueError(
                    f"{what} n = {rows[row].squeeze().tolist()}, but with_lengths needs "
                    f"{program.conditions[condition]}."
                )
            return n
        internals.assert_in_graph(holds.all(), _BAD_LENGTHS)
        if not internals.is_exporting():
            return n
        # ONNX has no assertion, but its runtime rejects an index that is out of range.
        faults = (~holds).sum().reshape(1)
        return n + n.new_zeros(1).index_select(0, faults)

    def _situation(self, x: Tensor) -> tuple[Any, ...]:
        """What a compiler must watch, because it decides which graph is right."""
        device = x.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        modes = tuple(module.training for module in self.model.modules())
        return x.dtype, x.device, autocast, modes

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _program_number(
        self, dtype: torch.dtype, device: torch.device, autocast: Any, modes: Any
    ) -> int:
        """Find or make the program for the model as it is now. A compiler runs this for real."""
        state = dtype, device, autocast, SETTING.current(), _state_of(self.model)
        for number, known in self._programs.states.items():
            if known == state and self._programs.by_number[number].watch.holds():
                return number
        with internals.no_modes(), torch.inference_mode(False):
            like = torch.empty((), dtype=dtype, device=device).expand(self._shape)
            with torch.autocast(device.type, autocast, enabled=autocast is not None):
                return self._programs.add(state, build(self.model, like, self.axes))

    @torch.no_grad()
    def compare_with_model(self, x: Tensor) -> None:
        """Run the real model once, to catch one that does something else while it is traced."""
        if not self._programs.by_number[0].is_repeatable:
            return
        found = self(x, [[x.shape[axis] for axis in self.axes]])[0]
        with restored(self.model):
            expected = internals.flatten(self.model(x.clone()))[0]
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
    ours, theirs = (each.flatten().double().nan_to_num(0, 0, 0) for each in (ours, theirs))
    return bool((ours - theirs).norm() <= tolerance * theirs.norm() + 1e-3 * len(ours) ** 0.5)


def _state_of(model: nn.Module) -> list[Any]:
    """All of a model that a trace depends on, other than the values in its tensors."""
    state: list[Any] = []
    for module in model.modules():
        state += id(module), type(module), internals.forward_hooks(module), settings_of(module)
        for name, value in internals.own_attributes(module).items():
            if isinstance(value, Tensor):
                state += name, value.shape, value.dtype, value.device
    return state
