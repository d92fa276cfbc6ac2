import compileall
import gc
import os
import random
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from behavior_versions import registries, registry, setting
from behavior_versions import settings as toolkit_settings
from rfpad.settings import SETTING
from tests.support.backends import NAMES, Backend
from tests.support.shared import ROOT

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The tensors are tiny, so a second thread only spins on the core of another worker.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

QUICK_PATHS = [
    ROOT / "tests" / path
    for path in (
        *("behavior_versions", "core", "cli/test_check.py", "cli/test_commands.py"),
        *("histories/test_frozen.py", "histories/test_recordings.py"),
        *("proof", "upgrade/checker", "upgrade/prover", "upgrade/readers", "upgrade/reports"),
        *("upgrade/test_any_toolkit.py", "upgrade/test_life_cycle.py", "upgrade/test_migration.py"),
        *("test_geometry.py", "test_masking.py", "test_ops.py", "test_quantized.py"),
        *("test_advice.py", "test_settings.py"),
    )
]
"""The tests that can be collected without importing torch or TensorFlow."""

LAST = ("test_docs.py", "cli", "measure", "runs", "upgrade")
"""These watch runs, which leaves an audit hook in the process. It slows every `id()` and frame
access, and so each later trace of a model. `upgrade` ends with short files, which even out the
workers."""


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files of many tests


def pytest_sessionstart():
    # Under PYTHONDONTWRITEBYTECODE, every child process would compile rfpad again.
    for package in ("rfpad", "behavior_versions", "backends"):
        compileall.compile_dir(ROOT / package, quiet=2)
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="module")
def _the_collector_skips_what_was_there_before():
    """The frameworks hold millions of objects, and one pass over them takes a second."""
    gc.freeze()
    yield
    gc.collect()


def seed_the_global_generators():
    random.seed(0)  # Keras draws the seeds of its layers from it.
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


def pytest_collectstart():
    seed_the_global_generators()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """A test draws the same numbers in every run, whichever tests came before it."""
    seed_the_global_generators()


def top_folder(item):
    return item.path.relative_to(ROOT / "tests").parts[0]


def is_in_quick_path(path):
    return any(map(path.is_relative_to, QUICK_PATHS))


def pytest_ignore_collect(collection_path, config):
    # Importing the other test files alone would take half of the quick loop's time.
    holds_one = any(each.is_relative_to(collection_path) for each in QUICK_PATHS)
    is_wanted = holds_one or is_in_quick_path(collection_path)
    return True if config.option.markexpr == "quick" and not is_wanted else None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Mark each test with its framework, by its folder or its backend, and mark the quick ones."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        name = parameters.get("backend", top_folder(item))
        framework = {"torch": "torch", "tensorflow": "tensorflow", "keras": "tensorflow"}.get(name)
        if framework:
            item.add_marker(framework)
        elif is_in_quick_path(item.path) and not item.get_closest_marker("slow"):
            item.add_marker("quick")
    yield
    items.sort(key=lambda item: LAST.index(top_folder(item)) if top_folder(item) in LAST else -1)


@pytest.fixture(params=NAMES, scope="session")
def backend(request):
    return Backend(request.param)


@pytest.fixture
def tensorflow_hidden(monkeypatch):
    """On any backend, RETURNN turns off the eager mode of a TensorFlow that it finds imported."""
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    yield
    # Loading a config leaves this proxy behind. Any look at it makes RETURNN look for TensorFlow.
    sys.modules.pop("__returnn_config__", None)
    assert "returnn.tf.compat" not in sys.modules


@pytest.fixture(autouse=True, scope="module")
def _toolkits_stay_in_their_file():
    """A toolkit that one file's tests made would claim the configs and pickles of the next."""
    known = {*registries(), *toolkit_settings()}
    yield
    for made in {*registries(), *toolkit_settings()} - known:
        declared = getattr(made, "registry", made)
        module = declared.__module__
        is_lasting = module.startswith(("rfpad", "tests.")) and made is declared
        if "<locals>" in declared.__qualname__ or not is_lasting:
            (registry._registries if made is declared else setting._settings).pop(made, None)
            is_its_module = getattr(sys.modules.get(module), declared.__name__, None) is declared
            if is_its_module and not module.startswith(("rfpad", "tests.", "__main__")):
                del sys.modules[module]  # The next file that imports it declares it anew.


@pytest.fixture(autouse=True)
def _no_behavior_is_set(monkeypatch):
    monkeypatch.delenv("RFPAD_BEHAVIOR", raising=False)
    os.environ.pop("BEHAVIOR_VERSIONS_INHERITED", None)  # left by the toolkit of an earlier test
    yield
    SETTING.reset()
