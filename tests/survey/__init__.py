"""A survey of stock architectures of transformers: does each input get its result alone?

Run it with `python -m tests.survey [--export] [NAME...]`.
"""

from tests.survey.architecture import Architecture, Batch
from tests.survey.catalog import ARCHITECTURES
from tests.survey.comparison import differences, tensors
from tests.survey.trials import Outcome, through_export, through_lengths

__all__ = [
    "ARCHITECTURES",
    "Architecture",
    "Batch",
    "Outcome",
    "differences",
    "tensors",
    "through_export",
    "through_lengths",
]
