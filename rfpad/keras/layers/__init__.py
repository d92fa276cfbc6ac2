"""The layer classes. `rfpad.keras` exports the public ones."""
