"""`lengths`: the block in which a model gives each sequence its result alone."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch import nn

from rfpad import given_lengths
from rfpad.torch.layers import kinds
from rfpad.torch.ragged import hooks
from rfpad.torch.ragged.boundary.options import Names, Options, checked_options
from rfpad.torch.ragged.calls import nesting, patches
from rfpad.torch.ragged.dispatch.dispatcher import is_in_custom_function
from rfpad.torch.ragged.errors import LengthsError, refuse_to_compile
from rfpad.torch.ragged.mapping import batched
from rfpad.torch.ragged.methods import covering, own_hooks
from rfpad.torch.ragged.methods.calling import MethodCall, Scope
from rfpad.torch.ragged.values.batch import THREAD
from rfpad.torch.ragged.values.padding import Fill
from rfpad.torch.scopes import SCOPES, using
from rfpad_torch import internals


class LengthsScope(Scope):
    """What `lengths` gives.

    Attributes:
        one_by_one: For the most recent call, the name of each module that ran once per sequence,
            or that has an op which did, with the reason. The model itself is `""`.
    """

    def __init__(self, model: nn.Module, n: NDArray[Any], options: Options) -> None:
        self.model, self.n, self.options = model, n, options
        self.one_by_one = {}
        self._opened_in = THREAD.run
        self._wants_gradients = torch.is_grad_enabled()
        self._was_called = False
        self._outside_call: nn.Module | None = None

    def call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call the model. Its own hooks see the user's arguments, and the padded results."""
        self._start()
        return own_hooks.call_model(self.model, args, kwargs, self._forward)

    def covering_methods(self) -> contextlib.AbstractContextManager[None]:
        return covering.covered(self.model)

    def lengths_for(self, call: MethodCall) -> NDArray[Any] | None:
        self._start()
        return call.lengths_of_result() if call.is_on_result() else self.n

    def _start(self) -> None:
        self._was_called = True
        if is_in_custom_function() and self._wants_gradients and not THREAD.is_in_checkpoint:
            raise LengthsError(
                "the model is called inside a custom autograd Function, which may repeat it when "
                "the scope is gone. For activation checkpointing, use torch.utils.checkpoint."
            )

    def _forward(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.run_forward(self.n, model.forward, (args, kwargs))

    def run_inside(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._was_called, run, n = True, THREAD.run, self.n
        if run is not None and run is not self._opened_in:
            n = n[[run.row % len(n)] * run.copies]
        return nesting.run_inside(self, forward, lambda *_: checked_inside(n), (args, kwargs))

    @functools.cached_property
    def _names(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self.model.named_modules()}

    def check_outside_call(self, module: nn.Module) -> None:
        """A layer that is reached around the model's own call would silently read the padding."""
        if internals.compiled_original(module) is self.model:
            refuse_to_compile()
        if not internals.is_in_backward() and module in self._names:
            if isinstance(module, kinds.WINDOWS + kinds.NORMS):
                raise self._refusal(module)
            self._outside_call = module

    def check_was_called(self) -> None:
        if self._outside_call is not None and not self._was_called:
            raise self._refusal(self._outside_call)

    def _refusal(self, module: nn.Module) -> LengthsError:
        return LengthsError(
            f"{self._names[module]} ({type(module).__name__}) ran outside a call of the model, so "
            "its lengths cannot be told. Call model(x), not model.forward(x), or look up a "
            "method of the model inside the block and pass it the batch. To call a submodule, give "
            "that submodule to rfpad.torch.lengths."
        )


@contextlib.contextmanager
def lengths(
    model: nn.Module,
    n: Any,
    axes: given_lengths.Axes = None,
    side: Literal["right", "left"] = "right",
    fill: Fill | None = None,
    fallback: bool = True,
    *,
    shared: Names = (),
    per_row: Names = (),
) -> Iterator[LengthsScope]:
    """Give each sequence of a padded batch the result that it gets alone.

    In the block, `model(x, ...)` returns for each sequence what the model returns for that
    sequence in a batch of one, cropped to its length. So does each other method that passes the
    batch on to a layer, such as `encode`. A part of the model that cannot run on the whole batch
    runs once per sequence.

    Args:
        model: Any module. A scope on a submodule, inside the model's scope, gives that
            submodule's first input its own lengths.
        n: The lengths of the model's first input: `[batch]` for one ragged axis, or `[batch, k]`
            for k of them. It may also be a boolean mask that is `True` on real cells.
        axes: The ragged axes of that input. By default they are its first spatial axes.
        side: `"left"` if the padding is in front. The results are then padded in front too.
        fill: What the results hold past their lengths: a number, or a vector with a number for
            each feature. By default masks, and scores that the model has just masked, keep the
            stock model's values there, and all else holds 0.
        fallback: With `False`, a part that would run once per sequence raises instead.
        shared: The names of arguments that every sequence gets whole. Give them where rfpad asks.
        per_row: The names of arguments that have a row for each sequence, likewise.

    Yields:
        The scope. Its `one_by_one` names the modules that ran once per sequence, with the reasons.

    Raises:
        ValueError: If `n` does not fit the input, or if the results cannot be joined.

    Example:
        >>> model = torch.nn.AdaptiveAvgPool1d(1)
        >>> x = torch.tensor([[[1.0, 2.0, 3.0]], [[4.0, 6.0, 0.0]]])
        >>> with rfpad.torch.lengths(model, [3, 2]):
        ...     model(x).flatten().tolist()
        [2.0, 5.0]
    """
    model = checked_model(model)
    options = checked_options(axes, side, fill, fallback, shared, per_row)
    scope = LengthsScope(model, nesting.read_lengths(n), options)
    with patches.installed(), using((*SCOPES.get(), scope)):
        hooks.SCOPED_MODELS.append(model)
        try:
            yield scope
        finally:
            hooks.SCOPED_MODELS.remove(model)
    scope.check_was_called()


def checked_inside(n: NDArray[Any]) -> NDArray[Any]:
    """Lengths are for the rows of one call. The inputs of `batch_map` each have such a call."""
    if THREAD.run is None and isinstance(THREAD.call, batched.Call):
        THREAD.call.batch.diverge("it gives a model lengths of its own")
    return n


def checked_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return checked_model(model.module)
    kinds.refuse_hidden_layers(model, "the model")
    return model
