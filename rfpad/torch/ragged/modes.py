"""Tells rfpad's own function modes from the user's, such as that of `with torch.device(...)`."""

from torch.overrides import TorchFunctionMode


class OwnMode(TorchFunctionMode):
    """`thread.watched_by` swaps one of these for another, and leaves all others alone."""
