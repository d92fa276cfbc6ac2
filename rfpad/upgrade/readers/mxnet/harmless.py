"""MXNet's own ops that are known to hold no conv and no pool.

Any op that is missing here counts as one that may: a fused graph, a plugin's op or a fork's.
"""

import re

_LAYERS = """
    Activation BatchNorm BatchNorm_v1 BilinearSampler BlockGrad CTCLoss Cast Concat Crop
    CuDNNBatchNorm Dropout ElementWiseSum Embedding Flatten FullyConnected GridGenerator GroupNorm
    IdentityAttachKLSparseReg InstanceNorm L2Normalization LRN LayerNorm LeakyReLU
    LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput MakeLoss Pad RNN Reshape
    SVMOutput SequenceLast SequenceMask SequenceReverse SliceChannel Softmax SoftmaxActivation
    SoftmaxOutput SpatialTransformer SwapAxis UpSampling
"""
_FUNCTIONS = """
    abs add_n amp_cast amp_multicast arccos arccosh arcsin arcsinh arctan arctanh argmax
    argmax_channel argmin argsort batch_dot batch_take broadcast_axes broadcast_axis broadcast_like
    broadcast_to cast cast_storage cbrt ceil clip concat cos cosh crop ctc_loss cumsum degrees
    depth_to_space diag dot erf erfinv exp expand_dims expm1 fix flatten flip floor gamma gammaln
    gather_nd hard_sigmoid identity log log10 log1p log2 log_softmax logical_not make_loss max
    max_axis mean min min_axis moments nanprod nansum negative norm one_hot ones_like pad pick prod
    radians rcbrt reciprocal relu repeat reshape reshape_like reverse rint round rsqrt scatter_nd
    shape_array sigmoid sign sin sinh size_array slice slice_axis slice_like smooth_l1 softmax
    softmax_cross_entropy softmin softsign sort space_to_depth split sqrt square squeeze stack
    stop_gradient sum sum_axis swapaxes take tan tanh tile topk transpose trunc where zeros_like
"""
_INTERNAL = """
    _CrossDeviceCopy _arange _copy _eye _full _identity_with_attr_like_rhs _linspace _ones
    _random_normal _random_uniform _rnn_param_concat _split_v2 _zeros
"""
_CONTRIB = """
    BatchNormWithReLU BilinearResize2D CTCLoss MultiBoxDetection MultiBoxPrior MultiBoxTarget
    MultiProposal Proposal SyncBatchNorm arange_like boolean_mask box_decode box_encode box_iou
    box_nms dequantize div_sqrt_dim interleaved_matmul_encdec_qk interleaved_matmul_encdec_valatt
    interleaved_matmul_selfatt_qk interleaved_matmul_selfatt_valatt quantize quantize_v2 requantize
"""
_CONTROL_FLOW = "_cond _foreach _while_loop"
"""The reader walks their subgraphs."""

_OPS = frozenset(
    f"{_LAYERS}{_FUNCTIONS}{_INTERNAL}{_CONTROL_FLOW}".split()
    + [f"_contrib_{name}" for name in _CONTRIB.split()]
)
_ARITHMETIC = re.compile(
    r"(_|broadcast_|elemwise_)r?"
    r"(add|plus|sub|minus|mul|div|mod|power|hypot|maximum|minimum"
    r"|(not_?)?equal|(greater|lesser)(_?equal)?|logical_?(and|or|xor))(_?scalar)?",
    re.IGNORECASE,
)
"""Each operator has several spellings, such as `_plus_scalar` and `_PlusScalar`."""


def is_harmless(op: str) -> bool:
    """Whether an op is MXNet's own, and neither a conv nor a pool nor a wrapper of other ops."""
    return op in _OPS or _ARITHMETIC.fullmatch(op) is not None
