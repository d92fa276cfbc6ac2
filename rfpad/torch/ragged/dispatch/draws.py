"""Notices the random draws of torch, NumPy and Python.

A model draws some numbers for each row, and others once for the batch. It sees a batch of one, so
the two look alike wherever it has made a plain number of the batch size.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from rfpad.torch.ragged.dispatch.registry import name_of
from rfpad.torch.ragged.places import current_site
from rfpad.torch.ragged.values.batch import THREAD

_OF_TORCH = """
    rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial
    poisson binomial uniform random exponential geometric log_normal cauchy gumbel_softmax
    standard_gamma sample_dirichlet kaiming_uniform
"""
_OF_PYTHON = """
    random uniform randint randrange choice choices sample shuffle gauss normalvariate betavariate
    expovariate triangular getrandbits gammavariate lognormvariate paretovariate weibullvariate
"""
_OF_NUMPY = """
    rand randn randint random random_sample ranf sample uniform normal standard_normal choice
    permutation shuffle binomial beta gamma poisson exponential geometric dirichlet multinomial
    laplace logistic lognormal gumbel triangular multivariate_normal chisquare pareto power rayleigh
    weibull zipf vonmises wald standard_cauchy standard_exponential standard_gamma standard_t
"""
UNSURE = "it draws random numbers after it has made a number of the batch size"


class Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


def _torch_state() -> list[Any]:
    """For the host and each accelerator in use, a function that sets its state, and that state."""
    states: list[Any] = [(torch.set_rng_state, torch.get_rng_state())]
    kinds: tuple[Any, ...] = torch.cuda, torch.xpu
    for kind in kinds:
        if kind.is_initialized():
            states.append((kind.set_rng_state_all, kind.get_rng_state_all()))
    if torch.backends.mps.is_available():
        states.append((torch.mps.set_rng_state, torch.mps.get_rng_state()))
    return states


def _set_torch_state(states: list[Any]) -> None:
    for set_state, state in states:
        set_state(state)


TORCH = Generator(_torch_state, _set_torch_state)
NUMPY = Generator(np.random.get_state, np.random.set_state)
PYTHON = Generator(random.getstate, random.setstate)


@contextlib.contextmanager
def kept(*generators: Generator) -> Iterator[None]:
    """Put the generators back afterwards. By default that is all of them."""
    states = [(source, source.get_state()) for source in generators or (TORCH, NUMPY, PYTHON)]
    try:
        yield
    finally:
        for source, state in states:
            source.set_state(state)


@functools.lru_cache(maxsize=4096)
def is_draw(func: Any) -> bool:
    return name_of(func).strip("_") in _OF_TORCH.split()


@functools.lru_cache(maxsize=4096)
def is_dropout(func: Any) -> bool:
    return "dropout" in name_of(func)


def without_dropout(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of a torch function, with its dropout switched off."""
    if func is functional.scaled_dot_product_attention:
        is_named = len(args) < 5
        return (args, kwargs | {"dropout_p": 0.0}) if is_named else (_zeroed(args, 4), kwargs)
    if func in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
        return _zeroed(args, 6 if isinstance(args[3], list | tuple) else 5), kwargs
    return args, kwargs | {"training": False} if kwargs.get("training") else kwargs


def _zeroed(args: Any, place: int) -> Any:
    return *args[:place], 0.0, *args[place + 1 :]


def generator_of(kwargs: dict[str, Any]) -> Generator:
    """The generator that a torch function draws from."""
    own = kwargs.get("generator")
    return TORCH if own is None else Generator(own.get_state, own.set_state)


def note_draw(*, for_each_row: bool) -> None:
    """Record how a followed model has drawn numbers that may be meant for its rows."""
    batch = THREAD.batch
    if batch is not None and batch.whole is not batch:
        batch.diverge("it draws random numbers for the whole batch")
    if batch is not None and batch.size_was_read and batch.is_one_call:
        site = current_site()
        batch.unsure_draws[site] = for_each_row
        if batch.draws_once.get(site) == for_each_row:
            batch.diverge(UNSURE, whole_model=True)


def replacements() -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
    """The functions of NumPy and Python to wrap while a scope is open."""
    for owner, names, source in (random, _OF_PYTHON, PYTHON), (np.random, _OF_NUMPY, NUMPY):
        for name in names.split():
            yield owner, name, functools.partial(_noticing, source)


@functools.lru_cache(maxsize=256)
def _noticing(source: Generator, original: Any) -> Any:
    @functools.wraps(original)
    def draw(*args: Any, **kwargs: Any) -> Any:
        if (run := THREAD.run) is not None:
            if run.observe is not None:
                run.observe(original, (), [])
            return run.draws.make(source, lambda: original(*args, **kwargs), args)
        result = original(*args, **kwargs)
        note_draw(for_each_row=False)
        return result

    return draw
