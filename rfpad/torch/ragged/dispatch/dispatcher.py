"""Sends each torch function to its rule, or to the loop over sequences."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.dispatch import combining, draws, loop, statistics, steps, writes
from rfpad.torch.ragged.dispatch.op import Found, Op
from rfpad.torch.ragged.dispatch.registry import RULES, Rule, name_of
from rfpad.torch.ragged.errors import LengthsError, NoBatchedFormError, is_final
from rfpad.torch.ragged.modes import OwnMode
from rfpad.torch.ragged.values.batch import THREAD, SequenceBatch, is_followed, row_of
from rfpad.torch.ragged.values.padding import to_user
from rfpad.torch.ragged.values.roles import Role, role_after
from rfpad.torch.ragged.values.sizes import SIZE_TYPES
from rfpad.torch.ragged.values.tensor import Aliases, Sequences
from rfpad_torch import internals

QUERIES: dict[Any, Callable[..., Any]] = {}
"""Functions that only ask about a tensor, such as `dim`. They need no `Op`."""

_COPIES = {Tensor.clone, torch.clone, torch.zeros_like, Tensor.new_zeros, Tensor.repeat}


class FollowingMode(OwnMode):
    """Also sees the functions that get no followed tensor, such as `torch.arange(length)`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return dispatch(func, args, kwargs or {})


