"""The base class of the torch layers: how a layer gets its behavior, and how it runs."""

import warnings
from collections import OrderedDict
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

from torch import Tensor, nn
from torch.fx.proxy import Proxy, TraceError

import rfpad_torch
from rfpad import advice, engine
from rfpad.core.layer import ArgumentError, Layer, describe
from rfpad.core.plan import NotModelledError
from rfpad.engine.validation import ragged_rank
from rfpad.histories import Behavior
from rfpad.settings import SETTING, BehaviorLike
from rfpad.torch import distributed
from rfpad.torch.checkpoints import RECORD_KEY, BehaviorMismatchError, RecordedModule
from rfpad.torch.layers.native import NativeCall, native_call
from rfpad_torch import internals


class Recipe(NamedTuple):
    """What follows from a layer's arguments and behavior. It is worked out before any call."""

    layer: Layer
    native: NativeCall | None
    settled: bool
    """The newest version makes the same native call, so there is nothing to warn of."""


def prepare(layer: Layer, behavior: Behavior) -> Recipe:
    """Plan a layer, or raise `NotModelledError`."""
    native = native_call(layer, behavior.plan(layer))
    newest = behavior.at(behavior.versions[-1])
    return Recipe(layer, native, newest == behavior or native == _native_under(newest, layer))


def _native_under(behavior: Behavior, layer: Layer) -> NativeCall | None:
    try:
        return native_call(layer, behavior.plan(layer))
    except NotModelledError:
        return None


