"""Bisecting a script: finding the flags that move its outputs, with one process for each run."""
