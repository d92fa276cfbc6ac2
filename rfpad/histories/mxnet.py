"""Apache MXNet, 1.0 to 1.9."""

from behavior_versions import flag
from rfpad.core.layer import Layer
from rfpad.core.plan import Plan
from rfpad.histories.base import Behavior
from rfpad.histories.dense import dense_plan


class MxnetBehavior(Behavior, history="mxnet", versions=[f"1.{minor}" for minor in range(10)]):
    """Apache MXNet on a CPU."""

    global_pool_ignore_pad: bool = flag(
        since="1.2",
        off="A global pool with padding p reads all but the last p cells of each axis, "
        "and its mean divides by the whole size.",
        on="A global pool reads the whole input.",
        why="The padding moved the pool's one window off the input's end.",
    )

    def plan(self, layer: Layer) -> Plan:
        return dense_plan(
            self.history,
            layer,
            zero_padding=layer.op.endswith("avg_pool") and layer.count_include_pad is not False,
            shifts_global_pool=not self.global_pool_ignore_pad,
        )
