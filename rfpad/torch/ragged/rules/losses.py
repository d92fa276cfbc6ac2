"""torch's loss functions. Each is computed for every cell, and then reduced in its own way."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rfpad.torch.ragged.dispatch import combining
from rfpad.torch.ragged.dispatch.op import (
    Found,
    Op,
    decline,
    follow,
)
from rfpad.torch.ragged.dispatch.registry import family, rule
from rfpad.torch.ragged.rules.common import (
    aligned,
    broadcast,
    by_rows,
    extents_of,
    filled,
    matched,
    without,
)
from rfpad.torch.ragged.values.shapes import (
    BatchAxis,
    has_padding,
    ragged_axes,
    real_cells,
    replaced,
    sizes_of,
)
from rfpad.torch.ragged.values.tensor import Sequences


def _arguments(op: Op) -> dict[str, Any]:
    bound = inspect.signature(op.func).bind(*op.args, **op.kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    size_average, reduce = given.pop("size_average", None), given.pop("reduce", None)
    if size_average is not None or reduce is not None:
        given["reduction"] = "none" if reduce == 0 else "sum" if size_average == 0 else "mean"
    return given


def _reduced(op: Op, cells: Tensor, reduction: str, divisor: Any = None) -> Tensor:
    if reduction == "none":
        y = cells
    elif reduction == "mean" and divisor is None:
        y = cells.mean()
    elif reduction in ("mean", "sum"):
        y = cells.sum() if reduction == "sum" else cells.sum() / divisor
    else:
        decline()
    is_dense = not any(ragged_axes(x.extents) for x in op.followed)
    if is_dense and any(x.combine is not None for x in op.followed):
        combining.record(op, Found(y), [op.lift(y)])  # scores that compare the sequences
    return y


@rule(functional.mse_loss, functional.l1_loss, functional.huber_loss, composite=True)
def distance_loss(op: Op, *args: object, weight: Tensor | None = None, **_: object) -> Tensor:
    """With weights, each of these divides by something else, which is left to the loop."""
    return cellwise_loss(op) if weight is None else decline()


@rule(functional.gaussian_nll_loss, composite=True)
def gaussian_loss(op: Op, *args: object, **_: object) -> Tensor:
    """torch lines a variance with fewer axes up from the front, which is left to the loop."""
    return cellwise_loss(op) if len({tensor.dim() for tensor in op.tensors}) == 1 else decline()


@rule(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits, composite=True)
@rule(functional.smooth_l1_loss, functional.kl_div, functional.poisson_nll_loss, composite=True)
@rule(functional.soft_margin_loss, functional.hinge_embedding_loss, composite=True)
@rule(functional.margin_ranking_loss, composite=True)
def cellwise_loss(op: Op, *args: object, **_: object) -> Tensor:
    """Compute the loss of every cell of the padded batch, and reduce the real ones."""
    lined_up = broadcast(op, op.tensors)
    shape, given = lined_up.shape, _arguments(op)
    reduction, real = given["reduction"], real_cells(shape, op.followed[0].device)

    def padded(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        tensor = aligned(value, len(shape))
        if name in ("input", "target", "input1", "input2", "var") or type(value) is Sequences:
            tensor = tensor.expand(op.count, *sizes_of(shape))
            # One half is in the domain of every loss.
            return tensor if real is None else torch.where(real, tensor, tensor.new_full((), 0.5))
        return tensor

    options = {name: padded(name, value) for name, value in given.items()}
    cells = op.wrap(op.func(**options | {"reduction": "none"}), shape, lined_up.batch_axis)
    if reduction == "batchmean":
        return _reduced(op, cells, "mean", cells.sizes()[0])
    return _reduced(op, cells, reduction)


@family({functional.cross_entropy: True, functional.nll_loss: False}, composite=True)
def class_loss(op: Op, takes_logits: bool, x: Sequences, target: Tensor, **_: object) -> Tensor:
    """The padding gets the class that the loss ignores."""
    given = _arguments(op)
    del given["input"], given["target"]
    weight = given["weight"]
    op.require_constant(weight)
    if len(x.extents) < 2:
        decline()
    if has_padding(x.extents[1:2]):  # such as the start of an answer among the tokens
        is_plain = weight is None and not given.get("label_smoothing") and len(x.extents) == 2
        if not is_plain or target.is_floating_point():
            decline()
        scores = x.log_softmax(1) if takes_logits else x
        target = by_rows(op, target, 0) if x.extents[0] == 1 else target
        is_counted = target != given["ignore_index"]
        picked = scores.gather(1, (target * is_counted)[:, None])[:, 0]
        return _reduced(
            op, torch.where(is_counted, -picked, 0), given["reduction"], is_counted.sum()
        )
    is_soft = target.is_floating_point()
    shape = replaced(x.extents, 1)
    expected = x.extents if is_soft else shape
    target = by_rows(op, target, 0) if x.extents[0] == 1 else target
    for axis in range(len(expected) if len(extents_of(target)) == len(expected) else decline()):
        target = matched(op, target, axis, expected[axis])
    classes = filled(op.lift(target).padded(), expected, 0 if is_soft else given["ignore_index"])
    losses = op.func(
        x.padded().flatten(0, 1), classes.flatten(0, 1), **given | {"reduction": "none"}
    )
    where = without(x.batch_axis, [1]) or op.lift(target).batch_axis
    cells = op.wrap(losses.unflatten(0, classes.shape[:2]), shape, where)
    if is_soft or given["reduction"] != "mean":
        return _reduced(op, cells, given["reduction"])
    counted = classes != given["ignore_index"]
    weights = counted if weight is None else weight[classes * counted] * counted
    return _reduced(op, cells, "mean", op.wrap(weights, shape, where).sum())


@rule(functional.ctc_loss, composite=True)
def ctc_loss(
    op: Op,
    x: Sequences,
    targets: Tensor,
    input_lengths: object,
    target_lengths: object,
    **options: Any,
) -> Tensor:
    """torch's own kernel takes a padded batch with lengths."""
    if len(x.extents) != 3 or x.extents[1] != 1:
        decline()

    def of_rows(value: Any) -> Sequences:
        tensor = value if isinstance(value, Tensor) else follow(torch.tensor, value)
        return op.lift(by_rows(op, tensor, 0))

    frames, labels = of_rows(input_lengths), of_rows(target_lengths)
    counts = labels.padded().flatten()
    if type(targets) is Sequences or targets.dim() == 2:
        targets = of_rows(targets).padded().reshape(op.count, -1)
    elif len(targets) != counts.sum():
        decline()
    losses = op.func(
        x.padded().squeeze(2).transpose(0, 1),
        targets,
        frames.padded().flatten(),
        counts,
        **options | {"reduction": "none"},
    )
    if options["reduction"] == "mean":
        losses = losses / counts.clamp(min=1).to(losses)
    return _reduced(op, op.wrap(losses[:, None], (1,), BatchAxis(0)), options["reduction"])
