"""The batched form of torch's functions. Importing this package registers the rules."""

from rfpad.torch.ragged.rules import (
    attention,
    elementwise,
    factories,
    fourier,
    gathering,
    indexing,
    joining,
    losses,
    norms,
    products,
    queries,
    recurrent,
    reductions,
    resampling,
    reshaping,
    windows,
)

__all__ = [
    "attention",
    "elementwise",
    "factories",
    "fourier",
    "gathering",
    "indexing",
    "joining",
    "losses",
    "norms",
    "products",
    "queries",
    "recurrent",
    "reductions",
    "resampling",
    "reshaping",
    "windows",
]
