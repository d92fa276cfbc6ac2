"""What the histories `returnn-torch` and `returnn-tf` share, and hooks into the real RETURNN.

The two histories themselves are in `returnn_torch` and `returnn_tf`, where stored pickles look.
"""

from rfpad.histories.returnn.behavior import ReturnnBehavior
from rfpad.histories.returnn.flags import VERSIONS

__all__ = ["VERSIONS", "ReturnnBehavior"]
