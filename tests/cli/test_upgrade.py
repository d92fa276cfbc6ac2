"""`rfpad upgrade`, from the command line to the report, with packages from a folder of wheels."""

import os
import zipfile
from pathlib import Path

import pytest

from tests.support.cli import rfpad_cli
from tests.support.upgrades import build_wheel, use_index, uv

SCALE = "def scale(x, by={}):\n    return x * by\n"
NEEDS_HELPER = """
def scale(x, by={!r}):
    return x * (__import__("toyhelper").FACTOR if by == "helper" else 3.0)
"""


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    for version in ("1.0", "1.1"):
        build_wheel(folder, "toy", version, SCALE.format(2.0))
    build_wheel(folder, "toy", "1.2", "raise ImportError('a broken release')")
    build_wheel(folder, "toy", "1.3", SCALE.format(3.0), requires=["toymissing"])
    for version in ("1.4rc1", "1.4", "2.0"):
        build_wheel(folder, "toy", version, SCALE.format(3.0))
    build_wheel(folder, "toy", "0.1", NEEDS_HELPER.format("helper"), requires=["toyhelper"])
    build_wheel(folder, "toy", "0.2", NEEDS_HELPER.format("own"))
    build_wheel(folder, "toyhelper", "1.0", "FACTOR = 2.0")
    for version in ("1.0", "2.0"):
        code = "import toy\ndef run(x):\n    return toy.scale(x)"
        build_wheel(folder, "toyapp", version, code, requires=[f"toy=={version}"])
    return folder


@pytest.fixture
def upgrade(wheels, tmp_path, monkeypatch):
    use_index(monkeypatch, wheels, wheels.parent)
    monkeypatch.setattr("rfpad.measure.upgrades.search.find_installer", uv)  # pip starts slowly
    monkeypatch.chdir(tmp_path)

    def run(script, old, new, *options):
        Path("run.py").write_text(script)
        outcome = rfpad_cli("upgrade", "--from", old, "--to", new, *options, "run.py")
        assert Path("run.py").read_text() == script
        return outcome

    return run


def test_the_report_names_the_default_and_gives_a_checked_pin(upgrade):
    outcome = upgrade("import toy\nprint(toy.scale(1.5))\n", "toy==1.0", "toy")
    assert outcome.status == 1
    assert outcome.out.startswith("run.py: the results change from toy 1.0 to 2.0\n")
    assert "  run.py:2  toy.scale returns other values for the same input.\n" in outcome.out
    assert outcome.out.endswith("  -print(toy.scale(1.5))\n  +print(toy.scale(1.5, by=2.0))\n")


def test_same_takes_three_runs_and_a_version_string_is_no_result(upgrade):
    script = "import toy\nprint('toy', toy.__version__)\nprint(toy.scale(1.5))"
    outcome = upgrade(script, "toy==1.0", "toy==1.1", "--format", "json")
    report = outcome.json
    assert (outcome.status, report["verdict"], report["runs"]) == (0, "same", 3)
    assert (report["from"], report["to"], report["pins"]) == ({"toy": "1.0"}, {"toy": "1.1"}, [])


def test_a_pin_goes_into_a_workers_module_and_names_the_package_that_it_needs(upgrade):
    Path("data.py").write_text("import toy\ndef load(x):\n    return toy.scale(x)\n")
    script = (
        "import multiprocessing, data\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('fork').Pool(2) as pool:\n"
        "        print(pool.map(data.load, [1.5, 2.5, 3.5]))\n"
    )
    report = upgrade(script, "toy==0.1", "toy==0.2", "--format", "json").json
    assert report["pins"] == [{"place": "data.py:3", "keyword": "by", "value": "'helper'"}]
    assert (report["verified"], report["pins_need"]) == (True, ["toyhelper"])


def test_first_blames_the_dependency_and_skips_the_releases_that_it_cannot_try(upgrade):
    script = "import toyapp\nprint(toyapp.run(1.5))"
    report = upgrade(script, "toyapp==1.0", "toyapp==2.0", "--first", "--format", "json").json
    assert (report["user_call"]["name"], report["function"]) == ("toyapp.run", "toy.scale")
    assert (report["first"], report["stay_on"]) == ("toy==1.4", ["toy==1.1"])
    assert report["firsts"][0]["skipped"] == {
        "1.2": "the script fails",
        "1.3": "cannot be installed",
    }


