"""Every public function and class is documented, and every example in a docstring runs."""

import doctest
import importlib
import inspect
import re

import numpy as np
import pytest

import behavior_versions
import rfpad
from rfpad.settings import SETTING
from tests.support.shared import ROOT

PUBLIC_MODULES = [
    "behavior_versions",
    "behavior_versions.bisection",
    "behavior_versions.config",
    "behavior_versions.errors",
    "behavior_versions.files",
    "behavior_versions.migration",
    "behavior_versions.moves",
    "behavior_versions.reads",
    "behavior_versions.testing",
    "rfpad",
    "rfpad.geometry",
    "rfpad.histories",
    "rfpad.keras",
    "rfpad.masking",
    "rfpad.quantized",
    "rfpad.torch",
]
FRAMEWORKS = ("torch", "keras")


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(part for part in parts if part not in ("backends", "__init__"))


MODULES_WITH_EXAMPLES = sorted(
    module_name(path)
    for folder in ("rfpad", "behavior_versions", "backends")
    for path in (ROOT / folder).rglob("*.py")
    if ">>> " in path.read_text()
)


def missing_sections(member):
    """List the sections that a function's or a class's own docstring should have, and lacks."""
    text, wanted = inspect.cleandoc(member.__doc__ or ""), {"Example": r"^Example:\n +>>> "}
    if inspect.isfunction(member):
        signature = inspect.signature(member)
        for name in signature.parameters:
            wanted[f"Args: {name}"] = rf"(?s)^Args:\n.*^    (\w+, )*\**{name}(, \w+)*:"
        if signature.return_annotation not in (None, "None"):
            wanted["Returns"] = r"^(Returns|Yields):"
    return [name for name, pattern in wanted.items() if not re.search(pattern, text, re.MULTILINE)]


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_each_public_name_documents_its_arguments_its_result_and_an_example(name):
    module = importlib.import_module(name)
    members = {each: getattr(module, each) for each in module.__all__}
    missing = {
        each: sections
        for each, member in members.items()
        if inspect.isfunction(member) or inspect.isclass(member)
        if (sections := missing_sections(member))
    }
    assert missing == {}


@pytest.mark.parametrize("name", MODULES_WITH_EXAMPLES)
def test_the_examples_in_docstrings_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    package, _, rest = name.partition(".")
    names = {"np": np, "rfpad": rfpad}
    if package == "behavior_versions":
        names |= {each: getattr(behavior_versions, each) for each in behavior_versions.__all__}
    if (framework := rest.partition(".")[0]) in FRAMEWORKS:
        names[framework] = importlib.import_module(framework)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    module = importlib.import_module(name)
    for test in doctest.DocTestFinder().find(module, extraglobs=names | {"__name__": "example"}):
        runner.run(test)
        SETTING.reset()
    assert runner.tries > 0
    assert runner.failures == 0
