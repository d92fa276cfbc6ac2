"""The sizes and tensors that a model sees. Each stands for one value per sequence."""
