"""Tools that tell what an upgrade would change, and that carry one out."""
