"""`batch_dependence`: run a batch and each of its sequences alone, and compare every module."""

import contextlib
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rfpad.measure.dependence import (
    Comparison,
    DependenceReport,
    LayerError,
    first_difference,
    rounding,
    worst,
)
from rfpad.torch.whole_model import scope
from rfpad.torch.whole_model.causes import Suspect, explain
from rfpad.torch.whole_model.layout import Counts, LengthsError
from rfpad.torch.whole_model.opening import Axes, Opening, read_lengths
from rfpad.torch.whole_model.runner import Key, Runner, Seen, Sink, evaluation


def batch_dependence(
    model: nn.Module,
    x: Tensor,
    n: Any,
    /,
    *args: Any,
    axes: Axes = None,
    tolerance: float | None = None,
    **kwargs: Any,
) -> DependenceReport:
    """Find the first module whose result for a sequence depends on the rest of the batch.

    It runs `model(x, *args, **kwargs)`, and then each sequence alone, cut to its length in `n`.
    Further tensors, such as an attention mask, are cut along with `x`. Inside `lengths`, the batch
    runs as it does there. Dropout is off; a batch norm keeps its mode. The model and the random
    state are left as they were.

    `axes` is as for `lengths`. `tolerance` is the relative error that counts as rounding; by
    default it follows from the coarsest float type seen. It is 1e-4 for float32, and more for a
    layer that is measured to amplify rounding.
    """
    scope.check_model(model)
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}. Pass the model's first input, a tensor.")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance}. Use a number of 0 or more.")
    counts, active = read_lengths(n), scope.scope_of(model)
    if not counts.all(1).any():
        raise LengthsError("every sequence in n is empty, so there is nothing to compare.")
    runner = Runner(model)
    with evaluation(model):
        axes = active.axes if axes is None and active else axes
        ragged = _ragged_axes(runner, x, counts, axes, args, kwargs)
        batched: dict[Key, Seen] = {}
        runner.run((x, *args), kwargs, batched.__setitem__)
        sequences = _Sequences(runner, x, counts, ragged, args, kwargs, tolerance)
        errors = sequences.compare(batched)
        layers = _by_layer(batched, errors)
        skipped = tuple(
            dict.fromkeys(k[0] for k in batched if k not in layers and batched[k].values)
        )
        if not layers:
            raise LengthsError(
                "no module's result in the batch lines up with its result alone. Check that n "
                "belongs to the model's first input, and name its axes with axes=."
            )
        if tolerance is None:
            layers = sequences.excusing_rounding(layers)
        first = first_difference(list(layers.values()))
        if first is None:
            return DependenceReport(tuple(layers.values()), skipped=skipped)
        key = next(key for key, layer in layers.items() if layer is first)
        inputs: dict[Key, Seen] = {}
        runner.run((x, *args), kwargs, inputs.__setitem__, input_of=key)
        moved = sequences.compare(inputs, input_of=key, only=first.sequence).get(key, [])
    seen = batched[key]
    caller = seen.caller if any(each.differs for each in moved) else None
    inside = None if caller is None else (caller, model.get_submodule(caller))
    suspect = Suspect(seen.module, inside, is_scoped=bool(scope.SCOPES.get()))
    return DependenceReport(tuple(layers.values()), *explain(suspect), skipped=skipped)


def _by_layer(
    batched: dict[Key, Seen], errors: dict[Key, list[LayerError]]
) -> dict[Key, LayerError]:
    """An RNN returns its last state whether or not it is used, so alone that proves nothing."""
    layers = {key: worst(errors[key]) for key in batched if errors.get(key)}
    if layers and not list(layers.values())[-1].differs:
        for key in layers:
            if isinstance(batched[key].module, nn.RNNBase):
                layers[key] = worst(errors[key][:: len(batched[key].values)])
    return layers


