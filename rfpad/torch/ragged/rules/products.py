"""Linear layers and products. A sum over a ragged axis runs over real cells."""

import functools
import math
import string
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.ragged.dispatch import combining, strategy
from rfpad.torch.ragged.dispatch.op import Found, Op, decline, follow
from rfpad.torch.ragged.dispatch.registry import family, name_of, rule
from rfpad.torch.ragged.rules.common import (
    aligned,
    broadcast,
    extents_of,
    features,
    filled,
    holds_batch,
    matched,
    note_layer,
    shared_batch_axis,
)
from rfpad.torch.ragged.values.shapes import (
    STACKED,
    BatchAxis,
    Extent,
    Ragged,
    ragged_axes,
    size_of,
)
from rfpad.torch.ragged.values.storage import Packed
from rfpad.torch.ragged.values.tensor import Sequences


@rule(functional.linear, fresh=True)
def linear(op: Op, given: Tensor, weight: Tensor, bias: Tensor | None = None) -> Found | Tensor:
    """On a CPU, multiply only the real cells if that is faster."""
    if type(weight) is Sequences or type(bias) is Sequences or weight.dim() != 2:
        y: Tensor = follow(torch.matmul, given, weight.t())
        return y if bias is None else y + bias
    x = op.lift(given)
    features(op, x, -1)
    shape = (*x.extents[:-1], weight.shape[0])
    if type(x.extents[-1]) is int and strategy.packing_is_faster(op.batch, x, weight.shape[0]):
        y, step = op.wrap(Packed(op.call(x.packed(), weight, bias)), shape, x.batch_axis), None
    else:
        y = op.wrap(op.call(x.padded(may_share=True), weight, bias), shape, x.batch_axis)
        step = op.func
    return Found(y, mixes_rows=holds_batch(x, [len(x.extents) - 1]), step=step)


@family({torch.matmul: None, Tensor.__matmul__: None})
@family({torch.bmm: (3, 3), torch.mm: (2, 2), torch.mv: (2, 1), torch.dot: (1, 1)})
def matmul(op: Op, expected: tuple[int, int] | None, a: Tensor, b: Tensor, /) -> Found:
    """A product of two operands, which must have the `expected` ranks."""
    ranks = len(extents_of(a)), len(extents_of(b))
    if expected not in (None, ranks) or not min(ranks):
        decline()
    leading = string.ascii_uppercase[: max(*ranks, 2) - 2]
    rows, columns = "i" * (ranks[0] > 1), "k" * (ranks[1] > 1)
    terms = [(leading + rows + "j")[-ranks[0] :], (leading + "j" + columns)[-ranks[1] :]]

    def product(left: Tensor, right: Tensor) -> Tensor:
        left = left if rows else left.unsqueeze(-2)
        right = right if columns else right.unsqueeze(-1)
        left, right = (
            t[(slice(None), *[None] * (len(leading) + 3 - t.dim()))] for t in (left, right)
        )
        # A weight stays a matrix, so that torch folds the batch instead of copying it.
        y = left @ (right.flatten(0, -2) if math.prod(right.shape[:-2]) == 1 else right)
        y = y if columns else y.squeeze(-1)
        return y if rows else y.squeeze(-1 - len(columns))

    return _contract(op, terms, leading + rows + columns, product, strict="j")


@rule(torch.einsum)
def einsum(op: Op, equation: str, *operands: object) -> Found:
    """Give the sequences a letter of their own."""
    if any(x.dtype == torch.bool for x in op.tensors):
        decline()  # torch takes it only for a sum of one term
    left, _, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if "->" not in equation:
        letters = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        output = "..." * ("..." in left) + "".join(letters)
    row, *spare = (letter for letter in string.ascii_letters if letter not in equation)
    pairs = zip(op.tensors, terms, strict=True)
    widths = [len(extents_of(x)) - len(term.replace("...", "")) for x, term in pairs]
    dots = "".join(spare[: max(widths)])
    terms = [t.replace("...", dots[len(dots) - n :]) for t, n in zip(terms, widths, strict=True)]
    output = output.replace("...", dots)

    def product(*padded: Tensor) -> Tensor:
        own = [row + t if len(x) > 1 else t for x, t in zip(padded, terms, strict=True)]
        is_shared = all(len(x) == 1 for x in padded)
        spelt = f"{','.join(own)}->{'' if is_shared else row}{output}"
        y = torch.einsum(spelt, *(x if len(x) > 1 else x[0] for x in padded))
        return y[None] if is_shared else y

    return _contract(op, terms, output, product)


