"""Checks that the ranks of a `DistributedDataParallel` model agree on behavior.

Each rank posts its behaviors in the process group's key-value store before the wrapper's first
collective, and reads those of the others after it. rfpad adds no collective and waits for no key,
so the check cannot hang. A rank that has posted nothing by then has no rfpad layer, and has chosen
no behavior.
"""

import collections
import hashlib
import json
from typing import Any

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from behavior_versions.errors import printable
from rfpad.settings import SETTING
from rfpad.torch.binding.module import all_kept_by
from rfpad.torch.checkpoints import BehaviorMismatchError, RecordedModule
from rfpad_torch import internals

_PROCESS = "ops called without behavior="
_MOST_PLACES = 5
_rounds: collections.Counter[tuple[str, bool]] = collections.Counter()
"""How many models this rank has wrapped, for each group, with and without `init_sync`."""


def compare_when_wrapped(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    """Start the check when a wrapper takes its model. This is a module registration hook."""
    if not isinstance(wrapper, DistributedDataParallel) or name != "module" or model is None:
        return
    if hasattr(wrapper, "reducer"):
        return  # the wrapper is already built, and the other ranks may be anywhere
    group: Any = wrapper.process_group
    if (store := _store_of(group)) is None:
        return
    is_synced = internals.waits_for_all_ranks(wrapper)
    counter = group.group_name, is_synced
    if is_synced and store.check(["rfpad/round"]):
        # A rank that has only now built its first layer has missed the earlier rounds.
        _rounds[counter] = max(_rounds[counter], int(store.get("rfpad/round")))
    _rounds[counter] += 1
    number = _rounds[counter]
    reports = distributed.PrefixStore(f"rfpad/{is_synced}/{number}", store)  # type: ignore[attr-defined]
    report = json.dumps(_behaviors(model), sort_keys=True)
    reports.set(f"report/{distributed.get_rank()}", report)
    reports.set(f"digest/{distributed.get_rank()}", hashlib.sha256(report.encode()).hexdigest())

    def compare() -> None:
        if is_synced:
            store.set("rfpad/round", str(number))
        _compare(reports, distributed.get_process_group_ranks(group), is_synced)

    internals.after_first_collective(wrapper, compare)


def _store_of(group: Any) -> Any:
    """MPI needs no store, a fake group has no peers, and torch knows nothing of a handmade one."""
    try:
        backend = distributed.get_backend(group)
    except ValueError:
        return None
    return None if backend in ("mpi", "fake") else internals.store_of(group)


def _behaviors(model: nn.Module) -> dict[str, str]:
    behaviors = {_PROCESS: str(SETTING.current())}
    for name, module in model.named_modules():
        place = f'layer "{name}"' if name else "the model"
        if isinstance(module, RecordedModule):
            behaviors[place] = str(module.behavior)
        for kept in all_kept_by(module):
            behaviors[f"{place}, bound to {kept.setting.registry.history}"] = kept.text
    return behaviors


def _compare(store: Any, ranks: list[int], is_synced: bool) -> None:
    posted = ranks
    if not store.check([f"digest/{rank}" for rank in ranks]):
        posted = [rank for rank in ranks if store.check([f"digest/{rank}"])]
    # Without a collective, a rank that has not posted may only be late.
    silent = sorted(set(ranks) - set(posted)) if is_synced else []
    if not silent and len(set(store.multi_get([f"digest/{rank}" for rank in posted]))) == 1:
        return
    texts = store.multi_get([f"report/{rank}" for rank in posted])
    reports = {rank: json.loads(text) for rank, text in zip(posted, texts, strict=True)}
    reports |= {rank: {_PROCESS: str(SETTING.resolve(1))} for rank in silent}
    if not (lines := disagreements(dict(sorted(reports.items())))):
        return
    if len(lines) > _MOST_PLACES:
        lines[_MOST_PLACES:] = [f"and {len(lines) - _MOST_PLACES} more"]
    imports = " Every rank must import rfpad.torch, too." if silent else ""
    raise BehaviorMismatchError(
        "the ranks disagree on behavior, so they would train different models. Give every rank "
        f"the same config, RFPAD_BEHAVIOR and checkpoint.{imports}"
        + "".join(f"\n  {printable(line)}" for line in lines)
    )


def disagreements(reports: dict[int, dict[str, str]]) -> list[str]:
    """Write one line for each layer, or for the ops, whose behavior differs between ranks."""
    lines = []
    for place in dict.fromkeys(place for report in reports.values() for place in report):
        ranks_with = collections.defaultdict(list)
        for rank, report in reports.items():
            ranks_with[report.get(place, "no rfpad layer")].append(str(rank))
        if len(ranks_with) > 1:
            sides = (
                f"{behavior} on {'rank' if len(ranks) == 1 else 'ranks'} {', '.join(ranks)}"
                for behavior, ranks in ranks_with.items()
            )
            lines.append(f"{place}: {'; '.join(sides)}")
    return lines
