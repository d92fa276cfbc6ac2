"""Takes the padded arguments of a call apart, and puts its results together."""
