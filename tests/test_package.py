"""The package as users get it, and the shape of its imports."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile

import pytest

import rfpad
from tests.support.shared import ROOT

BACKENDS = {"rfpad_numpy", "rfpad_torch", "rfpad_tensorflow"}


def imported_packages(folder):
    nodes = [
        node for path in folder.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    ]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize(
    "folder", ["behavior_versions", *(f"backends/{name}" for name in sorted(BACKENDS))]
)
def test_imports_point_one_way(folder):
    ours = BACKENDS | {"rfpad", "behavior_versions"}
    assert imported_packages(ROOT / folder) & ours == {folder.rpartition("/")[2]}


def test_the_backends_are_twins_name_for_name():
    import rfpad_numpy
    import rfpad_tensorflow
    import rfpad_torch

    assert rfpad_numpy.__all__ == rfpad_torch.__all__ == rfpad_tensorflow.__all__
    torch, tensorflow = (
        {path.name for path in (ROOT / "backends" / name).glob("*.py")}
        for name in ("rfpad_torch", "rfpad_tensorflow")
    )
    about_private_names = {"internals.py", "releases.py"}
    assert torch - about_private_names == tensorflow - about_private_names


def test_no_released_name_is_withdrawn():
    released = """Behavior BehaviorWarning ConfigError audit avg_pool behavior check configure conv
        conv_transpose current_behavior geometry global_avg_pool global_max_pool masking max_pool
        quantized set_behavior_version"""
    assert set(released.split()) <= set(rfpad.__all__)


def test_the_wheel_is_typed_and_runs_the_main_job_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    typed = {path.parent.name for path in site.glob("*/py.typed")}
    assert typed == BACKENDS | {"rfpad", "behavior_versions"}

    code = (
        "import rfpad, rfpad_numpy, sys; print(rfpad.__file__, rfpad_numpy.__file__);"
        "print(rfpad.check(sys.argv[1]))"
    )
    command = [sys.executable, "-c", code, ROOT / "examples" / "asr.toml"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    out = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert out.count(str(site)) == 2
    assert "1 of 4 layers changes" in out


def test_the_torch_layers_are_imported_on_first_use():
    code = "import rfpad, sys; assert 'torch' not in sys.modules; print(rfpad.torch.Conv1d)"
    assert "Conv1d" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_the_floors_are_the_same_in_the_package_the_manual_and_ci():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    needed = [each for name in ("torch", "tensorflow", "onnx", "plot") for each in extras[name]]
    floors = dict(each.split(">=") for each in project["dependencies"] + needed)
    pins = (ROOT / ".ci" / "floors.txt").read_text()
    assert dict(re.findall(r"(?m)^(\w+)(?:-cpu)?==(.*)\.\*$", pins)) == floors
    manual = (ROOT / "docs" / "releases.md").read_text()
    assert dict(re.findall(r"(?m)^\| (\w+) \| [^|]+ \| ([\d.]+) \|", manual)) == floors