def _contract(
    op: Op, terms: Sequence[str], output: str, product: Callable[..., Tensor], strict: str = ""
) -> Found:
    """Sum products over the letters that the output lacks. `strict` ones do not broadcast."""
    tensors = list(op.tensors)
    extents: dict[str, Extent] = {}
    for x, term in zip(tensors, terms, strict=True):
        if len(set(term)) != len(term):
            decline()
        for letter, extent in zip(term, extents_of(x), strict=True):
            known = extents.get(letter, 1)
            is_better = known == 1 or (isinstance(extent, Ragged) and type(known) is int)
            extents[letter] = extent if is_better else known
    weights = {
        c for x, t in zip(tensors, terms, strict=True) if type(x) is not Sequences for c in t
    }
    for place, term in enumerate(terms):
        for axis, letter in enumerate(term):
            x = tensors[place]
            if letter in weights and letter not in output:
                if type(x) is Sequences:
                    note_layer(op, x, axis)
                if isinstance(extents[letter], Ragged) and extents[letter].is_padded:  # type: ignore[union-attr]
                    decline()  # weights have a fixed size
            if extents_of(x)[axis] != 1 or letter in strict:
                tensors[place] = matched(op, x, axis, extents[letter])
    operands = [op.lift(tensor) for tensor in tensors]
    places, mixes_rows, combine = [], False, None
    for x, term in zip(operands, terms, strict=True):
        where = x.batch_axis
        if where is not None and where != STACKED:
            letter = term[where.axis]
            mixes_rows |= letter not in output
            where = where._replace(axis=output.index(letter)) if letter in output else STACKED
        places.append(where)
    shape, (where, is_crossed) = tuple(map(extents.__getitem__, output)), shared_batch_axis(places)
    mixes_rows |= is_crossed
    if mixes_rows and not ragged_axes(shape):
        where = None
        if any(ragged_axes(x.extents) for x in operands):
            combine = functools.partial(_combined, op, operands, terms, output)

    def compute() -> Tensor:
        summed = [[i for i, letter in enumerate(term) if letter not in output] for term in terms]
        pairs = zip(operands, summed, strict=True)
        return product(*(filled(x.padded(may_share=True), x.extents, 0, axes) for x, axes in pairs))

    work = op.count * math.prod(map(size_of, extents.values()))
    return Found(op.give(shape, where, compute, work=work), mixes_rows, combine)


def _combined(op: Op, operands: Sequence[Sequences], terms: Sequence[str], output: str) -> Tensor:
    """A sum over the batch and over time is the sum of the sequences' own results."""
    letters = {t[x.batch_axis.axis] for x, t in zip(operands, terms, strict=True) if x.batch_axis}
    if len(letters) > 1 or letters & set(output):
        combining.refusal(f"{name_of(op.func)}() over the ragged axes of two sequences")()
    return torch.stack(list(map(op.row_runner(), range(op.count)))).sum(0)


@rule(torch.addmm, composite=True)
def addmm(
    op: Op, base: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """With a vector to add, this is a linear layer."""
    if (beta, alpha) == (1, 1) and base.dim() == 1:
        return follow(functional.linear, mat1, mat2.t(), base)  # type: ignore[no-any-return]
    return _added(base, follow(torch.mm, mat1, mat2), beta, alpha)


@rule(torch.baddbmm, composite=True)
def baddbmm(
    op: Op, base: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """A product, and then a sum."""
    return _added(base, follow(torch.bmm, batch1, batch2), beta, alpha)


def _added(base: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    if not (base.is_floating_point() or base.is_complex()):
        decline()  # torch rounds alpha and beta to integers
    y = product if alpha == 1 else product * alpha
    return y if beta == 0 else y.add(base.to(y.dtype), alpha=beta)


@rule(torch.outer, composite=True)
def outer(op: Op, x: Tensor, vec2: Tensor) -> Tensor:
    """A column times a row."""
    return x[:, None] * vec2 if x.dim() == vec2.dim() == 1 else decline()


@rule(torch.cdist)
def distances(op: Op, x1: Tensor, x2: Tensor, p: float, compute_mode: str) -> Found:
    """Both sets of points may be ragged, but not their coordinates."""
    (a, b), shape, where, mixes_rows = broadcast(op, [x1, x2], ignored=[-2])
    shape = (*shape[:-2], extents_of(a)[-2], extents_of(b)[-2])
    if ragged_axes([extents_of(a)[-1], extents_of(b)[-1]]):
        decline()
    mixes_rows |= any(holds_batch(x, [len(x.extents) - 2]) for x in op.followed)

    def compute() -> Tensor:
        return op.call(*(aligned(op.lift(x), len(shape)) for x in (a, b)), p, compute_mode)

    if type(a) is not Sequences and holds_batch(op.lift(b), [len(extents_of(b)) - 2]):
        where = BatchAxis(len(shape) - 1)
    # torch picks its formula by the number of rows, so only a loop rounds as it does alone.
    return Found(op.give(shape, where, compute, work=math.inf), mixes_rows)
