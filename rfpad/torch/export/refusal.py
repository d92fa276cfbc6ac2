"""Says why a model is refused, and where."""

import linecache
import os
from collections.abc import Iterable
from types import FrameType

import torch
from torch import nn

import rfpad
import rfpad_torch
from behavior_versions.errors import printable

_LIBRARIES = tuple(os.path.dirname(each.__file__ or "") + os.sep for each in (rfpad, rfpad_torch))
_TORCH = os.path.dirname(torch.__file__) + os.sep


class RefusedError(ValueError):
    """`with_lengths` cannot give each input of this model its result alone."""

    def __init__(self, message: str, *, axis_is_fixed: bool = False) -> None:
        super().__init__(message)
        self.axis_is_fixed = axis_is_fixed


class CannotFollowError(BaseException):
    """Stops a trace with a reason. It is no `Exception`, so that the model does not catch it."""


class FixedAxisError(CannotFollowError):
    """The model takes only some sizes on an axis that was to be ragged."""


def refused(place: str, reason: str, *, axis_is_fixed: bool = False) -> RefusedError:
    advice = (
        "Name the axes that have lengths with axes=."
        if axis_is_fixed
        else "Change that line, or run the model eagerly inside rfpad.torch.lengths."
    )
    message = f"with_lengths cannot follow {place}: {reason.rstrip('.')}. {advice}"
    return RefusedError(message, axis_is_fixed=axis_is_fixed)


class Places:
    """Describes a place in a model by its module and its line."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = {id(module): name for name, module in model.named_modules()}

    def __call__(self, frames: Iterable[tuple[FrameType, int]]) -> str:
        """`frames` has each frame of the model's call with its line number, innermost first."""
        lines = []
        module = self._model
        for frame, number in frames:
            file = frame.f_code.co_filename
            if not file.startswith(_LIBRARIES) or id(frame.f_locals.get("self")) in self._names:
                lines.append((file, number, frame.f_code.co_name))
            if id(owner := frame.f_locals.get("self")) in self._names:
                module = owner  # type: ignore[assignment]
                if frame.f_code.co_name == "forward" or not file.startswith(_TORCH):
                    break
        name = self._names[id(module)]
        place = f"{f'module {name!r}' if name else 'the model'} ({type(module).__name__})"
        if lines:
            file, number, _ = next((x for x in lines if not x[0].startswith(_TORCH)), lines[-1])
            code = linecache.getline(file, number).strip()
            place += f" at {file}:{number}" + (f", `{code}`" if code else "")
        return printable(place)
