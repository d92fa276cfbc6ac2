"""A model's other methods, such as `encode`, under `lengths` and `attach`.

Only running a method tells whether it passes the batch on to a layer. So it starts as it is. When
it reaches a layer, what it has done so far is undone, and it starts again with the lengths.
"""

import abc
import contextlib
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rfpad.core.patches import wrapped
from rfpad.core.stack import frames_from, self_of
from rfpad.torch.ragged import trees
from rfpad.torch.ragged.boundary.arguments import by_name, parameter_names
from rfpad.torch.ragged.boundary.options import Options
from rfpad.torch.ragged.boundary.samples import Call
from rfpad.torch.ragged.calls import patches
from rfpad.torch.ragged.calls.whole_call import WholeCall
from rfpad.torch.ragged.dispatch import loop, writes
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.methods import generating, own_hooks
from rfpad.torch.ragged.modes import OwnMode
from rfpad.torch.ragged.thread import INTERCEPTION, intercepting_modules
from rfpad.torch.ragged.values.batch import THREAD
from rfpad.torch.ragged.values.journal import Journal, SavedItems, containers_of, mutable_parts
from rfpad.torch.ragged.values.padding import LAYOUTS
from rfpad.torch.ragged.values.shapes import BatchAxis, has_padding, ragged_axes

Method = Callable[..., Any]

_LAYER_FUNCTIONS = (
    *("conv", "linear", "matmul", "__matmul__", "einsum", "embedding", "lstm", "gru", "rnn_"),
    *("batch_norm", "group_norm", "instance_norm", "layer_norm", "stft", "mm", "bmm", "addmm"),
)
"""How the names of the functions start that count as a layer if they get a weight of the model."""


