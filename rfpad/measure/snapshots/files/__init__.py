"""The files that a run writes: finding them, and reading what they hold."""
