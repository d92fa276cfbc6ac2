"""The flag reads that the prover does not cover, in any registry and in RETURNN."""

import gc
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import behavior_versions
from rfpad.core.layer import Layer
from rfpad.core.stack import Line, first_outside, frames_from, line_of, module_of, package_of
from rfpad.histories import Behavior
from rfpad.histories.returnn.runtime import ReturnnRun
from rfpad.upgrade.auditing.call_sites import LIBRARY_PACKAGES
from rfpad.upgrade.auditing.calls import ActiveBehavior
from rfpad.upgrade.auditing.returnn_calls import active_behavior_of
from rfpad.upgrade.prover.move import borrow

_OWN_NEEDS = (
    *("rfpad.engine", "rfpad.ops", "rfpad.torch", "rfpad.keras", "rfpad.core"),
    *("rfpad.advice", "rfpad.settings", "rfpad.proof"),
    *("rfpad.upgrade", "rfpad.measure", "rfpad.cli", "rfpad.histories.returnn.runtime"),
)
"""These parts read a flag to run a call that the audit sees, or to judge or advise."""
_QUERIES = ("compute_output_shape", "compute_mask", "revert")
"""The functions in those parts that give the user a result of a plan without any call."""

_BUILT_WITH = {
    "rf_att_dropout_broadcast": (
        "frontend.attention:SelfAttentionBase",
        "frontend.attention:CrossAttention",
    ),
    "transformer_decoder_defaults": ("frontend.decoder.transformer:TransformerDecoder",),
    "sharding_fix": ("datasets.distrib_files:DistributeFilesDataset",),
    "rf_conformer_conv_norm_use_mask": ("frontend.encoder.conformer:ConformerEncoderLayer",),
    "propagate_behavior_version_to_subprocs": (
        "util.multi_proc_non_daemonic_spawn:NonDaemonicSpawnProcess",
    ),
    "sync_complete_frac": ("torch.distributed:DistributedContext",),
    "monotonic_data_keys": ("torch.data.pipeline:BucketOrderingIterDataPipe",),
    "mask_padding_seqs": ("torch.util.graph_capture:GraphCapturedTrainStep", "jax.engine:Engine"),
    "torch_dataloader_shard_workers": (
        "torch.data.returnn_dataset_wrapper:ReturnnDatasetIterDataPipe",
    ),
    "sync_at_epoch_end": ("torch.distributed:DistributedContext",),
}
"""The classes of RETURNN that check the version when they are built, and keep the answer."""
_GRAPHS = ("tf.network:TFNetwork", "tf.engine_rf:Engine")
"""These classes build a TensorFlow graph, which fixes the answer to every version check."""


class FlagRead(NamedTuple):
    """One place that read a flag, or the version itself."""

    active: ActiveBehavior
    flag: str
    """It is empty where the behavior was used, but is known to give the same after the upgrade."""
    line: Line
    caller: Line | None = None
    """The line of the user's code that led there, if the read is inside RETURNN."""
    raises: bool = False
    obeys_key: bool = True
    """The flag's config key, if it has one, takes effect at this place."""


class Reader(NamedTuple):
    """The code on whose behalf a flag is read."""

    line: Line
    layer: Layer | None = None
    """The layer whose plan that code asked for, if that is how it read the flag."""
    uses_only_axes: bool = False


def reader_of(behavior: behavior_versions.Behavior, frame: FrameType) -> Reader | None:
    """Trace a read back to the user's code. `None` means that rfpad itself needs the flag.

    That is so for a conv or pool call, which the prover judges, and for rfpad's bookkeeping. Any
    other part of rfpad, such as `geometry`, hands what it reads on to its caller.
    """
    planner = _planner(frame) if isinstance(behavior, Behavior) else None
    asker = planner.f_back or planner if planner else frame
    ours = list(itertools.takewhile(lambda outer: package_of(outer) == "rfpad", frames_from(asker)))
    if not ours and planner is None:
        return Reader(line_of(frame))
    caller = ours[-1].f_back or asker if ours else asker
    is_direct = package_of(caller) not in LIBRARY_PACKAGES
    is_query = is_direct and any(inner.f_code.co_name in _QUERIES for inner in ours[-2:])
    if not is_query and any(module_of(inner).startswith(_OWN_NEEDS) for inner in ours):
        return None
    layer = planner.f_locals.get("layer") if planner else None
    return Reader(
        line_of(first_outside(asker, LIBRARY_PACKAGES)),
        layer if isinstance(layer, Layer) else None,
        uses_only_axes=module_of(asker) == "rfpad.geometry",
    )


def flags_that_keep_plan(reader: Reader, old: Any, new: Any) -> set[str]:
    """List the flags of `old` whose change, alone or last, leaves the reader's plan as it is."""

    def plan(behavior: Any) -> object:
        planned = behavior.plan(reader.layer)
        return planned.as_called(0).axes if reader.uses_only_axes else planned

    before, after = plan(old), plan(new)
    if type(old) is not type(new):
        return {*old.flags, "version"} if before == after else set()
    harmless = {
        name
        for name in old.flags
        if plan(borrow(old, new, [name])) == before and plan(borrow(new, old, [name])) == after
    }
    harmless |= {"version"} if before == after else set()
    # Flags may cover for each other, so all the harmless ones are also changed together.
    return harmless if plan(borrow(old, new, harmless - {"version"})) == before else set()


def _planner(frame: FrameType) -> FrameType | None:
    """Find the outermost call of a history's planner on the stack."""
    calls = [
        outer
        for outer in frames_from(frame)
        if outer.f_code.co_name in ("plan", "imported")
        and isinstance(outer.f_locals.get("self"), Behavior)
    ]
    return calls[-1] if calls else None


def reads_in_returnn(run: ReturnnRun) -> Iterator[FlagRead]:
    """Yield the version checks of a run that an upgrade can reach, apart from conv and pool."""
    checks = tuple(run.checks)
    is_ever_set = any(configuration.is_set for configuration, _ in checks) or (
        run.configuration and run.configuration.is_set
    )
    for configuration, check in checks:
        # A check that is made before the version is set gets the same answer after an upgrade.
        if not check.is_conv_or_pool and (configuration.is_set or not is_ever_set):
            active = active_behavior_of(configuration)
            yield FlagRead(active, *check[:3], raises=check.raises, obeys_key=check.obeys_key)


def built_before(flags: list[str]) -> dict[str, str]:
    """Find the flags that an existing RETURNN object has read, each with the object's class."""
    wanted = {
        flag: [
            found
            for module, _, name in (
                each.partition(":") for each in _BUILT_WITH.get(flag, ()) + _GRAPHS
            )
            if (found := getattr(sys.modules.get(f"returnn.{module}"), name, None))
        ]
        for flag in flags
    }
    classes = list(dict.fromkeys(each for found in wanted.values() for each in found))
    for each in classes:  # the list grows, so subclasses of subclasses are found too
        classes += [subclass for subclass in each.__subclasses__() if subclass not in classes]
    if not classes:
        return {}
    gc.unfreeze()  # the search cannot see objects that the program has frozen
    if not _classes_with_objects(classes):
        return {}
    gc.collect()  # those objects may be garbage
    alive = _classes_with_objects(classes)
    return {
        flag: each.__name__
        for flag, found in wanted.items()
        for each in alive
        if issubclass(each, tuple(found))
    }


def _classes_with_objects(classes: list[type]) -> set[type]:
    return {type(each) for each in gc.get_referrers(*classes)} & set(classes)
