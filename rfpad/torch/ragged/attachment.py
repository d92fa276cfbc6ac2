"""`attach`: each call of a model brings its own lengths."""

import difflib
import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch import nn

from rfpad.torch.ragged.boundary import given_lengths
from rfpad.torch.ragged.boundary.arguments import by_name
from rfpad.torch.ragged.errors import LengthsError, refuse_to_compile
from rfpad.torch.ragged.running import nesting
from rfpad.torch.ragged.running.whole_call import Options, WholeCall
from rfpad.torch.ragged.scope import checked_model, checked_options
from rfpad.torch.ragged.values.batch import THREAD
from rfpad.torch.ragged.values.padding import Fill

Source = str | Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Attachment:
    """What `attach` gives. It takes the place of the model's `forward`.

    Pickled models name this class, and hold the attributes that `__init__` sets.

    Attributes:
        one_by_one: For the most recent call, the name of each module that ran once per sequence,
            or that has an op which did, with the reason. The model itself is `""`.
    """

    __name__ = "forward"

    def __init__(self, model: nn.Module, source: Source, options: Options) -> None:
        self.model, self.source, self.keywords = model, source, options._asdict()
        self.replaced = vars(model).get("forward")
        self.is_removed = False
        self.one_by_one: dict[str, str] = {}

    @property
    def options(self) -> Options:
        return Options(**self.keywords)

    @property
    def __wrapped__(self) -> Any:
        """The model's own `forward`. Libraries read its signature."""
        return self.replaced or type(self.model).forward.__get__(self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def remove(self) -> None:
        """Let the model run as it did before `attach`."""
        self.is_removed = True
        if vars(self.model).get("forward") is self:
            del self.model.forward
            if self.replaced is not None:
                self.model.forward = self.replaced

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and not self.is_removed:
            refuse_to_compile()
        forward, name = self.__wrapped__, self.source if isinstance(self.source, str) else ""
        running = THREAD.run or THREAD.call
        if self.is_removed or (running and self in running.scopes):
            return forward(*args, **kwargs)
        if running is not None:
            return nesting.run_inside(self, forward, self._lengths, (args, kwargs), name)
        if (n := self._lengths(args, kwargs)) is None:
            self.one_by_one.clear()
            return forward(*args, **kwargs)
        result, self.one_by_one = WholeCall([self], forward, self.options, name).run(
            n, args, kwargs
        )
        return result

    def _lengths(self, args: Any, kwargs: dict[str, Any]) -> NDArray[Any] | None:
        if isinstance(self.source, str):
            n = by_name(self.__wrapped__, args, kwargs).get(self.source)
        else:
            n = self.source(args, kwargs)
        return None if n is None else nesting.read_lengths(n)


def attach(
    model: nn.Module,
    source: Source,
    axes: given_lengths.Axes = None,
    side: Literal["right", "left"] = "right",
    fill: Fill = 0,
    fallback: bool = True,
) -> Attachment:
    """Run each later call of a model as if it were inside `lengths`.

    Use this where a library calls the model for you. A call that brings no lengths runs as it
    always did. The model can still be copied, pickled and wrapped in `DistributedDataParallel`.

    Args:
        model: Any module. For `generate`, attach the encoder.
        source: The name of the argument that holds the mask or the lengths. It may also be a
            function that gets the call's `args` and `kwargs`, and returns them or `None`.
        axes: As in `lengths`.
        side: As in `lengths`.
        fill: As in `lengths`.
        fallback: As in `lengths`.

    Returns:
        The scope. Its `remove()` undoes this, and its `one_by_one` names the modules that ran once
        per sequence in the most recent call.

    Raises:
        ValueError: If the model has no argument of that name.

    Example:
        >>> class Mean(torch.nn.Module):
        ...     def forward(self, x, n=None):
        ...         return x.mean(1)
        >>> model = Mean()
        >>> scope = rfpad.torch.attach(model, "n")
        >>> model(torch.tensor([[1.0, 2.0, 3.0], [4.0, 6.0, 0.0]]), n=[3, 2]).tolist()
        [2.0, 5.0]
        >>> scope.remove()
    """
    model, options = checked_model(model), checked_options(axes, side, fill, fallback)
    if isinstance(source, str):
        _check_name(model, source)
    elif not callable(source):
        raise TypeError(
            f"source is a {type(source).__name__}. Pass the name of the argument that holds the "
            "mask or the lengths, or a function. For lengths that you have now, use lengths()."
        )
    if isinstance(earlier := vars(model).get("forward"), Attachment):
        earlier.remove()
    attachment = Attachment(model, source, options)
    model.forward = attachment
    return attachment


def _check_name(model: nn.Module, name: str) -> None:
    parameters = inspect.signature(model.forward).parameters
    names = [each.name for each in parameters.values() if each.kind is not each.VAR_KEYWORD]
    is_typo = bool(difflib.get_close_matches(name, names, cutoff=0.85))
    if name not in names and (is_typo or len(names) == len(parameters)):
        raise LengthsError(
            f"{type(model).__name__}.forward has no argument {name!r}. Name one of these: "
            f"{', '.join(names)}."
        )
