"""Layers, plans and settings: what the engine and the upgrade tools both build on."""
