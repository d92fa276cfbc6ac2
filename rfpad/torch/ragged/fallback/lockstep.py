"""Advances the sequences together to each batch norm in training.

Each sequence has a thread, so that it can wait in the middle of the model's code. Only one thread
runs at a time, in a fixed order.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rfpad.torch.ragged.errors import LengthsError
from rfpad.torch.ragged.fallback.sequence_run import SequenceRun
from rfpad.torch.ragged.rules.norms import NormArguments, batch_norm_of_all


class _Cancelled(BaseException):
    """Another sequence has failed."""


class _Request(NamedTuple):
    x: Tensor
    given: NormArguments
    layer: nn.Module
    has_gradients: bool


class _Worker:
    def __init__(self, run: SequenceRun, work: Callable[[SequenceRun], None]) -> None:
        self.request: _Request | None = None
        self._run, self._work, self._settings = run, work, _thread_settings()
        self._normalized: Tensor | None = None
        self._error: BaseException | None = None
        self._turn, self._pause = threading.Semaphore(0), threading.Semaphore(0)
        run.meet, run.is_in_lockstep = self._meet, True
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

    def _meet(self, run: SequenceRun, x: Tensor, given: NormArguments) -> Tensor:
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


def run_in_lockstep(
    runs: Sequence[SequenceRun], work: Callable[[SequenceRun], None], module: nn.Module
) -> None:
    """Call `work` for each run. Each batch norm gets the cells of all sequences that reach it."""
    order = {each: place for place, each in enumerate(module.modules())}
    workers = [_Worker(run, work) for run in runs]
    try:
        for worker in workers:
            worker.advance()
        while waiting := {each: each.request for each in workers if each.request}:
            # Where the sequences take different branches, the later layers wait for the others.
            first = min(waiting.values(), key=lambda request: order.get(request.layer, -1))
            group = {each: own for each, own in waiting.items() if own.layer is first.layer}
            if not all(_is_same(own.given, first.given) for own in group.values()):
                raise LengthsError(
                    f"the sequences give one batch norm in {type(first.layer).__name__} different "
                    "weights, so it has no statistics for the batch. Use nn.BatchNorm layers."
                )
            for each in first.given.statistics:
                runs[0].batch.journal.save_tensor(each)
            with torch.set_grad_enabled(first.has_gradients):
                results = batch_norm_of_all([own.x for own in group.values()], first.given)
            for worker, result in zip(group, results, strict=True):
                worker.advance(result)
    finally:
        for worker in workers:
            while worker.request:
                worker.advance()


def _is_same(one: NormArguments, other: NormArguments) -> bool:
    return all(
        a is b or (a.equal(b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a == b)
        for a, b in zip(one, other, strict=True)
    )
