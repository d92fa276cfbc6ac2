"""The frameworks whose modules can be captured. None is imported unless the program uses it."""

ADAPTERS = {
    "torch": "rfpad.measure.frameworks.in_torch",
    "keras": "rfpad.measure.frameworks.in_keras",
    "tf_keras": "rfpad.measure.frameworks.in_tf_keras",
    "returnn.frontend": "rfpad.measure.frameworks.in_returnn",
    "onnxruntime": "rfpad.measure.frameworks.in_onnxruntime",
}
"""For each framework's package, the module whose `FRAMEWORK` adapts it."""