class Scope(abc.ABC):
    """What `lengths` and `attach` give."""

    model: nn.Module
    options: Options
    one_by_one: dict[str, str]
    argument = ""
    """The name of the argument that brings the lengths, if one does."""
    required = True
    is_removed = False

    @abc.abstractmethod
    def run_inside(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Call the model, or a method of it, as a part of a model that is being followed."""

    @abc.abstractmethod
    def lengths_for(self, call: "MethodCall") -> NDArray[Any] | None:
        """The lengths of a call that has reached a layer. With `None`, it goes on as it is."""

    def run_whole(
        self, n: NDArray[Any], function: Method, arguments: Call, options: Options | None = None
    ) -> Any:
        """Give each sequence its result of the model's `forward`, or of another method."""
        whole = WholeCall([self], function, options or self.options, self.argument)
        result, self.one_by_one = whole.run(n, *arguments)
        return result

    def run_forward(self, n: NDArray[Any], forward: Method, arguments: Call) -> Any:
        run = functools.partial(self.run_whole, n)
        return own_hooks.run_forward(self.model, forward, arguments, run)

    def call_function(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a function of the model's class on the model."""
        method = function.__get__(self.model)
        if name == "__call__" and not parameter_names(function)[1:]:
            method = functools.partial(method)  # It takes `*args`, so `forward` names them.
            vars(method).update(__name__=name, __signature__=inspect.signature(self.model.forward))
        return self.call_method(name, method, args, kwargs)

    def call_method(self, name: str, method: Method, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a bound method of the model."""
        running = THREAD.run or THREAD.call
        is_helper = not is_public(self.model, name) and self in _STATE.entered
        if is_helper or (running and self in running.scopes):
            return method(*args, **kwargs)
        if (x := first_batch(method, args, kwargs)) is None:
            x = None if running else _first_array(method, args, kwargs)
        if x is None:
            return method(*args, **kwargs)
        if getattr(method, "__name__", None) != name:  # What trials find is kept by this name.
            method = functools.partial(method)
            vars(method)["__name__"] = name
        if running:
            return self.run_inside(method, *args, **kwargs)
        if name == "forward":
            reach_forward(self.model)
            raise LengthsError(
                "forward ran outside a call of the model, so it would read the padding. Call "
                "model(x), not model.forward(x)."
            )
        with self.entered():
            if name == "generate" and generating.is_from_transformers(self.model):
                with generating.checked(self.model, self.options, x, kwargs):
                    return method(*args, **kwargs)
            return MethodCall(self, name, method, x, (args, kwargs)).run()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """A block in which the model's private methods are mere steps of a call that has begun."""
        _STATE.entered.append(self)
        try:
            yield
        finally:
            _STATE.entered.pop()


def is_public(model: nn.Module, name: str) -> bool:
    """Whether a method is one that the model's class offers to its users."""
    return name == "__call__" or (
        not name.startswith("_") and inspect.isfunction(getattr(type(model), name, None))
    )


def first_batch(method: Method, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The first argument that could be a padded batch."""
    tensors = trees.tensors_in(list(by_name(method, args, kwargs).values()))
    return next((x for x in tensors if x.dim() > 1 and not isinstance(x, nn.Parameter)), None)


def _first_array(method: Method, args: Any, kwargs: dict[str, Any]) -> Any:
    given = by_name(method, args, kwargs).values()
    return next((x for x in given if isinstance(x, np.ndarray) and x.ndim > 1), None)


class _Restart(BaseException):
    """A call has reached a layer, and has lengths."""


class _Trains(BaseException):
    """A method has started a backward pass."""


class MethodCall:
    """One call of a method. `x` is its first argument that could be a padded batch."""

    def __init__(self, scope: Scope, name: str, method: Method, x: Tensor, arguments: Any) -> None:
        self.scope, self.name, self.method, self.x = scope, name, method, x
        self.args, self.kwargs = arguments
        self.options = scope.options
        self.calls_model = False
        """Whether the first layer that it reaches is the model itself."""
        self.is_innermost = True
        self.n: NDArray[Any] | None = None
        """Its lengths, once it has reached a layer."""
        self._journal = Journal()
        self._writes_with_gradient = False

    def run(self) -> Any:
        own = containers_of(self.scope.model, is_changing=True)
        for container in (*own, *mutable_parts((*self.args, *self.kwargs.values()))):
            self._journal.add(SavedItems(container))
        try:
            with _watching(self):
                result = self.method(*self.args, **self.kwargs)
        except (_Restart, Exception):
            if self.n is None:
                raise
        if self.n is None:  # or else it starts again, even if a bare `except` took the signal
            return result
        self._journal.undo_since(0)
        if self._writes_with_gradient:
            raise self.error("writes into an argument that needs a gradient. Work on a copy.")
        arguments = self.args, self.kwargs
        try:
            with _without_backward():
                return self.scope.run_whole(self.n, self.method, arguments, self.options)
        except _Trains:
            if not self.calls_model:
                raise self.error(
                    "calls backward(). Return the loss, and call it outside."
                ) from None
            # A training step: only the model's own call in it gets the lengths.
            return self.method(*self.args, **self.kwargs)

    def error(self, text: str) -> LengthsError:
        return LengthsError(f"{type(self.scope.model).__name__}.{self.name} {text}")

    @functools.cached_property
    def weights(self) -> dict[int, Tensor]:
        """By their ids, the model's tensors and those that the method has computed from them."""
        model = self.scope.model
        return {id(weight): weight for weight in (*model.parameters(), *model.buffers())}

    def needs_lengths(self) -> bool:
        given = by_name(self.method, self.args, self.kwargs).get(self.scope.argument)
        return self.scope.required or given is not None

    def is_on_result(self) -> bool:
        """Whether its input is a result of a scope, as `decode` gets one from `encode`."""
        return self.x in LAYOUTS

    def lengths_of_result(self) -> NDArray[Any] | None:
        """Such an input has lengths of its own, or no ragged axis."""
        layout = LAYOUTS.get(self.x)
        if layout is None or (n := layout.lengths()) is None:
            return None
        if layout.batch_axis != BatchAxis(0) or layout.is_packed:
            if not has_padding(layout.extents):
                return None
            raise self.error(
                "gets a result whose first axis is not the batch. Give its lengths to the "
                "submodule that takes it, or run both steps in one function of batch_map."
            )
        side = "left" if layout.left else "right"
        self.options = self.options._replace(axes=ragged_axes(layout.extents), side=side)
        return n.numpy()

    def before_write(self, tensor: Tensor) -> None:
        self._journal.save_tensor(tensor)
        if tensor.requires_grad and torch.is_grad_enabled():
            given = map(loop.memory_of, trees.tensors_in((self.args, self.kwargs)))
            self._writes_with_gradient |= loop.memory_of(tensor) in given


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.waiting: list[MethodCall] = []
        """The calls that have not reached a layer yet, outermost first."""
        self.is_watching = False
        self.entered: list[Scope] = []
        """The scopes whose `forward` or other method is running."""


_STATE = _ThreadState()


@contextlib.contextmanager
def _watching(call: MethodCall) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not _STATE.is_watching:
            stack.enter_context(patches.installed())
            stack.enter_context(_Watcher())
            stack.callback(setattr, _STATE, "is_watching", False)
            _STATE.is_watching = True
        if INTERCEPTION.interceptor is not _intercept:
            stack.enter_context(intercepting_modules(_intercept))
        _STATE.waiting.append(call)
        try:
            yield
        finally:
            if call in _STATE.waiting:
                _STATE.waiting.remove(call)


def _intercept(module: nn.Module, arguments: Any, proceed: Callable[[], Any]) -> Any:
    if _STATE.waiting and trees.tensors_in(arguments):
        _reach(lambda model: module in model.modules(), module)
    return proceed()


def reach_forward(model: nn.Module) -> None:
    """A method that calls `self.forward(x)` has reached its model."""
    _reach(lambda owner: owner is model, model)


def _reach(has_layer: Callable[[nn.Module], bool], module: nn.Module | None = None) -> None:
    """Start the outermost call again that has lengths. The others go on as they are."""
    calls = [call for call in _STATE.waiting if has_layer(call.scope.model)]
    _STATE.waiting = [call for call in _STATE.waiting if call not in calls]
    for call in calls:
        call.calls_model, call.is_innermost = module is call.scope.model, call is calls[-1]
        if isinstance(call.x, np.ndarray):
            if not call.calls_model and len(call.x) > 1 and call.needs_lengths():
                raise call.error("gets its batch as a NumPy array. Pass a tensor.")
            continue
        call.n = call.scope.lengths_for(call)
        if call.n is not None:
            raise _Restart


class _Watcher(OwnMode):
    """Sees writes, and layers that are run without a call of their module."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _STATE.waiting:
            return func(*args, **kwargs)
        given = trees.tensors_in((args, kwargs))
        weighted = [call for call in _STATE.waiting if any(id(x) in call.weights for x in given)]
        if getattr(func, "__name__", "").startswith(_LAYER_FUNCTIONS):
            _reach(lambda model: any(call.scope.model is model for call in weighted))
        data = [x for x in given if type(x) is Tensor]
        if any(x.dim() > 1 and x.is_floating_point() for x in data):
            for part in _running_modules():
                _reach(functools.partial(_has_submodule, part))
        for tensor in writes.targets_of(func, args, kwargs):
            for call in _STATE.waiting:
                call.before_write(tensor)
        result = func(*args, **kwargs)
        for call in weighted:
            call.weights.update((id(y), y) for y in trees.tensors_in(result))
        return result


def _running_modules() -> list[nn.Module]:
    """The modules whose methods are running inside the innermost method that is watched."""
    frames = frames_from(sys._getframe())
    inside = itertools.takewhile(lambda frame: frame.f_code is not MethodCall.run.__code__, frames)
    return [owner for owner in map(self_of, inside) if isinstance(owner, nn.Module)]


def _has_submodule(part: nn.Module, model: nn.Module) -> bool:
    return part is not model and part in model.modules()


_IS_IN_METHOD = ContextVar(__name__, default=False)


def _refusing_backward(original: Any) -> Any:
    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> None:
        if _IS_IN_METHOD.get():
            raise _Trains
        original(*args, **kwargs)

    return backward


@contextlib.contextmanager
def _without_backward() -> Iterator[None]:
    """Each sequence would run its own backward pass, and its own step of the optimizer."""
    token = _IS_IN_METHOD.set(True)
    try:
        with wrapped(torch.autograd, "backward", _refusing_backward):
            yield
    finally:
        _IS_IN_METHOD.reset(token)
