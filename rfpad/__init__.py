"""Conv and pool whose padding never changes behind your back."""

import importlib
from typing import TYPE_CHECKING

from behavior_versions import ConfigError
from rfpad import geometry, masking, quantized
from rfpad.advice import BehaviorWarning
from rfpad.histories import Behavior
from rfpad.measure.snapshots import compare, snapshot
from rfpad.ops import avg_pool, conv, conv_transpose, global_avg_pool, global_max_pool, max_pool
from rfpad.settings import behavior, configure, current_behavior, set_behavior_version
from rfpad.upgrade.auditing import audit
from rfpad.upgrade.checker import check
from rfpad.upgrade.migration import migrate

__all__ = [
    "Behavior",
    "BehaviorWarning",
    "ConfigError",
    "audit",
    "avg_pool",
    "behavior",
    "check",
    "compare",
    "configure",
    "conv",
    "conv_transpose",
    "current_behavior",
    "geometry",
    "global_avg_pool",
    "global_max_pool",
    "masking",
    "max_pool",
    "migrate",
    "quantized",
    "set_behavior_version",
    "snapshot",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import `rfpad.torch` and `rfpad.keras`, and so their frameworks, on first use."""
        if name in ("torch", "keras"):
            return importlib.import_module(f"rfpad.{name}")
        raise AttributeError(f"module 'rfpad' has no attribute {name!r}")
