"""Matrix products. Padding on a summed axis is zero in both factors, so NaN cannot get in."""

import string
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.export.graph import Builder, Value
from rfpad.torch.export.refusal import CannotFollowError
from rfpad.torch.export.rules.elementwise import broadcast_shape, with_rank
from rfpad.torch.export.rules.registry import aten, rewrite, rule
from rfpad.torch.export.rules.shapes import permute, reshape
from rfpad.torch.export.sizes.formulas import Term


@rule(aten.linear)
def _linear(b: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    """Use torch's kernel for a weight that all inputs share, and a product otherwise."""
    if weight.shared is None or weight.rank != 2:
        y = _matmul(b, x, permute(b, weight, range(weight.rank)[::-1]))
        return (
            y
            if bias is None
            else Value(y.shape, y.dtype, rows=y.rows + with_rank(bias, y.rank).rows)
        )
    b.domain.same(x.shape[-1], weight.shape[1])
    shape = (*x.shape[:-1], weight.shape[0])
    weights = weight.shared, b.weight(bias)
    return b.on_last_axes(
        x, x.rank - 1, shape, lambda node: b.call(functional.linear, node, *weights)
    )


@rule(aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot)
def _matmul(b: Builder, left: Value, right: Value) -> Value:
    """Multiply as matrices, to which vectors are widened."""
    if left.dtype == torch.bool:
        raise CannotFollowError("torch multiplies matrices of booleans only if they are empty")
    rows, columns = left.shape[-2:-1], right.shape[-1:] if right.rank > 1 else ()
    left = with_rank(left, max(left.rank, 2))
    right = right if right.rank > 1 else reshape(b, right, (*right.shape, 1))
    b.domain.same(left.shape[-1], right.shape[-2])
    front = broadcast_shape(b, [left.shape[:-2], right.shape[:-2]])
    factors = b.filled(left, 0, [left.rank - 1]), b.filled(right, 0, [right.rank - 2])
    nodes = [with_rank(x, len(front) + 2).rows if x.shared is None else x.shared for x in factors]
    y = Value((*front, left.shape[-2], right.shape[-1]), b.dtype, rows=b.call(torch.matmul, *nodes))
    return y if rows and columns else reshape(b, y, (*front, *rows, *columns))


@rewrite(aten.addmm, aten.baddbmm)
def _add_product(
    x: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Multiply, scale and add."""
    if not (x.is_floating_point() or x.is_complex()):  # torch casts the factors to the type.
        beta, alpha = int(beta), int(alpha)
    product = left @ right if isinstance(alpha, int) and alpha == 1 else left @ right * alpha
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


@rule(aten.einsum)
def _einsum(b: Builder, equation: str, factors: Sequence[Value], path: object = None) -> Value:
    """Add a letter for the batch to the equation."""
    batch, *spare = (letter for letter in string.ascii_letters if letter not in equation)
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [
        x.rank - len(term) + 3 if "..." in term else 0
        for term, x in zip(terms, factors, strict=True)
    ]
    dots = "".join(spare[: max(hidden)])
    if not arrow:
        result = "..." + "".join(
            sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        )
    terms = [
        term.replace("...", dots[len(dots) - count :])
        for term, count in zip(terms, hidden, strict=True)
    ]
    result = result.replace("...", dots)
    sizes: dict[str, Term] = {}
    nodes, spelled = [], []
    for term, x in zip(terms, factors, strict=True):
        for letter, size in zip(term, x.shape, strict=True):
            [sizes[letter]] = broadcast_shape(b, [(sizes.get(letter, 1),), (size,)])
        summed = [axis for axis, letter in enumerate(term) if letter not in result]
        nodes.append(b.all_rows(b.filled(x, 0, summed)) if x.shared is None else x.shared)
        spelled.append(batch + term if x.shared is None else term)
    rows = b.call(torch.einsum, f"{','.join(spelled)}->{batch}{result}", *nodes)
    return Value([sizes[letter] for letter in result], b.dtype, rows=rows)
