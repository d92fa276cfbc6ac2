"""Runs a model's modules and hooks on followed tensors."""
