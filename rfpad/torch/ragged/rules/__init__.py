"""The batched form of torch's functions. Importing this package registers the rules."""

from rfpad.torch.ragged.rules import (  # noqa: F401
    attention,
    convolutions,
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
