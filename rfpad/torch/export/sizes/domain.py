"""The lengths for which a trace holds.

Questions about formulas are decided on several thousand sample lengths. Whatever is concluded from
the samples becomes a requirement that each call checks, so no result depends on their being enough.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfpad.torch.export.refusal import NAME_THE_AXES, CannotFollowError
from rfpad.torch.export.sizes.evaluation import ON_ARRAYS, Evaluator
from rfpad.torch.export.sizes.formulas import SizeExpression, Term, at_least, equal, length, varies

Flags = NDArray[np.bool_]


class Samples:
    """Lengths from 1 to very long, with all remainders. The example's are the first."""

    def __init__(self, example: Sequence[int]) -> None:
        count = len(example)
        longest = max(2 ** min(24, 32 // count), 4 * max(example))
        spread = np.geomspace(1, longest, 200).astype(np.int64)[:, None] + np.arange(3)
        near = np.array(example)[:, None] + np.arange(-32, 33)
        powers = 2 ** np.arange(longest.bit_length())
        line = np.unique([*range(1, 1100), *spread.flat, *near[near > 0], *powers])
        points = [np.array([example]), np.repeat(line[:, None], count, 1)]
        if count > 1:
            for column in range(count):
                points.append(np.tile(example, (len(line), 1)))
                points[-1][:, column] = line
            random = np.random.default_rng(0)
            points += [random.choice(points, (1000, count)) for points in (line, line[:64])]
        self.points: NDArray[np.int64] = np.concatenate(points)
        self.lengths = [length(column, count) for column in range(count)]
        self._values = Evaluator(list(self.points.T), ON_ARRAYS)
        steps = np.eye(count, dtype=np.int64)
        self._next = [Evaluator(list((self.points + step).T), ON_ARRAYS) for step in steps]

    def __call__(self, term: Term) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            return np.broadcast_to(self._values(term), len(self.points))

    def shrinks(self, term: Term) -> Flags:
        """Where the term gets smaller if an input grows by a cell."""
        with np.errstate(all="ignore"):
            return np.any([entry(term) < self(term) for entry in self._next], axis=0)  # type: ignore[no-any-return]


class Domain:
    """What one trace has required of the lengths, and which questions the model has asked."""

    def __init__(self, samples: Samples, hint: int, place: Callable[[], str]) -> None:
        self.samples, self._hint, self.place = samples, hint, place
        self.valid: Flags = np.ones(len(samples.points), bool)
        self.requirements: dict[SizeExpression, str] = {}
        """Each condition that must hold, with the place that needs it."""
        self.answers: dict[SizeExpression, str] = {}
        """Each condition that steered the model's Python code, with its place."""
        self.elsewhere: Flags = np.zeros(len(samples.points), bool)
        """The samples for which the model's code takes another way before any op fails."""
        self.extents: dict[SizeExpression, None] = {}
        """The size of each ragged axis."""

    def hint(self, term: Term) -> Any:
        """The value at the lengths that are being traced."""
        return self.samples(term)[self._hint].item() if varies(term) else term

    def require(self, condition: Term) -> None:
        """Rule out the lengths at which the model itself would fail."""
        if not self.hint(condition):
            raise ValueError(f"the sizes do not fit: {condition} is needed")
        if varies(condition) and condition not in self.requirements:
            self.requirements[condition] = self.place()
            self.valid = self.valid & self.samples(condition)

    def always(self, condition: Term) -> bool:
        if not varies(condition):
            return bool(condition)
        if not self.samples(condition)[self.valid].all():
            return False
        self.require(condition)
        return True

    def ask(self, condition: Term, opposite: Term) -> bool:
        """Answer the model's question about the lengths, and note that it has asked."""
        answer = bool(self.hint(condition))
        held = condition if answer else opposite
        if varies(held) and held not in self.answers and not self.always(held):
            self.answers[held] = self.place()
            self.elsewhere = self.elsewhere | (self.valid & ~self.samples(held))
        return answer

    def settled(self, term: Term) -> Term:
        """The term as a plain number, if it has the same value at all lengths."""
        value = self.hint(term)
        return value if self.always(equal(term, value)) else term

    def same(self, a: Term, b: Term) -> Term:
        """The size of two axes that must be equally long."""
        if a == b:
            return a
        if self.hint(a) != self.hint(b):
            raise CannotFollowError(f"it broadcasts an axis of size {a} against one of size {b}")
        reach = self.samples.points[self.valid].max(0)
        self.require(equal(a, b))
        if varies(a) and varies(b):
            return a
        left = self.samples.points[self.valid].max(0)
        if (left < np.minimum(reach, 2 * self.samples.points[0])).any():
            ragged, fixed = (a, b) if varies(a) else (b, a)
            reason = f"it needs an axis of size {ragged} to have exactly {fixed} cells"
            raise CannotFollowError(reason, NAME_THE_AXES)
        return b if varies(a) else a

    def extent(self, size: Term) -> Term:
        """Check the size of an axis. The padded batch must have room for each row."""
        if not varies(size) or size in self.extents:
            return size
        if varies(size := self.settled(size)):
            if self.samples.shrinks(size)[self.valid].any():
                raise CannotFollowError(
                    f"it makes an axis of size {size}, which shrinks as n grows"
                )
            self.require(at_least(size, 0))
            self.extents[size] = None
        return size

    def maximum(self, a: Term, b: Term) -> Term:
        return self._choose("max", a, b)

    def minimum(self, a: Term, b: Term) -> Term:
        return self._choose("min", a, b)

    def _choose(self, op: str, a: Term, b: Term) -> Term:
        for high, low in ((a, b), (b, a)):
            if self.always(at_least(high, low)):
                return high if op == "max" else low
        a, b = sorted((a, b), key=lambda term: (not varies(term), str(term)))
        return SizeExpression(op, (a, b), a.kind)
