"""Finding the flags that change a program's outputs, by running it under mixtures of behaviors.

`Setting.bisect` is the usual way in. `bisect` is the same search for tools that run the program
and compare its outputs themselves.
"""

from behavior_versions.bisection.result import Bisection, Difference, Effect, Outcome, Progress
from behavior_versions.bisection.search import bisect
from behavior_versions.bisection.stand_in import describe, stand_in

__all__ = [
    "Bisection",
    "Difference",
    "Effect",
    "Outcome",
    "Progress",
    "bisect",
    "describe",
    "stand_in",
]
