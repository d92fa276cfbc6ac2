"""This name has moved to `behavior_versions.config`."""

from behavior_versions.config import parse_json as parse

__all__ = ["parse"]
