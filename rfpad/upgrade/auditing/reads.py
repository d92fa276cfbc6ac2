"""The flag reads that the prover does not cover, in any registry and in RETURNN."""

import gc
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import behavior_versions
from rfpad.core.stack import Line, frames_from, package_of
from rfpad.histories import Behavior
from rfpad.histories.returnn.runtime import ReturnnRun
from rfpad.upgrade.auditing.calls import ActiveBehavior
from rfpad.upgrade.auditing.returnn_calls import active_behavior_of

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
    line: Line
    caller: Line | None = None
    """The line of the user's code that led there, if the read is inside RETURNN."""
    raises: bool = False
    obeys_key: bool = True
    """The flag's config key, if it has one, takes effect at this place."""


def is_for_a_plan(behavior: behavior_versions.Behavior, frame: FrameType) -> bool:
    """Whether rfpad reads a flag to plan a conv or a pool. The prover covers those reads."""
    if package_of(frame) == "rfpad":
        return True
    return isinstance(behavior, Behavior) and any(
        each.f_code.co_name in ("plan", "imported")
        and each.f_back is not None
        and package_of(each.f_back) == "rfpad"
        for each in frames_from(frame)
    )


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
    if not classes or not _classes_with_objects(classes):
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
