"""A user's subclass of a stock layer, with our layer slipped in underneath it."""

import functools
import types
from typing import Any

import keras

from behavior_versions.errors import quote
from rfpad.keras import private
from rfpad.keras.layers.base import Versioned, serializable, stock_class
from rfpad.settings import SETTING

_COMPUTING = ("call", "convolution_op", "compute_mask", "compute_output_shape", private.MOMENTS)


def own_computation(layer: Any, attributes: set[str]) -> str | None:
    """A method that conversion would replace, if a subclass or the instance has its own."""
    stock = stock_class(type(layer))
    for name in _COMPUTING:
        inherited = getattr(type(layer), name, None) is getattr(stock, name, None)
        if name in attributes or not inherited:
            return name
    return None


@serializable
class ConvertedSubclass:
    """Stands for every converted subclass in a saved model, and makes it anew on loading."""

    _subclass: type
    _ours: type

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()  # type: ignore[misc]
        ours = {}
        if isinstance(self, Versioned):
            # The subclass's `__init__` need not take these, and may hard-code a padding.
            ours = {key: getattr(self, key) for key in ("padding", *self._more_arguments)}
            ours["behavior"] = str(self.behavior)
        own = super(self._ours, self).get_config()  # type: ignore[arg-type]
        return {
            **{key: value for key, value in config.items() if key in own or key not in ours},
            "rfpad": {
                "subclass": keras.saving.get_registered_name(self._subclass),
                "layer": keras.saving.get_registered_name(self._ours),
                "attributes": ours,
            },
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        record = config.pop("rfpad")
        subclass = keras.saving.get_registered_object(record["subclass"])
        subclass = subclass or getattr(cls, "_subclass", None)
        if subclass is None:
            raise TypeError(
                f"the class {quote(record['subclass'])} is unknown. Pass it in custom_objects, "
                "or register it with keras.saving.register_keras_serializable."
            )
        converted = underlaid(subclass, keras.saving.get_registered_object(record["layer"]))
        layer = super(ConvertedSubclass, converted).from_config(config)  # type: ignore[misc]
        for key, value in record["attributes"].items():
            if key == "behavior":
                layer._adopt(SETTING.resolve(value))
            else:
                setattr(layer, key, value)
        return layer


@functools.cache
def underlaid(subclass: type, ours: type) -> type:
    """The subclass, as if it had been derived from our layer. It keeps its name."""
    body = {"_subclass": subclass, "_ours": ours, "__module__": subclass.__module__}
    bases = (ConvertedSubclass, subclass, ours)
    converted = types.new_class(subclass.__name__, bases, exec_body=lambda ns: ns.update(body))
    # Save it under the stand-in's name, and leave that name to the stand-in.
    keras.saving.register_keras_serializable("rfpad", ConvertedSubclass.__name__)(converted)
    serializable(ConvertedSubclass)
    return converted
