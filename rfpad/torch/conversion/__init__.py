"""Turns the torch.nn layers of a model into rfpad's, and back.

A module keeps its identity and only changes its class. So its weights, hooks, parametrizations and
mode stay, and so does every reference to it.
"""

from rfpad.torch.conversion.converting import convert
from rfpad.torch.conversion.restoring import restore_behavior
from rfpad.torch.conversion.reverting import revert
from rfpad.torch.conversion.twins import _blank_twin  # noqa: F401  (pickles look for it here)

__all__ = ["convert", "restore_behavior", "revert"]