class _KeptByCopies:
    """A value that a copy keeps and a pickle drops. A stored behavior counts as a chosen one."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # torch.load accepts this class under `weights_only`


class VersionedLayer(RecordedModule):
    """The base of rfpad's torch layers. It comes before the torch.nn class among the bases."""

    _op: ClassVar[str]
    _rank: ClassVar[int]
    _arguments: ClassVar[tuple[str, ...]]
    """The attributes that say what the layer computes."""

    _behavior_given: bool
    """The behavior was chosen for this layer in particular, so no checkpoint may replace it."""
    _unpinned_site: tuple[str, int] | None
    """Where the layer was built, if no version was named anywhere."""
    _recipe: Recipe

    def _take_behavior(self, behavior: BehaviorLike | None) -> None:
        """Use the given behavior, or else the current one. `__init__` calls this last."""
        if behavior is not None:
            self._update(SETTING.resolve(behavior), given=True)
            return
        current, pinned = SETTING.choice()
        self._update(current, given=False)
        if not pinned:
            self._unpinned_site = advice.call_site()

    def _update(self, behavior: Behavior, *, given: bool) -> None:
        recipe = prepare(self._describe(), behavior)
        distributed.connect_layers()
        vars(self).update(
            behavior=behavior, _behavior_given=given, _unpinned_site=None, _recipe=recipe
        )

    def _describe(self, **changes: Any) -> Layer:
        return describe_module(self, type(self), **changes)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "behavior":
            self._forget_expected_record()
            self._update(SETTING.resolve(value), given=True)
        elif name == RECORD_KEY:
            self._load_record(value, name)
        elif name in self._arguments:
            value = frozen(value)
            if "_recipe" in vars(self):
                self._recipe = prepare(self._describe(**{name: value}), self.behavior)
            super().__setattr__(name, value)
        else:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, behavior={str(self.behavior)!r}".removeprefix(", ")

    def _run(
        self,
        x: Tensor,
        lengths: Any,
        recipe: Recipe,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Any:
        """Return the output, or with lengths the pair of the output and its lengths."""
        layer, native, settled = recipe
        is_plain = lengths is None and not engine.interceptors
        if is_plain and native is not None and native.fits(x.shape):
            if not settled:
                self._advise(layer, x, None)
            y = self._run_native(x, native, weight, bias)
            if y is not None:
                if engine.observers and not rfpad_torch.is_compiling():
                    self._tell_observers(layer, x, weight, bias, y)
                return y

        if escape := rfpad_torch.graph_escape():
            return escape(self._run, x, lengths, recipe, weight, bias)
        unbatched = x.dim() == layer.rank + 1 and lengths is None
        if not unbatched and x.dim() != layer.rank + 2:
            shape = "[batch, channels, *spatial]" + (" with lengths" if lengths is not None else "")
            raise ArgumentError(
                "input",
                f"has {x.dim()} axes, but {type(self).__name__} takes {layer.rank + 2}: {shape}.",
            )
        if lengths is not None and self._unpinned_site is not None:
            advice.refuse_to_ignore_lengths(layer, self.behavior)
        x = x.unsqueeze(0) if unbatched else x
        y, out_lengths = engine.run(layer, self.behavior, x, weight, bias, lengths)
        self._advise(layer, x, out_lengths)
        if lengths is not None:
            return y, out_lengths
        return y.squeeze(0) if unbatched else y

    def _tell_observers(self, layer: Layer, x: Tensor, weight: Any, bias: Any, y: Tensor) -> None:
        """Report a native call. Using the engine for that would change the rounding."""
        x, y = (x, y) if x.dim() == layer.rank + 2 else (x[None], y[None])
        for observer in engine.observers:
            observer(engine.Call(layer, self.behavior, x, weight, bias, None, False, y, None))

    def _run_native(
        self, x: Tensor, call: NativeCall, weight: Any, bias: Tensor | None
    ) -> Tensor | None:
        """Call torch's kernel, or return None if it cannot handle this input."""
        return None

    def _as_fx_node(self, x: Proxy, second: Any, **named: Any) -> Proxy:
        """Stay one node of an fx graph, as torch.nn's layers do."""
        tracer: Any = x.tracer
        path = tracer.path_of_module(self)
        # The tracer has stepped into this call, so the graph would run the hooks a second time.
        if not path or internals.has_forward_hooks(self):
            raise TraceError(
                "torch.fx cannot trace into an rfpad layer that has hooks or is the root. Put it "
                "inside a model, and make the tracer's is_leaf_module true for it."
            )
        arguments = (x,) if second is None else (x, second)
        named = {name: value for name, value in named.items() if value is not None}
        node: Proxy = tracer.create_proxy("call_module", path, arguments, named)
        return node

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            "torch.jit.script cannot compile rfpad's layers. Use torch.export or torch.jit.trace."
        )

    def _advise(self, layer: Layer, x: Tensor, lengths: Tensor | None) -> None:
        if self._unpinned_site is not None and not rfpad_torch.is_tracing():
            sizes = tuple(x.shape[-layer.rank :])
            ragged = 0 if lengths is None else ragged_rank(lengths.shape)
            advice.warn_if_unpinned(layer, self.behavior, sizes, ragged, self._unpinned_site)

    def _adopt(self, saved: Behavior, key: str) -> None:
        own = self.behavior
        if saved == own:
            self._unpinned_site = None
            return
        clash = f'{key}: the weights were saved under behavior "{saved}"'
        if self._behavior_given:
            raise BehaviorMismatchError(
                f'{clash}, but the layer was given "{own}". Give it behavior="{saved}"; to move '
                f'on purpose, call rfpad.torch.convert(model, "{own}") after loading.'
            )
        try:
            prepare(self._describe(), saved)
        except NotModelledError as error:
            raise BehaviorMismatchError(f"{clash}, which cannot run this layer: {error}") from None
        # `warnings.warn` would show this for the first model only, and point into torch.
        warnings.warn_explicit(
            f'{clash}, so the layer now has that in place of "{own}". '
            f'Build the model under "{saved}" to silence this.',
            advice.BehaviorWarning,
            *advice.call_site(),
        )
        self._update(saved, given=False)

    def __getstate__(self) -> dict[str, Any]:
        self._read_expected_record()
        # Pickles hold arguments and text only, so that later releases can plan in other ways.
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state = state | {"behavior": str(self.behavior)}
        del state["_recipe"]
        if self._unpinned_site is not None:
            state["_unpinned_site"] = _KeptByCopies(self._unpinned_site)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._update(SETTING.resolve(state["behavior"]), given=state["_behavior_given"])
        if isinstance(site := state["_unpinned_site"], _KeptByCopies):
            self._unpinned_site = site.value


def describe_module(module: nn.Module, kind: type[VersionedLayer], **changes: Any) -> Layer:
    """Describe the layer that a module's attributes define, with some of them changed."""
    values = {name: getattr(module, name) for name in kind._arguments} | changes
    for name, value in values.items():
        # torch spreads a lone number in a tuple over all axes, and takes () for no stride.
        if isinstance(value, (list, tuple)) and not any(
            isinstance(v, (list, tuple)) for v in value
        ):
            values[name] = value if len(value) > 1 else value[0] if value else None
    kernel = values.pop("kernel_size")
    return describe(kind._op, kind._rank, kernel=kernel, **values)


def frozen(value: Any) -> Any:
    """Turn lists into tuples, because a later change inside a list would go unnoticed."""
    return tuple(frozen(item) for item in value) if isinstance(value, (list, tuple)) else value
