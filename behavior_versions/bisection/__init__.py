"""Finding the flags that change a program's outputs, by running it under mixtures of behaviors.

`Setting.bisect` is the usual way in. `bisect` is the same search for tools that run the program
and compare its outputs themselves.
"""

from behavior_versions.bisection.description import describe, describe_flag, stand_in
from behavior_versions.bisection.halving import minimal
from behavior_versions.bisection.result import Bisection, Difference, Effect, Outcome, Progress
from behavior_versions.bisection.search import bisect

__all__ = [
    "Bisection",
    "Difference",
    "Effect",
    "Outcome",
    "Progress",
    "bisect",
    "describe",
    "describe_flag",
    "minimal",
    "stand_in",
]
