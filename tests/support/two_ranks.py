"""Runs a module on two real processes."""

import os
import subprocess
import sys

import torch

from tests.support.shared import ROOT

TORCHRUN = (
    *("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)


def run_on_two_ranks(module, folder, launcher=()):
    """Return what each rank stored in `folder`, the module's argument, as `RANK.pt`.

    Without a launcher, the module starts its ranks itself.
    """
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment.pop("RFPAD_BEHAVIOR", None)
    run = subprocess.run(
        [sys.executable, *launcher, "-m", module.__name__, folder],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]
