"""The part of `batch_dependence` that torch and Keras share."""

from rfpad.measure.dependence.report import Cause, DependenceReport, LayerError

__all__ = ["Cause", "DependenceReport", "LayerError"]
