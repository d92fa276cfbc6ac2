"""Saves and loads checkpoints on two ranks. `test_checkpoints.py` starts it."""

import functools
import sys
import warnings
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rfpad
import rfpad.torch as rt
from tests.support.forks import in_forks

X = torch.tensor([[[-1.0, -2.0, -3.0, -4.0]]])
FROM_RANK_0 = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
WRAPPERS = ["plain", "ddp", "compiled", "compiled ddp", "sharded", "recomputed and sharded"]


def network(version, weight, layers=rt):
    with rfpad.behavior(version):
        model = nn.Sequential(
            layers.Conv1d(1, 2, 3, padding=1, bias=False), layers.MaxPool1d(2, 2, 1)
        )
    nn.init.constant_(model[0].weight, weight)
    return model


def wrap(model, wrapper):
    if "recomputed" in wrapper:
        model[0] = checkpoint_wrapper(model[0])
    if "sharded" in wrapper:
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    if "ddp" in wrapper:
        model = DistributedDataParallel(model)
    return torch.compile(model, backend="eager") if "compiled" in wrapper else model


def load_own_state(model, folder):
    set_model_state_dict(model, get_model_state_dict(model))


def load_from_rank_0(model, folder, layers=rt):
    state = network(2, 1, layers).state_dict() if distributed.get_rank() == 0 else {}
    set_model_state_dict(model, state, options=FROM_RANK_0)


def load_stock_from_rank_0(model, folder):
    load_from_rank_0(model, folder, nn)


def load_folder(model, folder, name="ours"):
    state = get_model_state_dict(model)
    checkpoint.load({"model": state}, checkpoint_id=folder / name)
    set_model_state_dict(model, state)


def load_stock_folder(model, folder):
    load_folder(model, folder, "stock")


def load_in_place(model, folder):
    checkpoint.load({"model": get_model_state_dict(model)}, checkpoint_id=folder / "ours")


def load_with_optimizer(model, folder):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state, optimizer_state = get_state_dict(model, optimizer)
    checkpoint.load({"model": state}, checkpoint_id=folder / "ours")
    set_state_dict(model, optimizer, model_state_dict=state, optim_state_dict=optimizer_state)


LOADERS = [
    load_own_state,
    load_from_rank_0,
    load_stock_from_rank_0,
    load_folder,
    load_stock_folder,
    load_in_place,
    load_with_optimizer,
]


def outcome(model, load, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            load(model, folder)
            with torch.no_grad():
                y = model(X)[0, 0].tolist()
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    versions = [each.behavior.version for each in model.modules() if "behavior" in vars(each)]
    warned = any(each.category is rfpad.BehaviorWarning for each in caught)
    return {"y": y, "versions": versions, "warned": warned}


def main(folder, rank):
    if not hasattr(torch.cpu.Stream, "record_event"):  # sharding on a CPU needs these in torch 2.6
        torch.cpu.Stream.record_event = lambda self: torch.cpu.Event()
        torch.cpu.Stream.wait_event = lambda self, event: None
    distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    for name, layers in ("ours", rt), ("stock", nn):
        state = get_model_state_dict(wrap(network(2, 1, layers), "sharded"))
        checkpoint.save({"model": state}, checkpoint_id=folder / name)

    results = {}
    for wrapper in WRAPPERS:
        for load in LOADERS:
            torch.compiler.reset()
            results[wrapper, load.__name__] = outcome(wrap(network(5, 2), wrapper), load, folder)
    given = wrap(rt.convert(network(5, 2, nn), 5), "sharded")
    results["given"] = outcome(given, load_from_rank_0, folder)
    converted_late = rt.convert(wrap(network(5, 2, nn), "sharded"), 5)
    results["converted late"] = outcome(converted_late, load_stock_folder, folder)
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    in_forks(*[({}, functools.partial(main, Path(sys.argv[1]), rank)) for rank in range(2)])
