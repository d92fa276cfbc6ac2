"""Says why a model is refused, and where."""

import linecache
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from torch import nn

from behavior_versions.errors import printable
from rfpad.core.stack import columns_of, package_of, self_of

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
    is_in_torch: bool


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
            code, package, owner = frame.f_code, package_of(frame), id(self_of(frame))
            owner = owner if owner in self._modules else 0
            if owner or package not in ("rfpad", "rfpad_torch"):
                place = code.co_filename, line, columns_of(frame), code.co_name
                steps.append(Step(*place, owner, package == "torch"))
        return tuple(steps)

    def __call__(self, frames: Iterable[tuple[FrameType, int]]) -> str:
        return self.of_site(self.site(frames))

    def of_site(self, site: Site) -> str:
        lines, owner = [], id(self._model)
        for step in site:
            lines.append(step)
            owner = step.module or owner
            if step.module and (step.function == "forward" or not step.is_in_torch):
                break
        place = named(*self._modules[owner])
        if lines:
            file, number, *_ = next((step for step in lines if not step.is_in_torch), lines[-1])
            code = linecache.getline(file, number).strip()
            place += f" at {file}:{number}" + (f", `{code}`" if code else "")
        return printable(place)
