"""Ranks that build a `DistributedDataParallel` model must agree on behavior.

Each rank posts its behaviors in the process group's key-value store before the wrapper's own first
collective, and reads the others' after it. rfpad adds no collective and waits for no key, so a rank
that does not take part cannot make the others hang.
"""

import collections
import hashlib
import json
from typing import Any

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from behavior_versions.errors import printable
from rfpad.core.settings import SETTING
from rfpad.torch.base import VersionedLayer
from rfpad.torch.record import BehaviorMismatchError

_PROCESS = "ops called without behavior="
_MOST_PLACES = 5
_models_wrapped: collections.Counter[str] = collections.Counter()


def compare_ranks_when_wrapped(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    """A module registration hook. It acts when `DistributedDataParallel` takes its model."""
    if not isinstance(wrapper, DistributedDataParallel) or name != "module" or model is None:
        return
    if hasattr(wrapper, "reducer"):
        return  # the wrapper is already built, and the other ranks may be anywhere
    group: Any = wrapper.process_group
    if not _has_store(group):
        return
    _models_wrapped[group.group_name] += 1
    prefix = f"rfpad/{_models_wrapped[group.group_name]}"
    store = distributed.PrefixStore(prefix, group.get_group_store())  # type: ignore[attr-defined]
    report = json.dumps(_behaviors(model), sort_keys=True)
    store.set(f"report/{distributed.get_rank()}", report)
    store.set(f"digest/{distributed.get_rank()}", hashlib.sha256(report.encode()).hexdigest())

    def compare_then_go_on(*args: Any, **kwargs: Any) -> None:
        del vars(wrapper)["_ddp_init_helper"]
        _compare(store, distributed.get_process_group_ranks(group))
        wrapper._ddp_init_helper(*args, **kwargs)

    # The wrapper calls this once the ranks have met. It has no public hook there.
    vars(wrapper)["_ddp_init_helper"] = compare_then_go_on


def _has_store(group: Any) -> bool:
    """MPI needs no store, a fake group has no peers, and torch knows nothing of a handmade one."""
    try:
        backend = distributed.get_backend(group)
    except ValueError:
        return False
    return backend not in ("mpi", "fake") and group.get_group_store() is not None


def _behaviors(model: nn.Module) -> dict[str, str]:
    return {_PROCESS: str(SETTING.current())} | {
        f'layer "{name}"' if name else "the model": str(module.behavior)
        for name, module in model.named_modules()
        if isinstance(module, VersionedLayer)
    }


def _compare(store: Any, ranks: list[int]) -> None:
    if not store.check([f"digest/{rank}" for rank in ranks]):
        ranks = [rank for rank in ranks if store.check([f"digest/{rank}"])]
    if len(set(store.multi_get([f"digest/{rank}" for rank in ranks]))) == 1:
        return
    reports = store.multi_get([f"report/{rank}" for rank in ranks])
    lines = disagreements({r: json.loads(text) for r, text in zip(ranks, reports, strict=True)})
    if len(lines) > _MOST_PLACES:
        lines[_MOST_PLACES:] = [f"and {len(lines) - _MOST_PLACES} more"]
    raise BehaviorMismatchError(
        "the ranks disagree on behavior, so they would train different models. Give every rank "
        "the same config, RFPAD_BEHAVIOR and checkpoint."
        + "".join(f"\n  {printable(line)}" for line in lines)
    )


def disagreements(reports: dict[int, dict[str, str]]) -> list[str]:
    """One line for each place whose behavior differs between ranks."""
    lines = []
    for place in dict.fromkeys(place for report in reports.values() for place in report):
        camps = collections.defaultdict(list)
        for rank, report in reports.items():
            camps[report.get(place, "no rfpad layer")].append(str(rank))
        if len(camps) > 1:
            sides = (
                f"{behavior} on {'rank' if len(ranks) == 1 else 'ranks'} {', '.join(ranks)}"
                for behavior, ranks in camps.items()
            )
            lines.append(f"{place}: {'; '.join(sides)}")
    return lines
