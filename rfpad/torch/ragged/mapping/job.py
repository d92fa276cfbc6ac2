"""Checks the arguments of `batch_map`, and gives each input to a batch or to a plain call."""

import contextlib
import operator
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from rfpad.torch.ragged import trees
from rfpad.torch.ragged.calls import patches
from rfpad.torch.ragged.mapping import batched, planning
from rfpad.torch.ragged.mapping.state import State
from rfpad.torch.ragged.values.batch import THREAD
from rfpad.torch.scopes import SCOPES

_Result = TypeVar("_Result")
Arguments = tuple[Any, ...]
"""Those of one call of the loop."""

_PLAIN_CALLS = 2
"""The first call measures the function and fills its caches. The second shows if it keeps state."""
_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.1


def batch_map(
    function: Callable[..., _Result], *inputs: Iterable[Any], batch_size: int | None = None
) -> list[_Result]:
    """Compute `[function(*args) for args in zip(*inputs)]` in batches.

    rfpad groups the inputs by size, pads them, runs the function and crops its results. Each result
    is that of the loop, up to rounding. Where a batch would give another result or save no time,
    rfpad calls the function on each input. Long work shows its progress on a terminal.

    Args:
        function: A module, a method or any other callable. Put what all calls share in a closure.
        *inputs: For each argument of the function, a list with its value in each call. A value is
            a tensor, just as you would pass it in the loop, or a container of tensors. The tensors
            of a list may differ in size on any axis.
        batch_size: The most inputs in one batch. rfpad also keeps each batch small enough to fit
            in memory. With 1, it runs the plain loop.

    Returns:
        The function's result for each input, in the given order.

    Raises:
        TypeError: If an input is a tensor, and not a list of them.
        ValueError: If the lists differ in length.

    Example:
        >>> model = torch.nn.MaxPool1d(2)
        >>> clips = [torch.tensor([[1.0, 2.0, 3.0, 4.0]]), torch.tensor([[6.0, 5.0]])]
        >>> [y.tolist() for y in rfpad.torch.batch_map(model, clips)]
        [[[2.0, 4.0]], [[6.0]]]
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}. Pass a model or a function.")
    calls, most = _calls(inputs), _checked_batch_size(batch_size)
    # Inside `lengths` or a compiler, the tensors are already batches or stand for them.
    is_nested = torch.compiler.is_compiling() or THREAD.call or THREAD.run or SCOPES.get()
    if is_nested:
        return [function(*call) for call in calls]
    with _progress(len(calls)) as show:
        job = _Job(function, calls, show)
        if most > 1 and len(calls) >= _PLAIN_CALLS + 2:
            job.run_batches(most)
        return job.finish()


def _calls(inputs: Sequence[Iterable[Any]]) -> list[Arguments]:
    if not inputs:
        raise TypeError("there is no input. Pass a list of tensors after the function.")
    for place, given in enumerate(inputs, 1):
        is_list = isinstance(given, Iterable) or hasattr(given, "__getitem__")  # as a Dataset is
        if not is_list or isinstance(given, Tensor | str | bytes | Mapping):
            raise TypeError(
                f"input {place} is a {type(given).__name__}. Pass a list with one value for each "
                "call. Put a value that all calls share in a closure, as in "
                "batch_map(lambda x: model(x, shared), xs)."
            )
    columns = [list(given) for given in inputs]
    counts = list(map(len, columns))
    if len(set(counts)) > 1:
        raise ValueError(f"the inputs have {counts} items. Give each list one item for each call.")
    return list(zip(*columns, strict=True))


def _checked_batch_size(batch_size: int | None) -> int:
    if batch_size is None:
        return planning.LARGEST_BATCH
    if isinstance(batch_size, bool) or not hasattr(batch_size, "__index__") or batch_size < 1:
        raise ValueError(f"batch_size is {batch_size!r}. Use a whole number from 1 on, or None.")
    return operator.index(batch_size)


class _Job:
    """One call of `batch_map`."""

    def __init__(
        self, function: Callable[..., Any], calls: list[Arguments], show: Callable[[int], None]
    ) -> None:
        self._function, self._calls, self._show = function, calls, show
        self._results: list[Any] = []
        """The results so far, in order."""
        self._ahead: dict[int, Any] = {}
        """Results of later calls, which hold as long as the function's state stays as it is."""
        self._state: State | None = None

    def run_batches(self, most: int) -> None:
        """Compute ahead as many results as batches can give."""
        profile = planning.Profile()
        with patches.without_compiler(), profile:
            self._call_next()
        planner = planning.Planner(profile, self._calls, _PLAIN_CALLS, most)
        if not planner.has_batches:
            return
        self._state = state = State(self._function)
        if not state.is_visible or state.has_memory_in(profile.written):
            return
        if any(id(tensor) in state.objects for tensor in trees.tensors_in(self._calls)):
            return  # The function could look an input up, or compare it with another by identity.
        if self._next_call_changes(state):
            return
        credit = 0
        for places in planner.batches():
            calls = [self._calls[place] for place in places]
            try:
                outcome = batched.run(self._function, calls, state, profile.devices)
            except torch.OutOfMemoryError:
                planner.split_last_batch()
                continue
            except batched.OrderMattersError:
                self._ahead.clear()
                return
            # A batch that fails has cost time, so most of them must succeed.
            credit += -1 if outcome is None else 1
            if credit < 0:
                return
            if outcome is not None:
                self._ahead.update(zip(places, outcome.results, strict=True))
                planner.learn(outcome.largest_bytes)
                self._show(len(self._results) + len(self._ahead))

    def finish(self) -> list[Any]:
        while (place := len(self._results)) < len(self._calls):
            if place in self._ahead:
                self._results.append(self._ahead.pop(place))
                continue
            if not self._ahead or self._state is None:
                self._call_next()
            elif self._next_call_changes(self._state):
                self._ahead.clear()
        return self._results

    def _next_call_changes(self, state: State) -> bool:
        versions = state.versions()
        self._call_next()
        return state.has_changed() or state.versions() != versions

    def _call_next(self) -> None:
        place = len(self._results)
        try:
            self._results.append(self._function(*self._calls[place]))
        except Exception as error:
            error.add_note(f"batch_map was calling the function on the inputs at index {place}.")
            raise
        self._show(len(self._results) + len(self._ahead))


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """A function that shows how many results there are, once the work turns out to be long."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda done: None
        return
    due, bar = time.monotonic() + _QUIET_SECONDS, None

    def show(done: int) -> None:
        nonlocal due, bar
        if time.monotonic() >= due:
            bar = bar or stack.enter_context(_bar(total))
            bar.update(bar.task_ids[0], completed=done, refresh=True)
            due = time.monotonic() + _REDRAW_SECONDS

    with contextlib.ExitStack() as stack:
        yield show


def _bar(total: int) -> Any:
    from rich import console, progress

    bar = progress.Progress(
        "batch_map",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("", total=total)
    return bar
