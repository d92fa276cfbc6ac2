"""What `lengths` and `attach` share: how a model's call, hooks and methods get their lengths."""
