"""torch's loss functions. Each is computed for every cell, and then reduced in its own way."""

import inspect
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged.dispatch import combining
from rfpad.torch.ragged.dispatch.op import Op, decline, follow
from rfpad.torch.ragged.dispatch.registry import rule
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

CELLWISE = """
    F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.binary_cross_entropy F.kl_div
    F.binary_cross_entropy_with_logits F.soft_margin_loss F.poisson_nll_loss F.gaussian_nll_loss
    F.hinge_embedding_loss F.margin_ranking_loss
"""


def _arguments(op: Op) -> dict[str, Any]:
    bound = inspect.signature(op.func).bind(*op.args, **op.kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    size_average, reduce = given.pop("size_average", None), given.pop("reduce", None)
    if size_average is not None or reduce is not None:
        given["reduction"] = (
            "none" if reduce is False else "sum" if size_average is False else "mean"
        )
    return given


def _reduced(op: Op, cells: Any, reduction: str, divisor: Any = None) -> Any:
    if reduction == "none":
        y = cells
    elif reduction == "mean" and divisor is None:
        y = cells.mean()
    elif reduction in ("mean", "sum"):
        y = cells.sum() if reduction == "sum" else cells.sum() / divisor
    else:
        decline()
    is_dense = not any(ragged_axes(each.extents) for each in op.followed)
    if is_dense and any(each.combine is not None for each in op.followed):
        combining.record(op, [y], is_cellwise=False)  # scores that compare the sequences
    return y


@rule(CELLWISE, composite=True)
def cellwise_loss(op: Op) -> Any:
    if op.name == "gaussian_nll_loss" and len({len(extents_of(t)) for t in op.tensors}) > 1:
        decline()  # torch lines a variance with fewer axes up from the front
    _, shape, where = broadcast(op, op.tensors)
    given = _arguments(op)
    reduction, real = given["reduction"], real_cells(shape, op.followed[0].device)
    if op.name in ("mse_loss", "l1_loss", "huber_loss") and given.get("weight") is not None:
        decline()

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
    cells = op.wrap(op.func(**options | {"reduction": "none"}), shape, where)
    if reduction == "batchmean":
        return _reduced(op, cells, "mean", cells.sizes()[0])
    return _reduced(op, cells, reduction)


@rule("F.cross_entropy F.nll_loss", composite=True)
def class_loss(op: Op) -> Any:
    given = _arguments(op)
    x, target, weight = op.lift(given.pop("input")), given.pop("target"), given["weight"]
    op.require_constant(weight)
    if len(x.extents) < 2:
        decline()
    if has_padding(x.extents[1:2]):  # such as the start of an answer among the tokens
        is_plain = weight is None and not given.get("label_smoothing") and len(x.extents) == 2
        if not is_plain or target.is_floating_point():
            decline()
        scores = x.log_softmax(1) if op.name == "cross_entropy" else x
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


@rule("F.ctc_loss", composite=True)
def ctc_loss(op: Op) -> Any:
    given = _arguments(op)
    x, targets = op.lift(given.pop("log_probs")), given.pop("targets")
    if len(x.extents) != 3 or x.extents[1] != 1:
        decline()

    def of_rows(value: Any) -> Sequences:
        tensor = value if isinstance(value, Tensor) else follow(torch.tensor, value)
        return op.lift(by_rows(op, tensor, 0))

    frames, labels = (of_rows(given.pop(name)) for name in ("input_lengths", "target_lengths"))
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
        **given | {"reduction": "none"},
    )
    if given["reduction"] == "mean":
        losses = losses / counts.clamp(min=1).to(losses)
    return _reduced(op, op.wrap(losses[:, None], (1,), BatchAxis(0)), given["reduction"])
