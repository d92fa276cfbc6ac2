"""The report of `rfpad.torch.batch_dependence` and `rfpad.keras.batch_dependence`."""

from rfpad.measure.dependence import Cause, DependenceReport, LayerError

__all__ = ["Cause", "DependenceReport", "LayerError"]
