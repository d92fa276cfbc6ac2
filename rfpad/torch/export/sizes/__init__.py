"""Sizes as formulas of the input's lengths, and the lengths for which a trace holds."""
