"""The module names under which pickles know rfpad's layers.

A pickled model names the module of each class, and `torch.load` with `weights_only` compares that
name with the class's own. These names therefore stay fixed, wherever the code lives.
"""

import sys

from rfpad.torch import layers
from rfpad.torch.conversion import twins
from rfpad.torch.layers import conv, conv_transpose, pool

_STORED_NAMES = {
    conv: "rfpad.torch.conv",
    conv_transpose: "rfpad.torch.conv_transpose",
    pool: "rfpad.torch.pool",
}


def register() -> None:
    """Make the stored names importable, and make new pickles use them."""
    for module, stored_name in _STORED_NAMES.items():
        sys.modules[stored_name] = module
        for name in layers.__all__:
            if getattr(layers, name).__module__ == module.__name__:
                getattr(layers, name).__module__ = stored_name
    twins._blank_twin.__module__ = "rfpad.torch.conversion"
