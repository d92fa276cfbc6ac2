"""The ops of ONNX Runtime's own domain that are known to hold no conv and no pool.

Any op that is missing here counts as one that may, such as a node with a compiled graph. The
subgraphs of the search ops are ordinary graphs, which the reader walks.
"""

DOMAIN = "com.microsoft"

_ATTENTION = """
    Attention AttnLSTM DecoderAttention DecoderMaskedMultiHeadAttention DecoderMaskedSelfAttention
    GatedRelativePositionBias GemmaRotaryEmbedding GroupQueryAttention LongformerAttention
    MultiHeadAttention PackedAttention PackedMultiHeadAttention PagedAttention QAttention
    QOrderedAttention QOrderedLongformerAttention RelativePositionBias RotaryEmbedding
    SparseAttention
"""
_CELL_BY_CELL = """
    BiasAdd BiasDropout BiasGelu BiasSplitGelu BitmaskBiasDropout BitmaskDropout ComplexMul
    ComplexMulConj DequantizeLinear DequantizeWithOrder FastGelu Gelu MulInteger QLinearAdd
    QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearWhere QOrderedGelu QuantizeLinear
    QuantizeWithOrder QuickGelu
"""
_NORMS = """
    BiasSoftmax EmbedLayerNormalization GroupNorm QEmbedLayerNormalization QLinearSoftmax
    QOrderedLayerNormalization SkipGroupNorm SkipLayerNormalization SkipSimplifiedLayerNormalization
"""
_PRODUCTS = """
    CDist DynamicQuantizeLSTM DynamicQuantizeMatMul FusedGemm FusedMatMul FusedMatMulActivation
    GemmFastGelu GemmFloat8 Inverse Irfft MatMulBnb4 MatMulFpQ4 MatMulInteger16 MatMulIntegerToFloat
    MatMulNBits MoE QGemm QMoE QOrderedMatMul Rfft SparseToDenseMatMul TransposeMatMul
"""
_OTHERS = """
    BeamSearch ExpandDims GatherBlockQuantized GatherND GreedySearch MurmurHash3 NGramRepeatBlock
    Pad QLinearConcat QLinearReduceMean Range ReduceSumInteger RemovePadding RestorePadding Sampling
    Tokenizer TorchEmbedding Trilu Unique WhisperBeamSearch
"""

HARMLESS_OPS = frozenset(f"{_ATTENTION}{_CELL_BY_CELL}{_NORMS}{_PRODUCTS}{_OTHERS}".split())
