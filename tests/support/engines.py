"""`lengths` and `with_lengths` behind one interface, so that one test serves both."""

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
    """`with_lengths` has refused the model, or one of the lengths."""


def eager(model, x, n, axes, side="right", arguments=None, **options):
    with rfpad.torch.lengths(model, n, axes, side, **options) as scope:
        output = model(x, **arguments or {})
    results = list(tensors(output).values())
    return Ran(results, list(map(rfpad.torch.lengths_of, results)), scope.one_by_one, output)


def traced(model, x, n, axes, side="right", arguments=None):
    """It takes one tensor, with its padding last."""
    assert (side, arguments or None) == ("right", None)
    try:
        module = rfpad.torch.with_lengths(model, x.detach().nan_to_num(), axes)
        output, lengths = module(x, torch.tensor(n))
    except ValueError as error:
        if isinstance(error, RefusedError) or "with_lengths needs" in str(error):
            raise DeclinedError(str(error)) from error
        raise
    results, lengths = tensors(output), tensors(lengths)
    return Ran(list(results.values()), list(map(lengths.get, results)), {}, output)


ENGINES = {"lengths": eager, "with_lengths": traced}
