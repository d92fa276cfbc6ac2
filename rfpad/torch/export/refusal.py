"""Says why a model is refused, and where."""

import linecache
import os
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

import rfpad
import rfpad_torch
from behavior_versions.errors import printable
from rfpad.core.stack import columns_of

_LIBRARIES = tuple(
    os.path.dirname(package.__file__ or "") + os.sep for package in (rfpad, rfpad_torch)
)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_ADVICE = "Change that code, or run the model eagerly inside rfpad.torch.lengths."
NAME_THE_AXES = "If that axis has no lengths, name those that have with axes=."


class RefusedError(ValueError):
    """`with_lengths` cannot give each input of this model its result alone."""

    def __init__(self, message: str, *, axis_is_fixed: bool = False) -> None:
        super().__init__(message)
        self.axis_is_fixed = axis_is_fixed
        self.is_misfit = axis_is_fixed
        """Whether the model itself cannot take tensors of these shapes."""


class CannotFollowError(BaseException):
    """Stops a trace. It is no `Exception`, so that the model does not catch it."""

    def __init__(self, reason: str, advice: str = _ADVICE) -> None:
        super().__init__(reason, advice)


def refused(place: str, reason: str, advice: str = _ADVICE) -> RefusedError:
    message = f"with_lengths cannot follow {place}: {reason.rstrip('.')}. {advice}"
    return RefusedError(message, axis_is_fixed=advice == NAME_THE_AXES)


def named(name: str, module: nn.Module) -> str:
    return f"{f'module {name!r}' if name else 'the model'} ({type(module).__name__})"


class Step(NamedTuple):
    """One frame on the way to a call."""

    file: str
    line: int
    columns: tuple[int | None, ...]
    function: str
    module: int
    """The id of the module whose method this is, or 0."""


Site = tuple[Step, ...]


class Places:
    """Describes a place in a model by its module and its line."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = {id(module): (name, module) for name, module in model.named_modules()}

    def site(self, frames: Iterable[tuple[FrameType, int]]) -> Site:
        """`frames` has each frame of the model's call with its line number, innermost first."""
        steps = []
        for frame, line in frames:
            code = frame.f_code
            owner = id(frame.f_locals.get("self")) if code.co_varnames[:1] == ("self",) else 0
            owner = owner if owner in self._modules else 0
            if owner or not code.co_filename.startswith(_LIBRARIES):
                steps.append(Step(code.co_filename, line, columns_of(frame), code.co_name, owner))
        return tuple(steps)

    def __call__(self, frames: Iterable[tuple[FrameType, int]]) -> str:
        return self.of_site(self.site(frames))

    def of_site(self, site: Site) -> str:
        lines, owner = [], id(self._model)
        for step in site:
            lines.append(step)
            owner = step.module or owner
            if step.module and (step.function == "forward" or not step.file.startswith(_TORCH)):
                break
        place = named(*self._modules[owner])
        if lines:
            file, number, *_ = next((x for x in lines if not x[0].startswith(_TORCH)), lines[-1])
            code = linecache.getline(file, number).strip()
            place += f" at {file}:{number}" + (f", `{code}`" if code else "")
        return printable(place)
