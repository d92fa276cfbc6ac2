"""What kind of layer a recorded call is, whatever its framework calls it."""

import ast
import functools
import re
from dataclasses import dataclass, field
from typing import Any

from behavior_versions.distance import epsilon
from rfpad.measure.snapshots.records import TensorRecord
from rfpad.measure.snapshots.storage import RecordedCall, Tensors
from rfpad.measure.wording import title

TORCH, KERAS, ONNX = "torch", "keras", "onnxruntime"
WINDOWED = ("conv", "conv_transpose", "max_pool", "avg_pool")

_FAMILIES = {
    "conv": r"(Parametrized|Depthwise)?Conv(\d[dD])?|Convolution\dD",
    "separable": r"SeparableConv\dD",
    "conv_transpose": r"(Parametrized)?Conv(Transpose(\dd)?|\dDTranspose)",
    "max_pool": r"MaxPool(\dd|ing\dD)?",
    "avg_pool": r"AvgPool\dd|AveragePool(ing\dD)?",
    "global_pool": r"Global\w+Pool\w*|Adaptive\w+Pool\w+|ReduceMean",
    "pad": r"Pad|(Zero|Constant|Reflection|Replication|Circular)Pad\dd|ZeroPadding\dD",
    "linear": r"Linear|Dense|Gemm|MatMul",
    "embedding": r"Embedding",
    "batch_norm": r"(Sync)?BatchNorm(\dd|alization)?",
    "norm": r"(Layer|Group|Instance|RMS)Norm(\dd|alization)?",
    "activation": r"(?i:(leaky|p)?relu6?|[gs]?elu|tanh|(hard)?sigmoid|silu|hardswish|hardtanh|mish"
    r"|softplus|softsign|(log)?softmax|clip|(gelu|silu)?activation)",
    "resize": r"Upsampl(e|ing\w+\dd)|UpSampling\dD|Resiz(e|ing)",
    "recurrent": r"LSTM|GRU|(Simple)?RNN|Bidirectional",
    "add": r"Add",
    "dropout": r"(Spatial)?Dropout(\d[dD])?",
    "view": r"Flatten|Unflatten|Reshape|Transpose|Permute|Squeeze|Unsqueeze|Identity|Cast",
}


@dataclass(eq=False)
class Layer:
    """A call with no calls inside it, and its place in the flow of data."""

    call: RecordedCall
    package: str
    sources: "list[Layer]" = field(default_factory=list)
    """The layers that made its inputs."""
    users: "list[Layer]" = field(default_factory=list)
    weight_makers: "list[Layer]" = field(default_factory=list)
    """The nodes that compute its weights from stored ones."""
    scale: "Layer | None" = None
    """For a norm of several nodes, the one that holds its gain."""
    implied: "dict[str, tuple[Layer, float]]" = field(default_factory=dict)
    """The options of such a norm that are another node's constant."""

    @property
    def framework(self) -> str:
        return framework_of(self.package)

    @property
    def kind(self) -> str:
        return self.call.record.kind

    @property
    def title(self) -> str:
        return title(self.call.record.name, self.kind)

    @functools.cached_property
    def inputs(self) -> list[TensorRecord]:
        return floats(self.call.inputs)

    @functools.cached_property
    def outputs(self) -> list[TensorRecord]:
        return floats(self.call.outputs)

    @functools.cached_property
    def family(self) -> str:
        """Such as `"conv"`. A layer of an unknown kind is its own family."""
        family = _family_of(self.kind)
        if family == "dropout":
            is_idle = [t.whole.digest for t in self.inputs] == [
                t.whole.digest for t in self.outputs
            ]
            return "view" if is_idle else family
        if self.framework == ONNX and self.kind == "Gather" and self.call.weights:
            return "embedding"
        if self.framework == TORCH and self.kind == "Conv1D":  # that of transformers
            return self.kind
        return "bias" if family == "add" and self.call.weights else family

    @functools.cached_property
    def is_channels_last(self) -> bool | None:
        """None for a layer that does not say where its channels are."""
        if self.family in ("linear", "embedding", "recurrent"):
            return True
        if self.framework == KERAS and (layout := self.option("data_format")):
            return bool(layout == "channels_last")
        if self.framework == KERAS:
            return self.option("axis") != 1 if self.family == "batch_norm" else None
        is_spatial = self.framework == TORCH and self.family in ("resize", "pad")
        return False if is_spatial or self.family in (*WINDOWED, "batch_norm") else None

    @property
    def has_activation(self) -> bool:
        """Whether it ends with an activation of its own, as a Keras conv may."""
        is_at_end = self.family not in ("activation", "recurrent")
        return is_at_end and self.option("activation", "linear") != "linear"

    def option(self, name: str, default: Any = None) -> Any:
        """The value of a recorded option. One that is concealed or cut short counts as missing."""
        if name in self.implied:
            return self.implied[name][1]
        try:
            return ast.literal_eval(self.call.record.options[name])
        except (KeyError, ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return default

    def next(self, *families: str) -> "Layer | None":
        """The only layer that uses its output, past any views, if that is of such a family."""
        layer = self
        while len(layer.users) == 1:
            layer = layer.users[0]
            if layer.family != "view":
                return layer if layer.family in families else None
        return None


@dataclass(eq=False)
class Stage:
    """A layer, with the steps around it that another framework may count as part of it."""

    core: Layer
    pad: Layer | None = None
    bias: Layer | None = None
    norm: Layer | None = None
    activation: Layer | None = None

    @classmethod
    def starting_at(cls, layer: Layer) -> "Stage":
        padded = "conv", "separable", "max_pool", "avg_pool"
        core = layer.next(*padded) if layer.family == "pad" else None
        stage = cls(core, layer) if core else cls(layer)
        if stage.core.family in ("conv", "conv_transpose", "linear"):
            stage.bias = stage.core.next("bias")
            stage.norm = stage.ends[-1].next("batch_norm")
            stage.activation = stage.ends[-1].next("activation")
        elif layer.scale:
            stage.bias = layer.scale.next("bias")
        return stage

    @classmethod
    def around(cls, layer: Layer) -> "Stage":
        is_tail = layer.family == "bias" and len(layer.sources) == 1
        return cls.starting_at(layer.sources[0] if is_tail else layer)

    @property
    def ends(self) -> list[Layer]:
        """The layers at whose output the other side's layer may end."""
        steps = self.core, self.core.scale, self.bias, self.norm, self.activation
        return [layer for layer in steps if layer]


def framework_of(package: str) -> str:
    return KERAS if package == "tf_keras" else package


def floats(tensors: Tensors) -> list[TensorRecord]:
    return [t for t in tensors.values() if t and epsilon(t.dtype) and t.whole.sample.size]


@functools.lru_cache(maxsize=1024)
def _family_of(kind: str) -> str:
    return next((name for name, kinds in _FAMILIES.items() if re.fullmatch(kinds, kind)), kind)
