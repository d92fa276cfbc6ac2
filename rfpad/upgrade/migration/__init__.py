"""Raising a config's version without changing an output."""

from rfpad.upgrade.migration.result import Migration
from rfpad.upgrade.migration.upgrade import migrate

__all__ = ["Migration", "migrate"]
