"""Turn a conv or pool node into a layer, with MXNet's defaults."""

from rfpad.core.layer import ArgumentError, Layer, describe
from rfpad.core.limits import check_limits
from rfpad.core.source import Inputs
from rfpad.upgrade.readers.findings import UnreadableError, check_rank
from rfpad.upgrade.readers.mxnet.node import SymbolNode
from rfpad.upgrade.readers.windows import pads, pool_keeps_sign

_CONVS = {"Convolution": "conv", "Convolution_v1": "conv", "Deconvolution": "conv_transpose"}
LAYER_OPS = {*_CONVS, "Pooling", "Pooling_v1"}

_ATTRIBUTE_OF = {
    "padding": "pad",
    "dilation": "dilate",
    "output_padding": "adj",
    "groups": "num_group",
}


def read_layer(node: SymbolNode, nonnegative: bool) -> tuple[Layer, Inputs]:
    """Describe a node, or raise `ConfigError` (invalid) or `UnreadableError` (not modelled)."""
    try:
        layer = _conv(node) if node.op in _CONVS else _pool(node)
        check_limits(layer, ())
    except ArgumentError as error:
        attribute = _ATTRIBUTE_OF.get(error.argument, error.argument)
        raise node.error(attribute, error.problem) from None
    check_rank(layer)
    if node.op == "Pooling_v1" and layer.op == "max_pool" and pads(layer) and not nonnegative:
        raise UnreadableError("Unlike Pooling, Pooling_v1 lets padding win a max.")
    if node.op == "Pooling_v1" and layer.ceil_mode:
        layer = _full_v1(layer)
    # Tuples list the spatial axes in order in every layout, and the file holds no input size.
    return layer, Inputs((None,) * layer.rank, nonnegative=nonnegative)


def _full_v1(layer: Layer) -> Layer:
    """`Pooling_v1` treats what hangs over the padding as more padding."""
    if layer.op == "max_pool":
        if not pool_keeps_sign(layer, (None,) * layer.rank):
            raise UnreadableError("Its last window can be empty, and that result changed in 1.6.")
        return layer
    pairs = zip(layer.padding, layer.stride, strict=True)
    padding = tuple((int(pad[0]), int(pad[1]) + stride - 1) for pad, stride in pairs)
    return layer._replace(padding=padding, ceil_mode=False)


def _kernel(node: SymbolNode) -> list[int]:
    if kernel := node.integers("kernel"):
        return kernel
    raise node.error("kernel", "is missing. Give one size for each spatial axis.")


def _conv(node: SymbolNode) -> Layer:
    kernel, groups = _kernel(node), node.integers("num_group") or [1]
    # Old files spell out the two-axis defaults of these, whatever the kernel's rank.
    dilation, extra = node.integers("dilate"), node.integers("adj")
    layer = describe(
        _CONVS[node.op],
        len(kernel),
        kernel=kernel,
        stride=node.integers("stride") or 1,
        padding=node.integers("pad") or 0,
        dilation=1 if set(dilation) <= {1} else dilation,
        output_padding=extra if any(extra) else 0,
        groups=groups[0] if len(groups) == 1 else groups,
    )
    if any(node.integers("target_shape")):
        raise UnreadableError("Its target_shape makes its padding follow an unknown size.")
    return layer


def _pool(node: SymbolNode) -> Layer:
    kind = node.choice("pool_type", ("max", "avg", "sum", "lp"))
    convention = node.choice("pooling_convention", ("valid", "full", "same"))
    op, pad = "max_pool" if kind == "max" else "avg_pool", node.integers("pad")
    if node.switch("global_pool"):
        # Without a kernel or a pad it has no padding, and then any rank gives the same verdict.
        rank = len(pad if any(pad) else node.integers("kernel") or pad) or 2
        layer = describe(f"global_{op}", rank, padding=pad if any(pad) else 0)
    else:
        kernel = _kernel(node)
        layer = describe(
            op,
            len(kernel),
            kernel=kernel,
            stride=node.integers("stride") or 1,
            padding=pad or 0,
            ceil_mode=convention == "full",
            count_include_pad=node.switch("count_include_pad") if kind == "avg" else None,
        )
        if convention == "same":
            raise UnreadableError('rfpad does not model the pooling_convention "same".')
    if kind not in ("max", "avg"):
        raise UnreadableError(f'rfpad does not model the pool_type "{kind}".')
    return layer
