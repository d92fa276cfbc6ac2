import doctest
import importlib
import pkgutil

import pytest

import behavior_versions

MODULES = [
    each.name for each in pkgutil.walk_packages(behavior_versions.__path__, "behavior_versions.")
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_in_docstrings_run(name):
    public = {each: getattr(behavior_versions, each) for each in behavior_versions.__all__}
    public["__name__"] = "example"
    assert doctest.testmod(importlib.import_module(name), extraglobs=public).failed == 0
