"""`lengths` and `with_lengths` behind one interface, so that one test serves both."""

import re
from typing import Any, NamedTuple

import torch

import rfpad.torch
from rfpad.torch.export.refusal import RefusedError
from tests.survey.comparison import tensors


class Ran(NamedTuple):
    results: list[torch.Tensor]
    lengths: list[torch.Tensor | None]
    """What the engine says that each result's lengths are."""
    one_by_one: dict[str, str]
    output: Any


class DeclinedError(Exception):
    """`with_lengths` has refused the model or a length, or a case has no one right result."""


def eager(model, x, n, axes, side="right", arguments=None, **options):
    with rfpad.torch.lengths(model, n, axes, side, **options) as scope:
        output = model(x, **arguments or {})
    results = list(tensors(output).values())
    return Ran(results, list(map(rfpad.torch.lengths_of, results)), scope.one_by_one, output)


class _Positional(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names, self.training = model, names, model.training

    def forward(self, x, *others):
        return self.model(x, **dict(zip(self.names, others, strict=True)))


def traced(model, x, n, axes, side="right", arguments=None, **declared):
    """It takes its padding last, and other arguments by their position."""
    assert side == "right"
    names, others = list(arguments or {}), list((arguments or {}).values())
    declared = {
        keyword: [f"argument {names.index(name) + 1}" for name in given]
        for keyword, given in declared.items()
    }
    try:
        example = x.detach().nan_to_num(1), *others
        module = rfpad.torch.with_lengths(_Positional(model, names), example, axes, **declared)
        output, lengths = module(x, torch.tensor(n), *others)
    except ValueError as error:
        if "the model's own result" in str(error):
            raise  # That last check has caught a wrong rule.
        is_asking = re.search("with_lengths needs|[Gg]ive an example", str(error))
        if isinstance(error, RefusedError) or is_asking:
            raise DeclinedError(str(error)) from error
        raise
    results, lengths = tensors(output), tensors(lengths)
    return Ran(list(results.values()), list(map(lengths.get, results)), {}, output)


ENGINES = {"lengths": eager, "with_lengths": traced}
