"""Taking two snapshots and comparing them."""

import torch
from torch import nn

import rfpad


class Function(nn.Module):
    """A module whose own code is a function. It gets the module and the call's arguments."""

    def __init__(self, code, **children):
        super().__init__()
        self.code = code
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        return self.code(self, *args, **kwargs)


def compare_runs(folder, old, new, **options):
    """Compare the snapshots of two functions, each run from the same seed."""
    paths = folder / "old.snapshot", folder / "new.snapshot"
    for path, run in zip(paths, (old, new), strict=True):
        torch.manual_seed(0)
        with rfpad.snapshot(path):
            run()
    return rfpad.compare(*paths, **options)
