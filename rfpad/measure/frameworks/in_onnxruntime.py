"""ONNX Runtime's sessions. With the `onnx` package, each node of one counts as a module."""

import contextlib
import functools
import hashlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import OrtValue, Session

from rfpad.measure.frameworks.base import (
    Array,
    CapturedTensor,
    Framework,
    Interceptor,
    Weight,
    wrap_method,
)

if TYPE_CHECKING:
    from rfpad.measure.frameworks.onnx_graph import Graph


@dataclass(eq=False)
class _Value:
    """A node's weight, input or output."""

    load: Callable[[], Array]
    was_read: bool = False


class OnnxRuntime(Framework):
    packages = ("onnxruntime",)

    def __init__(self) -> None:
        self._digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._graphs: weakref.WeakKeyDictionary[Any, Graph | None] = weakref.WeakKeyDictionary()

    def install(self, interceptor: Interceptor, undo: ExitStack) -> None:
        def on_run(
            original: Any, session: Any, /, output_names: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if getattr(session, "is_partial", False):
                return original(session, output_names, *args, **kwargs)
            names = list(output_names or (each.name for each in session.get_outputs()))
            feed = next((each for each in (*args, *kwargs.values()) if isinstance(each, dict)), {})

            def run() -> dict[str, Any]:
                outputs = original(session, output_names, *args, **kwargs)
                # The nodes only help to locate a change, so those that cannot run stay unseen.
                with contextlib.suppress(Exception):
                    self._show_nodes(interceptor, session, feed)
                return dict(zip(names, outputs, strict=True))

            outputs = interceptor.intercept(self, session, run, (), feed)
            return [outputs[name] for name in names]

        def on_bound_run(
            original: Any, session: Any, /, iobinding: Any, *args: Any, **kwargs: Any
        ) -> None:
            def run() -> Any:
                original(session, iobinding, *args, **kwargs)
                return iobinding.get_outputs()

            interceptor.intercept(self, session, run, (), {})

        def on_unseen_run(name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
            interceptor.miss(f"The outputs of a session's `{name}` cannot be seen. Use `run`.")
            return original(*args, **kwargs)

        wrap_method(undo, Session, "run", on_run)
        wrap_method(undo, Session, "run_with_ort_values", on_run)
        wrap_method(undo, Session, "run_with_iobinding", on_bound_run)
        for name in vars(Session).keys() & {"run_async", "run_with_ortvaluevector"}:
            wrap_method(undo, Session, name, functools.partial(on_unseen_run, name))

    def _graph(self, session: Any) -> "Graph | None":
        if session not in self._graphs:
            self._graphs[session] = None
            with contextlib.suppress(Exception):  # such as no onnx package, or a file in ORT format
                from rfpad.measure.frameworks.onnx_graph import Graph

                self._graphs[session] = Graph(session)
        return self._graphs[session]

    def _show_nodes(self, interceptor: Interceptor, session: Any, feed: dict[str, Any]) -> None:
        if (graph := self._graph(session)) is None:
            return
        arrays = {
            n: v.numpy() if isinstance(v, OrtValue) else np.asarray(v) for n, v in feed.items()
        }
        revisions: dict[str, _Value] = {}

        def value(name: str) -> _Value:
            return revisions.setdefault(name, _Value(lambda: arrays[name]))

        def run(index: int, inputs: list[_Value]) -> object:
            if inputs and not inputs[0].was_read:
                raise _NotWantedError
            graph.outputs_of(index, arrays)
            outputs = [value(name) for name in graph.nodes[index].outputs]
            return outputs if len(outputs) > 1 else outputs[0]

        for index, node in enumerate(graph.nodes):
            inputs = [value(name) for name in node.inputs]
            for given in inputs:
                given.was_read = False
            interceptor.intercept(self, node, functools.partial(run, index, inputs), inputs, {})

    def is_module(self, candidate: object) -> bool:
        return issubclass(type(candidate), Session)

    def named_modules(self, model: Any) -> Iterable[tuple[str, Any]]:
        graph = self._graph(model) if self.is_module(model) else None
        return [("", model), *((node.name, node) for node in (graph.nodes if graph else ()))]

    def weights(self, model: Any) -> Iterator[Weight]:
        """A session cannot change its weights, so none of them is a result."""
        for name, node in list(self.named_modules(model))[1:]:
            for role, load in node.weights.items():
                yield Weight(name, role, _Value(load), is_saved=False)
        if model not in self._digests:
            digest = hashlib.sha256(getattr(model, "_model_bytes", None) or b"")
            with contextlib.suppress(OSError, TypeError), open(model._model_path, "rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            self._digests[model] = digest.hexdigest()
        yield Weight("", "model file", self._digests[model], is_saved=False)

    def revision(self, tensor: Any) -> object:
        return tensor.load if isinstance(tensor, _Value) else None

    def read(self, candidate: Any) -> CapturedTensor | None:
        if isinstance(candidate, _Value):
            candidate.was_read = True
            array = candidate.load()
            return CapturedTensor(array, array.dtype.name, revision=candidate.load)
        if not isinstance(candidate, OrtValue):
            return None
        array = candidate.numpy()
        return CapturedTensor(array, array.dtype.name)

    def argument_names(self, module: Any) -> tuple[str, ...]:
        return ()

    def options(self, module: Any) -> dict[str, str]:
        return {} if self.is_module(module) else dict(module.options)


class _NotWantedError(Exception):
    """The listener no longer reads the nodes' values, so it is no use to compute them."""


FRAMEWORK = OnnxRuntime()
