"""Apache MXNet, 1.0 to 1.9."""

from typing import Self

from behavior_versions import flag
from rfpad.core.axes import may_have_empty_window
from rfpad.core.layer import Layer
from rfpad.core.plan import NotModelledError, Plan
from rfpad.histories import steady_ops
from rfpad.histories.base import Behavior
from rfpad.histories.dense import dense_plan

_ADVICE = "Run the model under both releases, and compare the outputs."
_DECONVOLUTION = (
    "MXNet's result for a Deconvolution with both stride and dilation depends on the release, and "
    f"on whether it was built with oneDNN. {_ADVICE}"
)


class MxnetBehavior(Behavior, history="mxnet", versions=[f"1.{minor}" for minor in range(10)]):
    """Apache MXNet on a CPU."""

    has_complete_flags = False
    steady_ops = steady_ops.MXNET

    global_pool_ignore_pad: bool = flag(
        since="1.2",
        off="A global pool with padding p reads all but the last p cells of each axis, "
        "and its mean divides by the whole size.",
        on="A global pool reads the whole input.",
        why="The padding moved the pool's one window off the input's end.",
    )

    def plan(self, layer: Layer) -> Plan:
        repaired_in = "1.9" if layer.rank == 1 else "1.7"
        is_early = self.versions.index(self.version) < self.versions.index(repaired_in)
        if is_early and _is_dilated_and_strided_deconvolution(layer):
            raise NotModelledError(_DECONVOLUTION)
        return dense_plan(
            self.history,
            layer,
            zero_padding=layer.op.endswith("avg_pool") and layer.count_include_pad is not False,
            shifts_global_pool=not self.global_pool_ignore_pad,
        )

    def doubt_on_way_to(
        self, other: Self, layer: Layer, sizes: tuple[int | None, ...]
    ) -> str | None:
        low, high = sorted(self.versions.index(each.version) for each in (self, other))
        crossed = self.versions[low + 1 : high + 1]
        if _is_dilated_and_strided_deconvolution(layer):
            return _DECONVOLUTION
        if not layer.op.endswith("pool") or not layer.windows:
            return None
        try:
            axes = self.plan(layer).axes
        except NotModelledError as error:
            return f"No result is known: {error}"
        pairs = zip(layer.windows, layer.padding, strict=True)
        if "1.7" in crossed and any(
            not isinstance(pads, str) and max(pads) >= window.kernel for window, pads in pairs
        ):
            return f"Its padding is as wide as its kernel, which can raise from 1.7. {_ADVICE}"
        is_mean = layer.op == "avg_pool"
        if "1.3" in crossed and is_mean and any(map(may_have_empty_window, axes, sizes)):
            return (
                "At some size a window holds no cell of the input. Its mean can be NaN before "
                f"1.3, and is 0 from then on. {_ADVICE}"
            )
        return None


def _is_dilated_and_strided_deconvolution(layer: Layer) -> bool:
    return layer.op == "conv_transpose" and any(min(window) > 1 for window in layer.windows)
