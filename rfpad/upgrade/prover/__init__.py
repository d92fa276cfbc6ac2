"""The prover: it compares two plans of a layer, and finds an input on which they differ."""
