"""The arithmetic of ops on a padded batch. `lengths` and `with_lengths` both call it.

Each function takes plain tensors whose first axis has the rows of the batch. None reads a value on
the host, so `torch.compile`, `torch.export` and ONNX trace into all of them. An argument called
`real` is a boolean mask of the real cells. It has as many axes as `x` and broadcasts against it.
"""
