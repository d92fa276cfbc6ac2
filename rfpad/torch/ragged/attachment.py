"""`attach`: each call of a model brings its own lengths."""

import difflib
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rfpad import given_lengths
from rfpad.core import patches
from rfpad.torch.ragged.boundary.arguments import by_name, parameter_names
from rfpad.torch.ragged.boundary.options import Names, Options, checked_options
from rfpad.torch.ragged.calls import nesting
from rfpad.torch.ragged.calls.model_call import is_observed
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.methods import calling, covering, generating, own_hooks
from rfpad.torch.ragged.methods.calling import MethodCall, Scope
from rfpad.torch.ragged.scope import checked_inside, checked_model
from rfpad.torch.ragged.values.batch import THREAD
from rfpad.torch.ragged.values.padding import Fill
from rfpad_torch import internals

Source = str | Callable[[tuple[Any, ...], dict[str, Any]], Any]

_CANNOT_COMPILE = (
    "an attached model cannot be exported, traced or compiled into one graph. Call remove() on "
    "what attach has returned, and use rfpad.torch.with_lengths(model, example), which gives a "
    "module that can."
)


class Attachment(Scope):
    """What `attach` gives. It takes the place of the model's `forward`.

    Pickled models name this class, and hold the attributes that `__init__` sets.

    Attributes:
        one_by_one: For the most recent call, the name of each module that ran once per sequence,
            or that has an op which did, with the reason. The model itself is `""`.
    """

    __name__ = "forward"

    def __init__(self, model: nn.Module, source: Source, options: Options, required: bool) -> None:
        self.model, self.source, self.keywords = model, source, options._asdict()
        self.required = required
        self.replaced = vars(model).pop("forward", None)
        self.is_removed = False
        self.one_by_one = {}
        self.key = _free_key(model)
        """The attribute of the model under which a wrapper of `forward` finds this object."""
        for name, method in covering.methods_in_attributes(model).items():
            vars(model)[name] = AttachedMethod(self, name, method)
        self._install()
        model.forward = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The model's own attributes are not there yet, and are added to those set here.
        vars(self).update(state, keywords=Options.stored(state["keywords"])._asdict())
        if "key" not in state:  # Release 0.2 has stored it.
            self.required, self.key = True, _free_key(self.model)
        self._install()

    def _install(self) -> None:
        attributes = vars(self.model)
        attributes[self.key] = self
        if not self.is_removed:
            for name in (*covering.methods_of(type(self.model)), internals.CALL_WITH_HOOKS):
                attributes.setdefault(name, AttachedMethod(self, name))
            covering.cover_own_call(type(self.model))
            patches.wrap_for_good(type(self.model), "__setstate__", _attaching_copies)
            attributes[internals.REPLICATE] = refuse_replica
            attributes["__prepare_scriptable__"] = refuse_script

    def remove(self) -> None:
        """Let the model run as it did before `attach`."""
        if not self.is_removed:
            self.is_removed = True
            self._take_out_of(self.model)

    def attach_to_copy(self, twin: nn.Module) -> None:
        """Take this object's place in a shallow copy of its model."""
        self._take_out_of(twin)
        vars(twin).pop(self.key, None)
        Attachment(twin, self.source, self.options, self.required)

    def _take_out_of(self, model: nn.Module) -> None:
        attributes = vars(model)
        for name, value in list(attributes.items()):
            if type(value) is AttachedMethod and value.replaced is not None:
                attributes[name] = value.replaced
            elif value is refuse_replica or value is refuse_script or type(value) is AttachedMethod:
                del attributes[name]
        if attributes.get("forward") is self:  # or else a wrapper still calls this object
            del attributes["forward"], attributes[self.key]
            if self.replaced is not None:
                attributes["forward"] = self.replaced

    @property
    def options(self) -> Options:  # type: ignore[override]
        return Options(**self.keywords)

    @property
    def argument(self) -> str:  # type: ignore[override]
        return self.source if isinstance(self.source, str) else ""

    @property
    def __wrapped__(self) -> Any:
        """The model's own `forward`. Libraries read its signature."""
        return self.replaced or type(self.model).forward.__get__(self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __code__(self) -> Any:
        return type(self.model).forward.__code__

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this and binds it anew, so in a copy it must find the copy's object."""
        key = self.key

        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return vars(model)[key](*args, **kwargs)

        signature = self.__signature__
        model = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [model, *signature.parameters.values()]
        vars(forward)["__signature__"] = signature.replace(parameters=parameters)
        forward.__name__ = key  # A bound method is pickled as the attribute of this name.
        return forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_removed:
            return self.__wrapped__(*args, **kwargs)
        return _uncompiled(self._forward, args, kwargs)

    def _forward(self, args: Any, kwargs: dict[str, Any]) -> Any:
        forward, running = self.__wrapped__, THREAD.run or THREAD.call
        if running and self in running.scopes:
            return forward(*args, **kwargs)
        if running:
            return self.run_inside(forward, *args, **kwargs)
        calling.reach_forward(self.model)
        if (n := self._lengths(forward, args, kwargs)) is None:
            self._check_unpadded("forward", forward, args, kwargs)
            self.one_by_one.clear()
            with self.entered():
                return forward(*args, **kwargs)
        return self.run_forward(n, forward, (args, kwargs))

    def call_function(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = functools.partial(Scope.call_function, self, name, function)
        return _uncompiled(call, args, kwargs)

    def run_inside(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def find(args: Any, kwargs: dict[str, Any]) -> NDArray[Any] | None:
            n = self._lengths(forward, args, kwargs)
            return n if n is None else checked_inside(n)

        return nesting.run_inside(self, forward, find, (args, kwargs), self.argument)

    def lengths_for(self, call: MethodCall) -> NDArray[Any] | None:
        # A function is written for the arguments of `forward`, and gets them there.
        if call.calls_model and not self.argument:
            return None
        try:
            n = self._lengths(call.method, call.args, call.kwargs)
        except LookupError as error:
            if call.is_innermost:
                raise call.error(
                    f"is given to the function of attach, which raises {error!r}. Let that "
                    "function handle the arguments of this method too, or name the argument."
                ) from error
            return None
        if n is not None and _is_mask_of_another(n, call.x) and (call.is_on_result() or n.all()):
            return call.lengths_of_result()  # `decode` gets the mask of what it is to return
        if n is None and call.is_on_result():
            return call.lengths_of_result()
        if n is None and call.is_innermost and not call.calls_model:
            self._check_unpadded(call.name, call.method, call.args, call.kwargs)
        return n

    def _lengths(self, method: Any, args: Any, kwargs: dict[str, Any]) -> NDArray[Any] | None:
        if isinstance(self.source, str):
            n = by_name(method, args, kwargs).get(self.source)
        else:
            n = self.source(args, kwargs)
        if type(n) is Tensor and n.is_floating_point() and n.dim() == 1:
            n = self._from_shares(n, calling.first_batch(method, args, kwargs))
        return None if n is None else nesting.read_lengths(n)

    def _from_shares(self, n: Tensor, x: Tensor | None) -> Any:
        """SpeechBrain gives each length as a share of the padded size."""
        shares, axes = np.array(n.tolist()), self.options.axes
        if x is None or not len(n) or not ((shares >= 0) & (shares <= 1)).all():
            return n
        if axes is None and x.dim() > 2:
            raise LengthsError(
                f"{self.argument or 'n'} holds shares of an axis of the input, of shape "
                f"{list(x.shape)}. Say which axis, as in attach(..., axes=1)."
            )
        axis = given_lengths.named_axes(1 if axes is None else axes, x.dim())[0]
        return np.rint(shares * x.shape[axis]).astype(np.int64)

    def _check_unpadded(self, name: str, method: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """A call with no lengths would silently read its padding."""
        x = calling.first_batch(method, args, kwargs) if self.required else None
        if x is None or len(x) < 2 or generating.UNPADDED_MODEL.get() is self.model:
            return
        given = [key for key, value in by_name(method, args, kwargs).items() if value is not None]
        if not self.argument:
            cause = "the function of attach has returned None. Let it return their lengths."
        elif _takes(method, self.argument):
            cause = f"no {self.argument}. It got {', '.join(given)}. Pass {self.argument} too, or "
            cause += "attach the model under the name of the argument that has the lengths."
        else:
            cause = (
                f"it has no argument {self.argument}. Call it inside rfpad.torch.lengths(model, "
            )
            cause += "n), or use rfpad.torch.batch_map."
        if self.argument == "attention_mask":
            cause += " A processor gives that mask if you pass return_attention_mask=True."
        raise LengthsError(
            f"{type(self.model).__name__}.{name} is attached, and got {len(x)} rows, but {cause} "
            "If such a batch has no padding, or the model needs its padding as Whisper does, "
            "attach with required=False."
        )


class AttachedMethod:
    """Takes the place of another method. Pickled models name this class."""

    replaced: Any = None
    """The method, if the model held it in an attribute of its own."""

    def __init__(self, attachment: Attachment, name: str, replaced: Any = None) -> None:
        self.attachment, self.__name__, self.replaced = attachment, name, replaced

    @property
    def __self__(self) -> nn.Module:
        return self.attachment.model

    @property
    def __func__(self) -> Any:
        return getattr(type(self.__self__), self.__name__)

    @property
    def __code__(self) -> Any:
        return self.__func__.__code__  # `torch.compile` asks for it.

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or self.__func__.__get__(self.__self__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.attachment.is_removed:
            return self.__wrapped__(*args, **kwargs)
        return _uncompiled(self._call, args, kwargs)

    def _call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        scope, method = self.attachment, self.__wrapped__
        if self.__name__ == internals.CALL_WITH_HOOKS:
            if not is_observed(scope.model):
                return method(*args, **kwargs)
            return own_hooks.call_model(scope.model, args, kwargs, _call_forward)
        result = scope.call_method(self.__name__, method, args, kwargs)
        if inspect.isgenerator(result) and scope.argument in by_name(method, args, kwargs):
            raise LengthsError(
                f"{type(scope.model).__name__}.{self.__name__} is a generator, so it runs when its "
                "lengths are gone. Call it on each sequence alone, without its lengths."
            )
        return result


def _call_forward(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return model.forward(*args, **kwargs)


def _attaching_copies(set_state: Any) -> Any:
    """`copy.copy` gives a new model the attributes of the old one, which would run the old one."""

    @functools.wraps(set_state)
    def set_state_and_attach(model: nn.Module, state: Any) -> None:
        set_state(model, state)
        for scope in [value for value in vars(model).values() if type(value) is Attachment]:
            # An attachment that is being unpickled may have no attributes yet.
            is_shared = vars(scope).get("model", model) is not model and not scope.is_removed
            if is_shared and vars(model).get(scope.key) is scope:
                scope.attach_to_copy(model)

    return set_state_and_attach


def refuse_replica() -> NoReturn:
    """A replica would share the attachment, and run the original's weights. Pickles name this."""
    raise LengthsError(
        "an attached model cannot be spread over devices by DataParallel. Start a process for "
        "each device, as torchrun does, and use DistributedDataParallel; or show the program one "
        "device only, with CUDA_VISIBLE_DEVICES=0."
    )


def refuse_script() -> NoReturn:
    """`torch.jit.script` calls this first. Pickles name it."""
    raise LengthsError(_CANNOT_COMPILE)


def _uncompiled(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`torch.compile` leaves this call out of its graph."""
    if torch.compiler.is_dynamo_compiling():
        return internals.call_outside_graph(function, args, kwargs, reason=_CANNOT_COMPILE)
    if torch.compiler.is_compiling() or internals.is_jit_tracing():
        raise LengthsError(_CANNOT_COMPILE)
    if internals.is_compiler_loaded() and not (THREAD.run or THREAD.call):
        function = torch.compiler.disable(function)
    return function(args, kwargs)


def _is_mask_of_another(n: NDArray[Any], x: Tensor) -> bool:
    """Whether `n` is a mask with a size that this tensor lacks. Lengths have few columns."""
    return n.ndim > 1 and n.max() <= 1 and any(size > 3 and size not in x.shape for size in n.shape)


def _free_key(model: nn.Module) -> str:
    keys = (f"_rfpad_attachment_{number}" for number in itertools.count())
    return next(key for key in keys if key not in vars(model))


def attach(
    model: nn.Module,
    source: Source,
    axes: given_lengths.Axes = None,
    side: Literal["right", "left"] = "right",
    fill: Fill | None = None,
    fallback: bool = True,
    *,
    required: bool = True,
    shared: Names = (),
    per_row: Names = (),
) -> Attachment:
    """Run each later call of a model, and of its methods, as if it were inside `lengths`.

    Use this where a library calls the model for you. The model can still be copied, pickled and
    wrapped in `DistributedDataParallel`.

    Args:
        model: Any module. For `generate`, attach the encoder.
        source: The name of the argument that holds the mask, the lengths, or the lengths as
            shares of the padded size. It may also be a function that gets the call's `args` and
            `kwargs`, and returns them or `None`.
        axes: As in `lengths`.
        side: As in `lengths`.
        fill: As in `lengths`.
        fallback: As in `lengths`.
        required: Whether a call with two or more rows must bring its lengths. With `False`, a
            call that brings none runs as it did before `attach`, and reads any padding it has.
        shared: As in `lengths`.
        per_row: As in `lengths`.

    Returns:
        The scope. Its `remove()` undoes this, and its `one_by_one` names the modules that ran once
        per sequence in the most recent call.

    Raises:
        ValueError: If no method of the model has an argument of that name.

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
    model, options = (
        checked_model(model),
        checked_options(axes, side, fill, fallback, shared, per_row),
    )
    if isinstance(source, str):
        _check_name(model, source)
    elif not callable(source):
        raise TypeError(
            f"source is a {type(source).__name__}. Pass the name of the argument that holds the "
            "mask or the lengths, or a function. For lengths that you have now, use lengths()."
        )
    if isinstance(earlier := covering.attachment_of(model), Attachment):
        earlier.remove()
    return Attachment(model, source, options, required)


def _takes(method: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(given.name == name or given.kind is given.VAR_KEYWORD for given in parameters)


def _check_name(model: nn.Module, name: str) -> None:
    every = ["forward", *covering.methods_of(type(model)), *covering.methods_in_attributes(model)]
    if any(name in inspect.signature(getattr(model, method)).parameters for method in every):
        return
    names = parameter_names.__wrapped__(model.forward)
    if difflib.get_close_matches(name, names, cutoff=0.85) or not _takes(model.forward, name):
        raise LengthsError(
            f"{type(model).__name__}.forward has no argument {name!r}, and neither has another "
            f"method. Name one of these: {', '.join(names)}."
        )
