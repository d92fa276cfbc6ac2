"""A node together with what is known of its inputs, and with its attributes' values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from onnx import AttributeProto, NodeProto, helper

from behavior_versions.errors import ConfigError, quote
from rfpad.upgrade.readers.onnx.values import TensorFacts


class ResolvedNode(NamedTuple):
    name: str
    proto: NodeProto
    domain: str
    op: str
    opset: int
    inputs: tuple[TensorFacts | None, ...]
    """`None` is an optional input that is left out."""
    attributes: Mapping[str, AttributeProto]

    def given(self, index: int) -> TensorFacts | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int) -> TensorFacts:
        return self.given(index) or TensorFacts()

    def integer(self, name: str, default: int) -> int:
        return int(self._get(name, AttributeProto.INT, "a whole number", default))

    def integers(self, name: str) -> list[int]:
        return list(self._get(name, AttributeProto.INTS, "a list of whole numbers", ()))

    def number(self, name: str, default: float) -> float:
        return float(self._get(name, AttributeProto.FLOAT, "a float", default))

    def text(self, name: str, default: str) -> str:
        value: bytes = self._get(name, AttributeProto.STRING, "a string", b"")
        return value.decode(errors="replace") or default

    def error(self, attribute: str, problem: str) -> ConfigError:
        return ConfigError(f"node {quote(self.name)}: {attribute} {problem}")

    def _get(self, name: str, kind: int, in_words: str, default: object) -> Any:
        if name not in self.attributes:
            return default
        attribute = self.attributes[name]
        if attribute.type != kind:
            found = AttributeProto.AttributeType.Name(attribute.type)
            raise self.error(name, f"has the type {found}. Use {in_words}.")
        return helper.get_attribute_value(attribute)
