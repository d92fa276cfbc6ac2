"""Says why a model has no result for its sequences alone, and what to do about it."""

from rfpad.torch.ragged import places
from rfpad.torch.ragged.boundary.samples import Sampler
from rfpad.torch.ragged.boundary.splitting import Splitter
from rfpad.torch.ragged.errors import LengthsError, UnjoinableError


def unjoinable(splitter: Splitter, reason: str, line: str, failure: str) -> LengthsError:
    """The model ran for each sequence, but the results or their side effects cannot be joined."""
    pairs = zip(splitter.arguments.leaves, splitter.chosen, strict=True)
    lists = [leaf.argument for leaf, r in pairs if type(leaf.value) is list and not r.is_whole]
    advice = "Return tensors with a row for each sequence, and combine them outside the model."
    if lists:
        advice = (
            f"If it computes a loss from {lists[0]}, call it without {lists[0]}, and compute the "
            f"loss from its results. Otherwise: {advice}"
        )
    return UnjoinableError(
        f"the model has to run once per sequence, because {reason}{places.at(line)}. That fails: "
        f"{failure}. {advice}"
    )


def of_sequence(
    splitter: Splitter, sampler: Sampler, row: int, error: BaseException
) -> BaseException:
    """The error to raise if one sequence alone raises this one."""
    lengths = splitter.ragged.lengths[row].tolist()
    raises = f"raises {error!r}{places.at(places.line_of_error(error))}"
    if lengths != splitter.sizes and sampler.outcome(splitter.alone(row, lengths=splitter.sizes)):
        explained = LengthsError(
            f"sequence {row} has no result alone: the model runs at the padded size "
            f"{splitter.sizes}, but at the size {lengths} it {raises}. If the model needs its "
            "padding, no sequence could run alone; call it outside lengths, or remove() the "
            "attachment."
        )
    elif splitter.count > 1 and sampler.outcome(splitter.whole(), is_stock=True):
        triples = zip(splitter.arguments.leaves, splitter.batch_axes, splitter.chosen, strict=True)
        advice = "".join(
            f'If all sequences share {leaf.name}, pass shared=("{leaf.name}",) to rfpad. '
            for leaf, axes, reading in triples
            if None in axes and reading.batch_axis is not None
        )
        explained = LengthsError(
            f"sequence {row} has no result alone: the model runs on the whole batch, but on a "
            f"batch of one it {raises}. {advice}If it keeps a tensor with a row for each sequence, "
            "pass that as an argument. If it needs the other rows, call it outside lengths, or "
            "remove() the attachment."
        )
    else:
        return error
    explained.__cause__ = error
    return explained
