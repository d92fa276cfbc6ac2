"""`batch_map`: the results of a loop over inputs, computed in batches.

The loop is the definition. `planning` picks the inputs that gain from a batch, and `batched` runs
the function on them at once. A batch counts only if it has left the function's `state` as it was.
Every other input gets a plain call.
"""

from rfpad.torch.ragged.mapping.job import batch_map

__all__ = ["batch_map"]
