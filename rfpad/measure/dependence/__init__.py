"""The part of `batch_dependence` that torch and Keras share."""

from rfpad.measure.dependence.report import Cause, DependenceReport, LayerError
from rfpad.measure.frameworks.base import Array as Array
from rfpad.measure.rounding import rounding as rounding

__all__ = ["Cause", "DependenceReport", "LayerError"]
