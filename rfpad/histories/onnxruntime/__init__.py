"""ONNX Runtime's CPU provider, 1.16 to 1.32."""

from rfpad.histories.onnxruntime.behavior import OnnxRuntimeBehavior

__all__ = ["OnnxRuntimeBehavior"]
