"""Runs one architecture on its five batches, through `lengths` or through `torch.export`."""

from dataclasses import dataclass, field, replace

import torch
from torch.nn.functional import pad

import rfpad.torch
from rfpad.torch.export.refusal import RefusedError
from tests.survey.comparison import differences, tensors


@dataclass
class Outcome:
    wrong: list[str] = field(default_factory=list)  # How results differ from those alone
    one_by_one: dict[str, str] = field(default_factory=dict)
    refused: str = ""


@torch.no_grad()
def through_lengths(architecture):
    model, outcome = architecture.build(), Outcome()
    for batch in architecture.batches():
        alone = architecture.alone(model, batch)
        with rfpad.torch.lengths(model, batch.n, axes=batch.axes, side=batch.side) as scope:
            y = architecture.call(model, batch)
        lengths = {path: rfpad.torch.lengths_of(each) for path, each in tensors(y).items()}
        outcome.wrong += differences(y, alone, architecture.tolerance, batch.side, lengths)
        outcome.one_by_one |= scope.one_by_one
    return outcome


class OneArgument(torch.nn.Module):
    """A model with its other arguments fixed, which is what `with_lengths` takes."""

    def __init__(self, model, options, others):
        super().__init__()
        self.model, self.options = model, options
        self.others = {name: value[:1] for name, value in others.items()}

    def forward(self, x):
        others = {name: value.expand(x.shape[0], -1) for name, value in self.others.items()}
        return self.model(x, **others, **self.options)


# torch.export needs two cells on each axis of the padded batch, and these end with one.
EXTRA_PADDING = {"ConvNext": 32, "ConvNextV2": 32}


@torch.no_grad()
def through_export(architecture, eagerly=False):
    """Export once, and run five batches of other sizes. Padding is on the right, with no mask."""
    architecture = replace(architecture, side="right", mask="")
    example = architecture.batch(seed=99, rows=2)
    model = OneArgument(architecture.build(), architecture.options, example.others)
    try:
        module = rfpad.torch.with_lengths(model, example.x, axes=example.axes)
    except RefusedError as error:
        return Outcome(refused=str(error))
    extra = (0, EXTRA_PADDING.get(architecture.name, 0)) * len(example.axes)
    dynamic = torch.export.Dim.DYNAMIC
    shapes = (dict.fromkeys((0, *example.axes), dynamic), {0: dynamic})
    if not eagerly:
        module = torch.export.export(
            module, (pad(example.x, extra), example.n), dynamic_shapes=shapes
        ).module()
    outcome = Outcome()
    for batch in architecture.batches():
        alone = [model(batch.alone(row)[0]) for row in range(len(batch.x))]
        y, lengths = module(pad(batch.x, extra), batch.n)
        outcome.wrong += differences(y, alone, architecture.tolerance, lengths=tensors(lengths))
    return outcome
