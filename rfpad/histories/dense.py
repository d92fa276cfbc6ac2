"""What the histories of toolkits without lengths share: MXNet and Aidge."""

from rfpad.core.axes import Axis, GlobalAxis, SlidingAxis, sliding_axis, transposed_axis
from rfpad.core.layer import Layer
from rfpad.core.plan import NotModelledError, Plan


def dense_plan(
    history: str, layer: Layer, *, zero_padding: bool, shifts_global_pool: bool = False
) -> Plan:
    """Plan for a toolkit whose `ceil_mode` keeps a last window that starts past the input."""
    if "same" in layer.padding or layer.padding_mode != "zeros":
        raise NotModelledError(
            f'{history} has neither padding "same" nor a padding_mode. Give the padding in numbers.'
        )
    axes: list[Axis] = []
    for index, padding in enumerate(layer.padding):
        if not layer.windows:
            axes.append(GlobalAxis(int(padding[0]) if shifts_global_pool else 0))
            continue
        window = layer.windows[index]
        if layer.op == "conv_transpose":
            axes.append(transposed_axis(window, padding, layer.output_padding[index]))
        elif layer.ceil_mode and not isinstance(padding, str):
            axes.append(SlidingAxis(window, *padding, overhang=window.stride - 1))
        else:
            axes.append(sliding_axis(window, padding))
    is_pool = layer.op.endswith("pool")
    return Plan(
        layer.op, tuple(axes), zero_padding=zero_padding or not is_pool, needs_real_cells=is_pool
    )
