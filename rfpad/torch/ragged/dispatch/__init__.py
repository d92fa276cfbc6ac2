"""Gives each torch function that a model calls the result that it has for each sequence alone.

The definition of every op is a loop over the sequences. A rule only computes the same faster.
"""
