"""Makes a saved or cloned model come back converted.

Keras saves a model's class by name, so a converted model gets a subclass of its own class, whose
name leads `load_model` back here.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, ClassVar

import keras

from rfpad.keras import private
from rfpad.keras.layers.base import serializable

_KEY = "rfpad_model"


@serializable
class ConvertedModel:
    """Stands for every converted model in a saved file."""

    restore: ClassVar[Callable[[Any, str], None]]
    """Converts what is still stock in a loaded model. `rfpad.keras.conversion` provides it."""
    _original: ClassVar[type]
    _rfpad_behavior: ClassVar[str]

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()  # type: ignore[misc]
        original = self._original
        record = {
            "module": "keras" if original is keras.Sequential else original.__module__,
            "class_name": original.__name__,
            "registered_name": keras.saving.get_registered_name(original),
            "behavior": self._rfpad_behavior,
        }
        # Inside a layer's entry, the record does not disturb `keras.Model.from_config`.
        holder = config["layers"][0] if self._has_layer_entries(config) else config
        holder[_KEY] = record
        return config

    @staticmethod
    def _has_layer_entries(config: dict[str, Any]) -> bool:
        entries = config.get("layers")
        return isinstance(entries, list) and bool(entries) and isinstance(entries[0], dict)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        if cls._has_layer_entries(config):
            config["layers"] = [dict(entry) for entry in config["layers"]]
            record = dict(config["layers"][0].pop(_KEY))
        else:
            record = dict(config.pop(_KEY))
        behavior = record.pop("behavior")
        known = keras.saving.custom_object_scope(custom_objects) if custom_objects else None
        with known or contextlib.nullcontext():
            if hasattr(cls, "_original"):
                model = cls._original.from_config(config)  # type: ignore[attr-defined]
            else:
                model = keras.saving.deserialize_keras_object(record | {"config": config})
        ConvertedModel.restore(model, behavior)
        return model

    def __reduce__(self) -> Any:
        # Keras pickles a method of the class, and this class has no name that pickle could find.
        reduced: Any = super().__reduce__()
        load, arguments = reduced
        return getattr(self._original, load.__name__), arguments

    def build_from_config(self, config: dict[str, Any]) -> None:
        super().build_from_config(config)  # type: ignore[misc]
        ConvertedModel.restore(self, self._rfpad_behavior)  # `build` may have made layers


def mark(model: Any, behavior: str) -> None:
    """Have a model saved and cloned as a converted one."""
    unmark(model)
    original: Any = type(model)
    object.__setattr__(model, "__class__", _converted_class(original, behavior))
    _follow_clones()


def unmark(model: Any) -> None:
    """Undo `mark`."""
    if isinstance(model, ConvertedModel):
        object.__setattr__(model, "__class__", model._original)


@functools.cache
def _follow_clones() -> None:
    """Keras builds the clone of a `Sequential` from its layers alone, whatever its class."""

    def convert_too(model: Any, clone: Any) -> None:
        if isinstance(model, ConvertedModel):
            ConvertedModel.restore(clone, model._rfpad_behavior)

    private.after_cloning(convert_too)
    for kind in keras.Model, keras.Sequential:
        kind.from_config = classmethod(_converting(kind.from_config.__func__))


def _converting(from_config: Any) -> Any:
    """`keras.Model.from_config(model.get_config())` never asks the model's own class."""

    @functools.wraps(from_config)
    def build(cls: Any, config: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        has_layers = ConvertedModel._has_layer_entries(config)
        record = config["layers"][0].get(_KEY) if has_layers else None
        model = from_config(cls, config, *args, **kwargs)
        if record is not None:
            ConvertedModel.restore(model, record["behavior"])
        return model

    return build


@functools.cache
def _converted_class(original: Any, behavior: str) -> type:
    def initialize(model: Any, *args: Any, **kwargs: Any) -> None:
        original.__init__(model, *args, **kwargs)
        ConvertedModel.restore(model, behavior)

    # Keras tells from this signature how to rebuild the model.
    vars(initialize)["__signature__"] = inspect.signature(original.__init__, follow_wrapped=False)
    body = {
        "_original": original,
        "_rfpad_behavior": behavior,
        "__init__": initialize,
        "__module__": original.__module__,
    }
    bases = (ConvertedModel, original)
    converted = types.new_class(original.__name__, bases, exec_body=lambda ns: ns.update(body))
    # Save it under the stand-in's name, and leave that name to the stand-in.
    keras.saving.register_keras_serializable("rfpad", ConvertedModel.__name__)(converted)
    serializable(ConvertedModel)
    return converted
