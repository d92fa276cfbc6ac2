"""Runs a script on two real processes, as torchrun does."""

import os
import subprocess
import sys

import torch


def run_on_two_ranks(script, folder):
    """Return what each rank stored in `folder`, the script's argument, as `RANK.pt`."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment.pop("RFPAD_BEHAVIOR", None)
    run = subprocess.run(
        [*torchrun, *local, script, folder],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]