def dispatch(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    query = QUERIES.get(func)
    if query is not None and args and type(args[0]) is Sequences and is_followed(args[0].batch):
        return query(*args, **kwargs)
    running = THREAD.batch if THREAD.row is None else None
    may_repeat = running is not None and func in running.steps and _is_undisturbed(running)
    if may_repeat and (result := steps.repeated(running, func, args, kwargs)) is not None:  # type: ignore[arg-type]
        return result
    tensors: list[Any] = []
    symbols: list[Any] = []
    trees.collect_arguments(args, tensors, symbols)
    if kwargs:
        trees.collect_arguments(kwargs.values(), tensors, symbols)
    sizes = [symbol for symbol in symbols if type(symbol) in SIZE_TYPES] if symbols else symbols
    if running is not None and running.escaped and any(t in running.escaped for t in tensors):
        args, kwargs = trees.map_arguments(lambda t: recovered(running, t), (args, kwargs))
        return dispatch(func, args, kwargs)
    if (
        running is not None
        and running.shadows
        and any(statistics.shadowed(running, tensor) is not tensor for tensor in tensors)
    ):
        own = trees.map_arguments(lambda t: statistics.shadowed(running, t), (args, kwargs))
        return dispatch(func, *own)

    batch = None
    for operand in (*tensors, *sizes):
        if type(operand) is Sequences or type(operand) in SIZE_TYPES:
            if operand.batch is batch:
                continue
            if not is_followed(operand.batch):
                if running is not None:
                    running.diverge("it uses a tensor or a size that an earlier call has left")
                args, kwargs = trees.map_arguments(plain, (args, kwargs))
                return dispatch(func, args, kwargs)
            if batch is not None:
                raise LengthsError("tensors of two calls that are running at once were combined.")
            batch = operand.batch
    targets = writes.targets_of(func, args, kwargs)
    if batch is None:
        return _run_plain(
            running, func, args, kwargs, targets, is_new=not tensors or func in _COPIES
        )
    if targets:
        return writes.run_in_place(batch, func, args, kwargs, targets)
    if batch.has_gradients and is_in_custom_function():
        batch.diverge("it calls a custom autograd Function")
    op = Op(batch, func, args, kwargs, tensors, sizes)
    if batch.is_one_call:
        return _run_as_stock(op)
    return _run_followed(op)


Sequences.dispatch = dispatch


is_in_custom_function = internals.is_in_custom_function


def _is_undisturbed(batch: SequenceBatch) -> bool:
    """Whether nothing but an op's arguments could change what its rule does."""
    if batch.escaped or batch.shadows or batch.before_layer is not None or not batch.is_live:
        return False
    return not (batch.has_gradients and is_in_custom_function())


def recovered(batch: SequenceBatch, value: Any) -> Any:
    """The followed form of a plain tensor that a hook or a per-sequence run has kept."""
    if isinstance(value, Tensor) and (recover := batch.escaped.get(value)) is not None:
        return recover()
    return value


def plain(value: Any) -> Any:
    """What a followed value is for a sequence that runs alone, or after the call."""
    if type(value) in SIZE_TYPES and not is_followed(value.batch):
        return value.plain()
    if type(value) is not Sequences or is_followed(value.batch):
        return value
    if row_of(value.batch) is not None:
        return THREAD.run.tensor_of(value)
    if "_after_call" not in vars(value):
        with torch.enable_grad():
            vars(value)["_after_call"] = to_user(value)[0]
    return vars(value)["_after_call"]


def _run_plain(
    batch: SequenceBatch | None,
    func: Any,
    args: Any,
    kwargs: dict[str, Any],
    targets: list[Tensor],
    *,
    is_new: bool,
) -> Any:
    if batch is None:
        return func(*args, **kwargs)
    if func is internals.set_grad_enabled:
        batch.has_gradients |= bool(args[0])
    for target in targets:
        batch.journal.save_tensor(target)
    result = func(*args, **kwargs)
    if batch.size_was_read and draws.is_draw(func):
        draws.note_draw(for_each_row=False)
    if is_new and type(result) is Tensor:
        batch.journal.made[result] = batch.journal.clock
    return result


def _run_as_stock(op: Op) -> Any:
    """Also keep track of what makes the call look like the stock model's."""
    batch, func, args = op.batch, op.func, op.args
    is_random, is_factory = _nature(func)
    if is_random:
        has_rows = any(value.batch_axis is not None for value in op.followed)
        if not has_rows and not op.uses_batch_size:
            op.draws_once = not batch.size_was_read
            if not draws.is_dropout(func):
                draws.note_draw(for_each_row=True)
    if not is_factory and _has_only_features(op.tensors):  # as most ops have
        result = _run_followed(op)
        for value in (result,) if type(result) is Sequences else _results(op, result):
            value.role = Role.FEATURES
        return result
    operands = [(tensor, _role_of(tensor)) for tensor in op.tensors]
    result = _run_followed(op)
    for value in (result,) if type(result) is Sequences else _results(op, result):
        if not any(value is tensor for tensor, _ in operands):
            value.role = role_after(name_of(func), args, operands, value)
    return result


@functools.lru_cache(maxsize=4096)
def _nature(func: Any) -> tuple[bool, bool]:
    """Whether a function draws random numbers, and whether its result has a role of its own."""
    name = name_of(func)
    is_factory = name.startswith("new_") or name.endswith("_like") or name == "pad_packed_sequence"
    return draws.is_draw(func) or draws.is_dropout(func), is_factory


def _has_only_features(tensors: list[Any]) -> bool:
    """Whether the first tensor has been through a layer, and the others have too or are weights."""
    for tensor in tensors:
        has_role = type(tensor) is Sequences
        if tensor.role is not Role.FEATURES if has_role else tensor.dtype is torch.bool:
            return False
    return bool(tensors) and type(tensors[0]) is Sequences


def _role_of(tensor: Tensor) -> Role:
    if type(tensor) is Sequences:
        return tensor.role
    return Role.MASK if tensor.dtype is torch.bool else Role.PLAIN


def report_faulty_rule(name: str, error: Exception) -> None:
    """A rule has raised on arguments that torch accepts. That only costs time; tests fail on it."""
    logging.getLogger("rfpad").debug("the rule for %s() raised %r", name, error)


def _run_followed(op: Op) -> Any:
    rule, fault = RULES.get(op.func), None
    if rule is not None:
        try:
            found = rule.apply(op)
        except Exception as error:
            if is_final(error):
                raise
            # The loop is the definition. If the call itself is wrong, it raises torch's error.
            fault = None if isinstance(error, NoBatchedFormError) else error
        else:
            found = found if type(found) is Found else Found(found)
            if not rule.is_composite:
                _record(op, rule, found)
            steps.remember(op, rule, found)
            if rule.is_fresh and type(found.result) is Sequences:
                found.result.is_fresh = True
            return found.result
    name = name_of(op.func)
    loop.refuse_across_processes(name)
    found = loop.run_per_sequence(op)
    if fault is not None and not loop.empty_rows(op.followed, op.count):
        report_faulty_rule(name, fault)
    op.batch.report(f"{name}() has no batched form for these arguments")
    combining.record(op, found, _results(op, found.result))
    return found.result


def _results(op: Op, result: Any) -> list[Sequences]:
    if type(result) is Sequences:
        return [] if id(result) in map(id, op.followed) else [result]
    items = result if isinstance(result, (tuple, list)) else ()
    return [item for item in items if type(item) is Sequences and _results(op, item)]


def _record(op: Op, rule: Rule, found: Found) -> None:
    results, is_cellwise = _results(op, found.result), rule.is_cellwise
    is_combined = found.mixes_rows or found.combine is not None
    for operand in op.followed:
        is_cellwise = is_cellwise and operand.is_cellwise
        is_combined = is_combined or operand.combine is not None
    if is_combined:
        combining.record(op, found, results, is_cellwise=rule.is_cellwise)
    for value in results:
        if rule.is_cellwise and op.followed:
            value.is_cellwise = is_cellwise
        if rule.aliasing and not found.is_copy:
            _share_memory(op, value, is_certain=rule.aliasing == "always")


def _share_memory(op: Op, value: Sequences, *, is_certain: bool) -> None:
    x = op.args[0] if op.args else op.kwargs["input"]
    if type(x) is Sequences:
        value.share_memory(x, (op.func, op.args[1:], op.kwargs) if is_certain and op.args else None)
    else:
        value.aliases = Aliases(-1)
