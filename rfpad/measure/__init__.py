"""Tools that run a model, capture what its modules return, and compare two runs."""