def test_a_script_that_fails_only_on_the_new_side_changes(upgrade):
    outcome = upgrade("import toy\nprint(toy.scale(1.5))", "toy==1.0", "toy==1.2")
    assert outcome.status == 1
    assert "ImportError: a broken release" in outcome.out
    assert "stay on toy==1.0" in outcome.out


def test_a_module_that_the_new_release_dropped_is_not_found_in_the_environment(
    wheels, tmp_path, monkeypatch
):
    (site := tmp_path / "site").mkdir()
    with zipfile.ZipFile(build_wheel(tmp_path, "toy", "0.9", files={"toyextra.py": ""})) as wheel:
        wheel.extractall(site)
    use_index(monkeypatch, wheels, wheels.parent)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)
    Path("run.py").write_text("import toyextra\nprint('done')")
    outcome = rfpad_cli("upgrade", "--to", "toy==1.0", "run.py")
    assert outcome.status == 1
    assert "No module named 'toyextra'" in outcome.out


@pytest.mark.parametrize(
    ("script", "old", "message"),
    [("", "toy==9", "toy==9 cannot be installed"), ("1 / 0", "toy==1.0", "ZeroDivisionError")],
)
def test_an_old_side_that_cannot_be_installed_or_run_is_a_failure(upgrade, script, old, message):
    outcome = upgrade(script, old, "toy")
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err.splitlines()[-1]


def test_a_side_may_have_any_release_of_a_package_that_rfpad_uses(upgrade, wheels):
    for version in ("0.1", "0.2"):
        build_wheel(wheels, "pydantic", version, SCALE.format(version))
    script = "import os, pydantic\nos.chdir('.')\nprint(pydantic.scale(10))"
    report = upgrade(script, "pydantic==0.1", "pydantic==0.2", "--format", "json").json
    assert report["pins"] == [{"place": "run.py:3", "keyword": "by", "value": "0.1"}]


def test_a_program_that_a_package_brings_is_upgraded_too(upgrade, wheels):
    for version in ("1.0", "2.0"):
        program = {f"toytool-{version}.data/scripts/toytool": f"#!/bin/sh\necho {version[0] * 3}"}
        build_wheel(wheels, "toytool", version, files=program)
    script = "import subprocess\nsubprocess.run(['bash', 'toytool'], check=True)"
    outcome = upgrade(script, "toytool==1.0", "toytool==2.0")
    assert 'was "111", and is "222"' in outcome.out


def test_same_says_so_if_the_script_does_not_use_the_package(upgrade):
    outcome = upgrade("print(1)", "toy==1.0", "toy==2.0")
    assert (outcome.status, outcome.out.splitlines()[-1]) == (0, "The script does not import toy.")


def test_a_new_side_that_rfpad_cannot_watch_gets_no_verdict(upgrade, wheels):
    build_wheel(wheels, "numpy", "0.1", "raise RuntimeError('broken')")
    outcome = upgrade("print(1)", "toy==1.0", "numpy==0.1")
    assert (outcome.status, outcome.out) == (2, "")
    assert "could not be watched" in outcome.err


def test_a_pin_whose_run_is_unknown_is_not_verified(upgrade):
    script = (
        "import pathlib, toy\n"
        "cache = pathlib.Path('../cached')\n"
        "cache.read_text() if cache.exists() else cache.write_text('1')\n"
        "print(toy.scale(1.5))"
    )
    report = upgrade(script, "toy==1.0", "toy==2.0", "--format", "json").json
    assert (report["verdict"], report["pins"], report["verified"]) == ("changes", [], False)
    assert "With by=2.0, the verdict is unknown:" in report["notes"]


def test_the_marker_of_a_new_hugging_face_cache_is_no_cached_result(upgrade, tmp_path_factory):
    (hub := tmp_path_factory.mktemp("huggingface") / "hub").mkdir()
    script = (
        f"import pathlib\nmarker = pathlib.Path({str(hub / 'version.txt')!r})\n"
        "marker.read_text() if marker.exists() else marker.write_text('1')\nprint(1)"
    )
    assert upgrade(script, "toy==1.0", "toy==2.0").status == 0
