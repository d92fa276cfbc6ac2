"""Advances the runs of a module together to each batch norm in training.

Each run has a thread, so that it can wait in the middle of the model's code. Only one thread
runs at a time, in a fixed order.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from rfpad.torch.layers import kinds
from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.fallback.group_run import GroupRun
from rfpad.torch.ragged.fallback.sequence_run import SequenceRun
from rfpad.torch.ragged.rules.norms import NormArguments, batch_norm_of_all

_Run = TypeVar("_Run", SequenceRun, GroupRun)


class _NeedsLockstep(BaseException):
    """A run has reached a batch norm in training that no module showed."""


class _Cancelled(BaseException):
    """Another sequence has failed."""


class _Request(NamedTuple):
    x: Tensor
    given: NormArguments
    layer: nn.Module
    has_gradients: bool


class _Worker:
    def __init__(self, run: SequenceRun | GroupRun, work: Callable[[Any], None]) -> None:
        self.request: _Request | None = None
        self._run, self._work, self._settings = run, work, _thread_settings()
        self._normalized: Tensor | None = None
        self._error: BaseException | None = None
        self._turn, self._pause = threading.Semaphore(0), threading.Semaphore(0)
        run.meet, run.skips_checkpoints = self._meet, True
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=[self._main], daemon=True)

    def _main(self) -> None:
        try:
            self._turn.acquire()
            with contextlib.ExitStack() as stack:
                for setting in self._settings:
                    stack.enter_context(setting())
                self._work(self._run)
        except BaseException as error:
            self._error = error
        finally:
            self._pause.release()

    def _meet(self, run: SequenceRun | GroupRun, x: Tensor, given: NormArguments) -> Tensor:
        run.suspend()
        self.request = _Request(x, given, run.stack[-1], torch.is_grad_enabled())
        self._pause.release()
        self._turn.acquire()
        run.resume()
        if self._normalized is None:
            raise _Cancelled
        return self._normalized

    def advance(self, normalized: Tensor | None = None) -> None:
        """Let the sequence run until it waits or ends. A waiting one needs `normalized`."""
        self.request, self._normalized = None, normalized
        if self._thread.ident is None:
            self._thread.start()
        self._turn.release()
        self._pause.acquire()
        if self._error is not None and not isinstance(self._error, _Cancelled):
            raise self._error


def _thread_settings() -> list[Callable[[], Any]]:
    """torch keeps these for each thread."""
    settings: list[Callable[[], Any]] = [
        functools.partial(torch.inference_mode, torch.is_inference_mode_enabled()),
        functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()),
    ]
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
        settings.append(functools.partial(torch.autocast, device, torch.get_autocast_dtype(device)))
    if torch.cuda.is_initialized():
        stream = torch.cuda.current_stream()
        settings += [lambda: torch.cuda.device(stream.device), lambda: torch.cuda.stream(stream)]
    return settings


def run_all(
    new_runs: Callable[[], list[_Run]], work: Callable[[_Run], None], module: nn.Module
) -> list[_Run]:
    """Call `work` for each run. A batch norm gets the cells of all sequences that reach it."""
    runs = new_runs()
    is_alone = runs[0].batch.count == 1
    layers = [] if is_alone else list(module.modules())
    if any(map(_hides_batch_statistics, layers)):
        raise LengthsError(
            "a scripted module has a batch norm in training, which rfpad cannot give the "
            "statistics of the whole batch. Use the plain module, or call eval()."
        )
    if not any(map(kinds.uses_batch_statistics, layers)):
        with contextlib.suppress(_NeedsLockstep):
            for run in runs:
                run.meet = None if is_alone else _ask_for_lockstep
                work(run)
            return runs
        runs = new_runs()
    _run_in_lockstep(runs, work, module)
    return runs


def _ask_for_lockstep(run: Any, x: Tensor, given: NormArguments) -> NoReturn:
    raise _NeedsLockstep


def _hides_batch_statistics(layer: nn.Module) -> bool:
    is_scripted = isinstance(layer, torch.jit.ScriptModule)
    return is_scripted and "BatchNorm" in getattr(layer, "original_name", "") and layer.training


def _run_in_lockstep(runs: Sequence[_Run], work: Callable[[_Run], None], module: nn.Module) -> None:
    order = {layer: place for place, layer in enumerate(module.modules())}
    workers = [_Worker(run, work) for run in runs]
    try:
        for worker in workers:
            worker.advance()
        while waiting := {worker: worker.request for worker in workers if worker.request}:
            # Where the sequences take different branches, the later layers wait for the others.
            first = min(waiting.values(), key=lambda request: order.get(request.layer, -1))
            group = {worker: own for worker, own in waiting.items() if own.layer is first.layer}
            if not all(_is_same(own.given, first.given) for own in group.values()):
                raise LengthsError(
                    f"the sequences give one batch norm in {type(first.layer).__name__} different "
                    "weights, so it has no statistics for the batch. Use nn.BatchNorm layers."
                )
            for statistic in first.given.statistics:
                runs[0].batch.journal.save_tensor(statistic)
            with torch.set_grad_enabled(first.has_gradients):
                results = batch_norm_of_all([own.x for own in group.values()], first.given)
                results = [y.clone(memory_format=torch.contiguous_format) for y in results]
            for worker, result in zip(group, results, strict=True):
                worker.advance(result)
    finally:
        for worker in workers:
            while worker.request:
                worker.advance()
        for run in runs:
            run.meet = None  # or the run and its worker would keep each other's tensors alive


def _is_same(one: NormArguments, other: NormArguments) -> bool:
    return all(
        a is b or (a.equal(b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a == b)
        for a, b in zip(one, other, strict=True)
    )
