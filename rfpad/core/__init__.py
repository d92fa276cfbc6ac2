"""Layers and plans: what the engine and the upgrade tools both build on."""
