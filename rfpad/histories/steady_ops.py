"""The ops, beside conv and pool, that `check` takes to stay the same in a toolkit's releases.

A graph with any other op is `unknown`. Each toolkit's page in the manual gives the evidence.
"""

ONNX_RUNTIME = frozenset(
    """
    Abs Add And BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape Div Dropout Elu
    Equal Erf Exp Expand Flatten Floor Gather Gemm Greater HardSigmoid HardSwish Identity If
    InstanceNormalization LRN LayerNormalization LeakyRelu Less Log MatMul Mul Neg Not Or
    PRelu Pad Pow Reciprocal ReduceMean Relu Reshape Selu Shape Sigmoid Slice Softmax Softplus Split
    Sqrt Squeeze Sub Sum Tanh Tile Transpose Unsqueeze Where
    """.split()  # noqa: SIM905
)
MXNET = frozenset(
    """
    Activation BatchNorm Concat Dropout Flatten FullyConnected LeakyReLU Reshape SliceChannel
    SoftmaxActivation SoftmaxOutput _copy _div_scalar _minus_scalar _mul_scalar _plus_scalar add_n
    broadcast_add broadcast_mul broadcast_sub clip elemwise_add elemwise_mul elemwise_sub relu
    sigmoid softmax tanh transpose
    """.split()  # noqa: SIM905
)
AIDGE = frozenset(
    """
    Add BatchNormalization Concat ConstantOfShape Dropout Gemm LRN Mul Relu Reshape Softmax Sum
    Transpose Unsqueeze
    """.split()  # noqa: SIM905
)
