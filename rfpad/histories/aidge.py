"""Eclipse Aidge's CPU backend, 0.5 to 0.10."""

from behavior_versions import flag
from rfpad.core.layer import Layer
from rfpad.core.plan import Plan
from rfpad.histories import steady_ops
from rfpad.histories.base import Behavior
from rfpad.histories.dense import dense_plan


class AidgeBehavior(Behavior, history="aidge", versions=[f"0.{minor}" for minor in range(5, 11)]):
    """Eclipse Aidge's CPU backend."""

    steady_ops = steady_ops.AIDGE

    max_pool_ignore_pad: bool = flag(
        since="0.8",
        off="Padding is zeros, which can win a max.",
        on="Padding never wins a max.",
        why="Zeros that are not in the data hid negative values.",
    )
    avg_pool_count_option: bool = flag(
        since="0.8",
        off="Padding always counts in a mean.",
        on="Padding counts in a mean, unless count_include_pad is false.",
        why="A mean over real cells alone could not be asked for.",
    )
    onnx_avg_pool_ignore_pad: bool = flag(
        since="0.9",
        off="A mean read from ONNX counts padding, whatever its count_include_pad says.",
        on="A mean read from ONNX leaves padding out where count_include_pad is 0 or absent.",
        why="That is what the ONNX standard asks for.",
    )

    def plan(self, layer: Layer) -> Plan:
        if layer.op.endswith("max_pool"):
            zero_padding = not self.max_pool_ignore_pad
        else:
            zero_padding = not self.avg_pool_count_option or layer.count_include_pad is not False
        return dense_plan(self.history, layer, zero_padding=zero_padding)

    def imported(self, layer: Layer, origin: str) -> Layer:
        if origin != "onnx" or layer.op != "avg_pool":
            return layer
        counts = bool(layer.count_include_pad) or not self.onnx_avg_pool_ignore_pad
        return layer._replace(count_include_pad=counts)