class _Sequences(NamedTuple):
    """The model's arguments, to be cut into sequences."""

    runner: Runner
    x: Tensor
    lengths: Counts
    axes: tuple[int, ...]
    args: Any
    kwargs: Any
    tolerance: float | None

    def compare(
        self, batched: dict[Key, Seen], input_of: Key | None = None, only: int | None = None
    ) -> dict[Key, list[LayerError]]:
        errors: dict[Key, list[LayerError]] = {}
        for row in np.flatnonzero(self.lengths.all(1)).tolist() if only is None else [only]:
            x = self._sequence(row)
            comparison = Comparison(row, self.x.shape, x.shape)
            self._run(x, row, self._comparing(comparison, batched, errors), input_of)
        return errors

    def excusing_rounding(self, layers: dict[Key, LayerError]) -> dict[Key, LayerError]:
        """A layer can blow rounding errors up, as attention with huge scores does.

        So a small difference only counts if the input's last bit moves that layer much less.
        """
        first, most = first_difference(list(layers.values())), 100 * rounding(self.runner.eps)
        if first is None or first.error > most or not self.x.is_floating_point():
            return layers
        x = self._sequence(first.sequence)
        alone: dict[Key, Seen] = {}
        noise: dict[Key, list[LayerError]] = {}
        self._run(x, first.sequence, alone.__setitem__)
        sink = self._comparing(Comparison(0, x.shape, x.shape), alone, noise)
        self._run(x * (1 + torch.finfo(x.dtype).eps), first.sequence, sink)
        allowed = {key: min(most, 8 * worst(each).error) for key, each in noise.items()}
        return {
            key: layer._replace(differs=layer.differs and layer.error > allowed.get(key, 0))
            for key, layer in layers.items()
        }

    def _sequence(self, row: int) -> Tensor:
        x = self.x[row : row + 1]
        for axis, length in zip(self.axes, self.lengths[row].tolist(), strict=True):
            x = x.narrow(axis, 0, length)
        return x

    def _comparing(
        self, comparison: Comparison, batched: dict[Key, Seen], errors: dict[Key, list[LayerError]]
    ) -> Sink:
        def sink(key: Key, alone: Seen) -> None:
            allowed = rounding(self.runner.eps) if self.tolerance is None else self.tolerance
            together = batched[key].values if key in batched else []
            for pair in zip(together, alone.values, strict=False):
                if error := comparison.compare(key[0], type(alone.module).__name__, *pair, allowed):
                    errors.setdefault(key, []).append(error)

        return sink

    def _run(self, x: Tensor, row: int, sink: Sink, input_of: Key | None = None) -> None:
        def own(value: Any) -> Any:
            if self._is_lengths(value):
                return value[row : row + 1]
            return scope.map_tensors(value, lambda t: x if t is self.x else self._cut(t, row))

        args, kwargs = map(own, self.args), {key: own(each) for key, each in self.kwargs.items()}
        try:
            with scope.using(()):
                self.runner.run((x, *args), kwargs, sink, input_of)
        except Exception as error:
            error.add_note(f"batch_dependence was running sequence {row} alone: {list(x.shape)}")
            raise

    def _is_lengths(self, value: Any) -> bool:
        """Whether the model is given `n` itself, in a list or an array."""
        if not isinstance(value, list | tuple | np.ndarray):
            return False
        try:
            return np.array_equal(read_lengths(value), self.lengths)
        except LengthsError:
            return False

    def _cut(self, other: Tensor, row: int) -> Tensor:
        """Cut another input where it has the batch's size in front, or a ragged axis's size."""
        shares = self.lengths[:, 0] / self.x.shape[self.axes[0]]
        if other.shape == shares.shape and np.allclose(other.tolist(), shares):
            return other.new_ones(1)  # relative lengths: alone, a sequence fills its batch
        has_rows = other.dim() > 0 and len(other) == len(self.x)
        other = other[row : row + 1] if has_rows else other
        sizes = [self.x.shape[axis] for axis in self.axes]
        places = [i for i in range(int(has_rows), other.dim()) if other.shape[i] in sizes]
        is_like_x = other.shape[1:] == self.x.shape[1:] and other.is_floating_point()
        if is_like_x:
            places = list(self.axes)
        elif [other.shape[place] for place in places[-len(sizes) :]] == sizes and len(sizes) > 1:
            places = places[-len(sizes) :]
        for turn, place in enumerate(places):
            column = turn if len(places) == len(sizes) else sizes.index(other.shape[place])
            other = other.narrow(place, 0, int(self.lengths[row, column]))
        return other


def _ragged_axes(
    runner: Runner, x: Tensor, lengths: Counts, axes: Axes, args: Any, kwargs: Any
) -> tuple[int, ...]:
    """Where the shape leaves a doubt, a trial run lets the first layers settle it."""
    opening = Opening(x.shape, lengths, axes)
    if opening.is_made:
        return opening.axes
    with scope.using(()), scope.lengths(runner.model, lengths), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        openings = scope.SCOPES.get()[-1].openings

        def stop_when_settled(key: Key, seen: Seen) -> None:
            if openings[0].is_made:
                raise LengthsError

        with contextlib.suppress(LengthsError):
            runner.run((x, *args), kwargs, stop_when_settled)
    return openings[0].axes
