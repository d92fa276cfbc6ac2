"""ONNX Runtime's sessions. Each counts as one module, since only its outputs can be seen."""

import contextlib
import functools
import hashlib
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from onnxruntime.capi.onnxruntime_inference_collection import OrtValue, Session

from rfpad.measure.frameworks.base import (
    CapturedTensor,
    Framework,
    Interceptor,
    Weight,
    wrap_method,
)


class OnnxRuntime(Framework):
    packages = ("onnxruntime",)

    def __init__(self) -> None:
        self._digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def install(self, interceptor: Interceptor, undo: ExitStack) -> None:
        def on_run(
            original: Any, session: Any, /, output_names: Any, *args: Any, **kwargs: Any
        ) -> Any:
            names = list(output_names or (each.name for each in session.get_outputs()))
            feed = next((each for each in (*args, *kwargs.values()) if isinstance(each, dict)), {})

            def run() -> dict[str, Any]:
                return dict(
                    zip(names, original(session, output_names, *args, **kwargs), strict=True)
                )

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

    def is_module(self, candidate: object) -> bool:
        return issubclass(type(candidate), Session)

    def named_modules(self, model: Any) -> Iterable[tuple[str, Any]]:
        return [("", model)]

    def weights(self, model: Any) -> Iterable[Weight]:
        """The model's file stands for its weights."""
        if model not in self._digests:
            digest = hashlib.sha256(getattr(model, "_model_bytes", None) or b"")
            with contextlib.suppress(OSError, TypeError), open(model._model_path, "rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            self._digests[model] = digest.hexdigest()
        return [Weight("", "model file", self._digests[model], is_saved=False)]

    def read(self, candidate: Any) -> CapturedTensor | None:
        if not isinstance(candidate, OrtValue):
            return None
        array = candidate.numpy()
        return CapturedTensor(array, array.dtype.name)

    def argument_names(self, module: Any) -> tuple[str, ...]:
        return ()


FRAMEWORK = OnnxRuntime()
