import os
import re
import subprocess
import sys

import pytest

from rfpad.histories import Behavior
from tests.support.shared import ROOT

CONFIG = """\
behavior_version = "acme:1"
[[layers]]
name = "pool"
op = "max_pool"
kernel = 3
padding = 1
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python where the manual's example of a history is installed."""
    manual = (ROOT / "docs/own-toolkit.md").read_text()
    (source,) = re.findall(r'title="acme_history.py"\n(.*?)```', manual, re.DOTALL)
    site = tmp_path / "site"
    metadata = site / "acme-1.0.dist-info"
    metadata.mkdir(parents=True)
    (site / "acme_history.py").write_text(source)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[rfpad.histories]\nacme = acme_history:AcmeBehavior\n"
        "broken = no_such_module:Broken\nmisnamed = acme_history:AcmeBehavior\n"
    )
    (tmp_path / "model.toml").write_text(CONFIG)

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def test_an_installed_history_is_imported_when_it_is_named_and_gives_its_numbers(python):
    program = """
import sys, numpy, rfpad
from rfpad.histories import history_names
assert "acme" in history_names() and "acme_history" not in sys.modules
for behavior in ("acme:1", "acme:2"):
    print(rfpad.max_pool(-numpy.ones((1, 1, 2)), 2, padding=1, behavior=behavior).tolist())
"""
    done = python("-c", program)
    assert (done.stdout, done.stderr) == ("[[[0.0, 0.0]]]\n[[[-1.0, -1.0]]]\n", "")


def test_the_checker_works_on_an_installed_history(python):
    done = python("-m", "rfpad", "check", "model.toml")
    assert done.returncode == 1, done.stderr
    assert "from acme:1 to acme:2" in done.stdout
    assert "ignore_padding = false" in done.stdout


@pytest.mark.parametrize(
    ("name", "cause"), [("broken", "no_such_module"), ("misnamed", "defines no history")]
)
def test_a_faulty_entry_point_is_named_with_its_cause(python, name, cause):
    done = python("-m", "rfpad", "check", "model.toml", "--to", f"{name}:1")
    assert done.returncode == 2
    assert f'history "{name}"' in done.stderr
    assert cause in done.stderr


def test_a_faulty_entry_point_leaves_the_others_in_use(python, tmp_path):
    (tmp_path / "train.py").write_text("")
    assert python("-m", "rfpad", "audit", "--to", "24", "train.py").returncode == 3


def test_a_history_cannot_take_the_name_of_another():
    with pytest.raises(TypeError, match="already defines the history 'mxnet'"):

        class Impostor(Behavior, history="mxnet", versions=[1]):
            pass
