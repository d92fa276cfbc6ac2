"""A training script for torchrun. `test_ranks.py` starts it, and reads what each rank stores."""

import contextlib
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import rfpad
import rfpad.torch as rt


class Model(nn.Module):
    def __init__(self, behavior):
        super().__init__()
        torch.manual_seed(0)
        self.conv = rt.Conv1d(2, 3, 4, 2, "same", behavior=behavior)
        self.pool = rt.GlobalAvgPool(behavior=5)

    def forward(self, x, lengths):
        x, lengths = self.conv(x, lengths)
        return self.pool(x.tanh(), lengths)[0]


def train(model, rank=0, ranks=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    generator = torch.Generator().manual_seed(1)
    for _ in range(5):
        x = torch.randn(4, 2, 12, generator=generator)[rank::ranks]
        lengths = torch.randint(1, 13, (4,), generator=generator)[rank::ranks]
        optimizer.zero_grad()
        # Each rank pads to its own longest sequence.
        (model(x[..., : lengths.max()], lengths) - 1).square().mean().backward()
        optimizer.step()


def refusal(model):
    try:
        DistributedDataParallel(model)
    except rfpad.ConfigError as error:
        return str(error)
    finally:
        distributed.barrier()
    return None


def main():
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    # In these three cases, rank 1 has only imported rfpad.
    stock, results = nn.Sequential(nn.Conv1d(1, 1, 3)), {}
    with rfpad.behavior(5) if rank == 0 else contextlib.nullcontext():
        results["only rank 0 chose"] = refusal(stock)
    results["stock on both"] = refusal(stock)
    results["only rank 0 converted"] = refusal(rt.convert(stock) if rank == 0 else stock)

    results["layers"] = refusal(Model(4 + rank))
    with rfpad.behavior(1 + rank):
        results["ops"] = refusal(Model(5))

    model = Model(5)
    wrapped = DistributedDataParallel(model)
    if rank == 0:  # one rank may run a model by itself
        model(torch.ones(1, 2, 3), [3])
    train(wrapped, rank, 2)
    torch.save(results | {"weights": model.state_dict()}, Path(sys.argv[1]) / f"{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
