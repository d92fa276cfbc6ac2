"""The TensorFlow ops that keep the cells of a padded axis apart, and where they put that axis.

A rule says, for each input of an op, which axis of the output each of its axes becomes. `None`
means that the op mixes, moves or drops the cells of that axis. An op without a rule, and an input
that its rule leaves out, count as doing so on every axis.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf

Op = Any
Moves = dict[int, list[int | None]]
Rule = Callable[[Op], Moves]

RULES: dict[str, Rule] = {}


class UnknownAxesError(Exception):
    """An op's axes are not known before the graph runs."""


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _rank(x: Any) -> int:
    if x.shape.rank is None:
        raise UnknownAxesError
    return int(x.shape.rank)


def constant(x: Any) -> list[int]:
    """The integers in a constant input, flattened."""
    if (value := tf.get_static_value(x)) is None:
        raise UnknownAxesError
    return [int(number) for number in np.ravel(value)]


def _axes(x: Any, rank: int) -> set[int]:
    return {axis % rank for axis in constant(x)}


def _all_but(rank: int, touched: Collection[int]) -> list[int | None]:
    return [None if axis in touched else axis for axis in range(rank)]


def _without(rank: int, dropped: Collection[int]) -> list[int | None]:
    kept = [axis for axis in range(rank) if axis not in dropped]
    return [kept.index(axis) if axis in kept else None for axis in range(rank)]


def _with_new(rank: int, new: int) -> list[int | None]:
    return [axis + (axis >= new % (rank + 1)) for axis in range(rank)]


@_rule("""
    Abs Acos Acosh Add AddN AddV2 Angle Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor
    Bucketize Cast Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu
    EnsureShape Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual
    Identity Imag Invert IsFinite IsInf IsNan LeakyRelu Less LessEqual Lgamma Log Log1p LogicalAnd
    LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan Neg NotEqual OnesLike Pow Real RealDiv
    Reciprocal Relu Relu6 Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign
    Sqrt Square SquaredDifference StopGradient Sub Tan Tanh TruncateDiv TruncateMod Xdivy Xlog1py
    Xlogy ZerosLike
""")
def _elementwise(op: Op) -> Moves:
    rank = _rank(op.outputs[0])
    return {i: list(range(rank - _rank(x), rank)) for i, x in enumerate(op.inputs)}


@_rule("BiasAdd")
def _first_input_only(op: Op) -> Moves:
    return {0: _all_but(_rank(op.inputs[0]), ())}


@_rule("All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum")
def _reduction(op: Op) -> Moves:
    rank = _rank(op.inputs[0])
    keeps_axes = _rank(op.outputs[0]) == rank
    return {0: (_all_but if keeps_axes else _without)(rank, _axes(op.inputs[1], rank))}


@_rule("FFT IFFT IRFFT LogSoftmax RFFT Softmax TopKV2")
def _along_last_axis(op: Op) -> Moves:
    rank = _rank(op.inputs[0])
    return {0: _all_but(rank, [rank - 1])}


@_rule("Cumprod Cumsum ReverseV2 SplitV")
def _along_given_axes(op: Op) -> Moves:
    rank = _rank(op.inputs[0])
    return {0: _all_but(rank, _axes(op.inputs[-1], rank))}


@_rule("Split")
def _split(op: Op) -> Moves:
    rank = _rank(op.inputs[1])
    return {1: _all_but(rank, _axes(op.inputs[0], rank))}


@_rule("ConcatV2")
def _concat(op: Op) -> Moves:
    rank = _rank(op.outputs[0])
    return dict.fromkeys(range(len(op.inputs) - 1), _all_but(rank, _axes(op.inputs[-1], rank)))


@_rule("MirrorPad Pad PadV2")
def _pad(op: Op) -> Moves:
    widths = constant(op.inputs[1])
    return {0: _all_but(len(widths) // 2, [i // 2 for i, width in enumerate(widths) if width])}


@_rule("Tile")
def _tile(op: Op) -> Moves:
    counts = constant(op.inputs[1])
    return {0: _all_but(len(counts), [axis for axis, count in enumerate(counts) if count != 1])}


@_rule("Transpose")
def _transpose(op: Op) -> Moves:
    order = [axis % _rank(op.inputs[0]) for axis in constant(op.inputs[1])]
    return {0: [order.index(axis) for axis in range(len(order))]}


@_rule("ExpandDims")
def _expand_dims(op: Op) -> Moves:
    return {0: _with_new(_rank(op.inputs[0]), constant(op.inputs[1])[0])}


@_rule("OneHot Pack")
def _new_axis(op: Op) -> Moves:
    inputs = range(len(op.inputs) if op.type == "Pack" else 1)
    return dict.fromkeys(inputs, _with_new(_rank(op.inputs[0]), op.get_attr("axis")))


@_rule("Squeeze Unpack")
def _drop_axes(op: Op) -> Moves:
    rank = _rank(op.inputs[0])
    dropped = op.get_attr("squeeze_dims") if op.type == "Squeeze" else [op.get_attr("axis")]
    return {0: _without(rank, [axis % rank for axis in dropped])} if dropped else {}


@_rule("GatherV2 ResourceGather")
def _gather(op: Op) -> Moves:
    if op.get_attr("batch_dims"):
        return {}
    indices = _rank(op.inputs[1])
    if op.type == "ResourceGather":
        return {1: list(range(indices))}
    rank = _rank(op.inputs[0])
    (axis,) = _axes(op.inputs[2], rank)
    table = [None if a == axis else a + (indices - 1) * (a > axis) for a in range(rank)]
    return {0: table, 1: list(range(axis, axis + indices))}


@_rule("StridedSlice")
def _strided_slice(op: Op) -> Moves:
    def has(flag: str, index: int) -> bool:
        return bool(op.get_attr(f"{flag}_mask") >> index & 1)

    rank, strides = _rank(op.inputs[0]), constant(op.inputs[3])
    named = sum(not has("new_axis", i) and not has("ellipsis", i) for i in range(len(strides)))
    moves: list[int | None] = []
    out = 0
    for i, stride in enumerate(strides):
        if has("ellipsis", i):
            moves += range(out, out + rank - named)
            out += rank - named
        elif has("new_axis", i):
            out += 1
        elif has("shrink_axis", i):
            moves.append(None)
        else:
            moves.append(out if has("begin", i) and has("end", i) and stride == 1 else None)
            out += 1
    return {0: [*moves, *range(out, out + rank - len(moves))]}


@_rule("BatchMatMulV2 BatchMatMulV3 MatMul")
def _matmul(op: Op) -> Moves:
    rank, moves = _rank(op.outputs[0]), {}
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    matrices: tuple[list[int | None], ...] = ([rank - 2, None], [None, rank - 1])
    for i, (flag, matrix) in enumerate(zip(flags, matrices, strict=True)):
        batch = range(rank - _rank(op.inputs[i]), rank - 2)
        moves[i] = [*batch, *(matrix[::-1] if op.get_attr(flag) else matrix)]
    return moves


@_rule("Einsum")
def _einsum(op: Op) -> Moves:
    def letters(term: str, x: Any) -> list[str | int]:
        before, dots, after = term.partition("...")
        unnamed = _rank(x) - len(before) - len(after) if dots else 0
        return [*before, *range(-unnamed, 0), *after]

    given, _, result = op.get_attr("equation").decode().partition("->")
    out, moves = letters(result, op.outputs[0]), {}
    for i, term in enumerate(given.split(",")):
        own = letters(term, op.inputs[i])
        moves[i] = [out.index(c) if c in out and own.count(c) == 1 else None for c in own]
    return moves
