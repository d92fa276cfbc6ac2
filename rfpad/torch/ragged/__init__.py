"""Gives each sequence of a padded batch the result that a model has for it alone.

The model sees a batch of one. Each of its tensors (`values`) stands for all sequences at once, and
each torch function on it (`dispatch`) is defined by a loop over them. `rules` compute the same
faster. Where the sequences disagree in Python code, the module that is running (`calls`) starts
again for each sequence (`fallback`). `boundary` converts from and to the user's padded tensors.
"""

from rfpad.torch.ragged import rules as rules
from rfpad.torch.ragged.attachment import attach
from rfpad.torch.ragged.boundary.outputs import lengths_of, mask_of
from rfpad.torch.ragged.mapping import batch_map
from rfpad.torch.ragged.scope import lengths

__all__ = ["attach", "batch_map", "lengths", "lengths_of", "mask_of"]
