"""What the capture needs to know of a framework."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from rfpad.core.patches import wrapped

Array = NDArray[Any]

_LONGEST_OPTION = 100


class CapturedTensor(NamedTuple):
    """A tensor of any framework, as NumPy sees it. The array may share the tensor's memory."""

    array: Array
    dtype: str
    """The tensor's own type. The array of a bfloat16 tensor is float32."""
    mask: Array | None = None
    """True on real cells, if the tensor itself knows them. It broadcasts to the array."""
    revision: object = None
    """See `Framework.revision`."""
    is_tensor: bool = True
    """False for plain numbers and for text."""


class Weight(NamedTuple):
    module: str
    name: str
    tensor: Any
    is_saved: bool = True
    """False for what a checkpoint leaves out, such as a table that the model computes itself."""


class Interceptor(Protocol):
    """The capture, as a framework sees it."""

    @property
    def is_in_call(self) -> bool:
        """Whether a captured call encloses the running code."""

    def intercept(
        self, framework: "Framework", module: Any, run: Callable[[], Any], args: Any, kwargs: Any
    ) -> Any:
        """Call `run`, which calls the module with these arguments, and return its result."""

    def miss(self, reason: str) -> None:
        """Note that modules may be running unseen, unless a captured call encloses them."""


class Framework:
    """One framework's modules and tensors. Each subclass imports its framework."""

    has_masks = False
    """Whether its tensors can carry a mask."""
    is_channels_last = False
    """Whether its layers usually hold the channels on the last axis."""
    packages: tuple[str, ...] = ()
    """The packages that define the framework's own layers."""
    separator = "."

    def path(self, *names: str) -> str:
        """Join the names of a module and of something in it."""
        return self.separator.join(filter(None, names))

    def is_aside(self) -> bool:
        """Whether the running code is no real call, as when it builds a graph."""
        return False

    def random_state(self) -> str | None:
        """What tells this run's random numbers from another's, if the framework has its own."""
        return None

    def random_position(self) -> object:
        """Something that is unequal after random numbers were drawn, or may have been."""
        return object()

    def install(self, interceptor: Interceptor, undo: ExitStack) -> None:
        """Route every call of a module through the interceptor, until `undo` is closed."""
        raise NotImplementedError

    def is_module(self, candidate: object) -> bool:
        raise NotImplementedError

    def named_modules(self, model: Any) -> Iterable[tuple[str, Any]]:
        """The model, which is named `""`, and every module in it."""
        raise NotImplementedError

    def weights(self, model: Any) -> Iterable[Weight]:
        raise NotImplementedError

    def revision(self, tensor: Any) -> object:
        """A cheap key for this tensor and its present content, or None if there is none."""
        return None

    def read(self, candidate: Any) -> CapturedTensor | None:
        """The value of one of this framework's tensors, or None for any other object."""
        raise NotImplementedError

    def argument_names(self, module: Any) -> tuple[str, ...]:
        """The names of the module's positional arguments."""
        return positional_names(type(module).__call__)

    def options(self, module: Any) -> dict[str, str]:
        """The module's plain attributes, such as an epsilon or a padding mode.

        A text could be a secret, so only the options of the framework's own layers stay readable.
        """
        options = {}
        kind: type = type(module)
        for name, value in vars(module).items():
            if name[:1] == "_" or name == "name":
                continue
            parts = value if type(value) in (tuple, list) else (value,)
            kinds = set(map(type, parts))
            if tuple in kinds or list in kinds:  # such as a pair of paddings for each axis
                kinds = {kind for part in parts for kind in _kinds_in(part)}
            if kinds and kinds <= {bool, int, float, str}:
                text = repr(list(parts) if parts is value else value)[:_LONGEST_OPTION]
                is_own = str not in kinds or name in _own_options(kind, self.packages)
                options[name] = text if is_own else concealed(text)
        return options


def _kinds_in(value: Any) -> set[type]:
    return set(map(type, value)) if type(value) in (tuple, list) else {type(value)}


def concealed(text: str) -> str:
    """What stands for a text that could be a secret."""
    return f"<text#{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]}>"


@functools.lru_cache(maxsize=1024)
def _own_options(kind: type, packages: tuple[str, ...]) -> set[str]:
    return {
        name
        for base in kind.__mro__
        if base.__module__.partition(".")[0] in (*packages, "rfpad")
        for name in positional_names(vars(base).get("__init__"))
    }


@functools.lru_cache(maxsize=1024)
def positional_names(method: Any) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(method).parameters.values())[1:]
    except (TypeError, ValueError):
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def wrap_method(undo: ExitStack, owner: type, name: str, hook: Callable[..., Any]) -> None:
    """Send a method's calls to `hook(original, self, *args, **kwargs)` until `undo` is closed."""
    is_active = True

    def wrap(method: Any) -> Any:
        @functools.wraps(method)
        def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_active:
                return hook(method, self, *args, **kwargs)
            return method(self, *args, **kwargs)

        vars(wrapper)["autograph_info__"] = None  # tf.function then runs it without rewriting it.
        return wrapper

    def switch_off() -> None:
        nonlocal is_active
        is_active = False

    undo.enter_context(wrapped(owner, name, wrap, is_outermost=True))
    undo.callback(switch_off)
