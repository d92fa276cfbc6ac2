"""Raising a config's version without changing an output.

`Setting.migrate` is the usual way in. It pins every flag on the way. A tool that can prove some
flags harmless, or that reads another kind of file, subclasses `ConfigFile` and calls `migrate`.
"""

from behavior_versions.migration.file import ConfigFile, Obstacle, Pin
from behavior_versions.migration.result import Migration
from behavior_versions.migration.upgrade import migrate

__all__ = ["ConfigFile", "Migration", "Obstacle", "Pin", "migrate"]
