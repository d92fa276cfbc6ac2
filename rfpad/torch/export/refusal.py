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
_ADVICE = "Change that code, or run the model eagerly inside rfpad.torch.lengths."
NAME_THE_AXES = "If that axis has no lengths, name those that have with axes=."


class RefusedError(ValueError):
    """`with_lengths` cannot give each input of this model its result alone."""

    def __init__(self, message: str, *, axis_is_fixed: bool = False) -> None:
        super().__init__(message)
        self.axis_is_fixed = axis_is_fixed


class CannotFollowError(BaseException):
    """Stops a trace. It is no `Exception`, so that the model does not catch it."""

    def __init__(self, reason: str, advice: str = _ADVICE) -> None:
        super().__init__(reason, advice)


def refused(place: str, reason: str, advice: str = _ADVICE) -> RefusedError:
    message = f"with_lengths cannot follow {place}: {reason.rstrip('.')}. {advice}"
    return RefusedError(message, axis_is_fixed=advice == NAME_THE_AXES)


def named(name: str, module: nn.Module) -> str:
    return f"{f'module {name!r}' if name else 'the model'} ({type(module).__name__})"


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
        place = named(self._names[id(module)], module)
        if lines:
            file, number, _ = next((x for x in lines if not x[0].startswith(_TORCH)), lines[-1])
            code = linecache.getline(file, number).strip()
            place += f" at {file}:{number}" + (f", `{code}`" if code else "")
        return printable(place)
