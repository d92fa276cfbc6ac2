"""Turns the proofs about a layer into a verdict, with its reason, a witness and the pins."""
