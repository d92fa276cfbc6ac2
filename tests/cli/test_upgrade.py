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


@pytest.fixture
def install(upgrade, tmp_path, monkeypatch):
    """Put a release into the environment."""
    (site := tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.syspath_prepend(site)

    def run(name, version, files):
        with zipfile.ZipFile(build_wheel(tmp_path, name, version, files=files)) as wheel:
            wheel.extractall(site)

    return run


def test_a_package_may_become_a_namespace_package(install, wheels):
    install("space", "1.0", {"space/a.py": "x = 1"})
    Path("site/space/other.py").write_text("x = 2")
    build_wheel(wheels, "space", "2.0", files={"space/__init__.py": None, "space/a.py": "x = 1"})
    Path("run.py").write_text("from space import a, other\nprint(a.x, other.x)")
    assert rfpad_cli("upgrade", "--to", "space==2.0", "run.py").status == 0


@pytest.mark.parametrize(
    ("copy", "script"),
    [
        ("toy.py", "import toy\nprint(toy.scale(1.5))"),
        (
            "vendor/toy.py",
            "import subprocess, sys\n"
            "code = 'import toy; print(toy.scale(1.5))'\n"
            "subprocess.run([sys.executable, '-c', code], cwd='vendor')",
        ),
    ],
)
def test_a_copy_that_hides_the_release_is_never_same(upgrade, copy, script):
    Path(copy).parent.mkdir(exist_ok=True)
    Path(copy).write_text(SCALE.format(2.0))
    outcome = upgrade(script, "toy==1.0", "toy==2.0")
    assert outcome.status == 3
    assert f"imports toy from {copy}, and not from toy 2.0" in outcome.out


@pytest.mark.parametrize(("table", "status"), [("1", 0), ("2", 3)])
def test_a_copy_counts_as_the_release_if_all_its_files_are_equal(upgrade, tmp_path, table, status):
    with zipfile.ZipFile(build_wheel(tmp_path, "own", "1.0", files={"own/table": "1"})) as wheel:
        wheel.extractall(members=["own/__init__.py", "own/table"])
    wheel = build_wheel(tmp_path, "own", "1.0", files={"own/table": table})
    assert upgrade("import own\nprint(1)", "toy==1.0", str(wheel)).status == status


def test_a_release_may_reach_the_path_through_a_pth_file(upgrade, wheels):
    for version in ("1.0", "2.0"):
        files = {"deep.pth": "deep_source", "deep_source/inner.py": f"x = {version[0] * 3}"}
        build_wheel(wheels, "deep", version, files=files)
    outcome = upgrade("import inner\nprint(inner.x)", "deep==1.0", "deep==2.0")
    assert 'was "111", and is "222"' in outcome.out


EDITABLE = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "toy.extra":
            return importlib.util.spec_from_file_location(name, {!r})
sys.meta_path.append(Finder)
"""


def test_a_module_that_only_an_editable_install_still_has_is_never_same(install, tmp_path):
    (tmp_path / "extra.py").write_text("x = 1")
    install("toy", "0.9", {})
    Path("site/sitecustomize.py").write_text(EDITABLE.format(str(tmp_path / "extra.py")))
    Path("run.py").write_text("import toy.extra\nprint(toy.extra.x)")
    outcome = rfpad_cli("upgrade", "--to", "toy==1.0", "run.py")
    assert outcome.status == 3
    assert "imports toy.extra from extra.py" in outcome.out


READS_DATA = """
import pathlib, sys
def scale():
    try:
        return float(pathlib.Path(sys.prefix, "share", "rfpad-toy", "scale").read_text())
    except OSError:
        return 1.0
"""


def test_a_run_that_opens_a_wheels_data_under_the_prefix_is_never_same(upgrade, wheels):
    for version in ("1.0", "2.0"):
        data = {f"tables-{version}.data/data/share/rfpad-toy/scale": version}
        build_wheel(wheels, "tables", version, READS_DATA, files=data)
    Path("run.py").write_text("import tables\nprint(tables.scale())")
    outcome = rfpad_cli("upgrade", "--from", "tables==1.0", "--to", "tables==2.0", "run.py")
    assert outcome.status == 3
    assert "cannot replace" in " ".join(outcome.out.split())


def test_the_users_own_utils_may_hide_those_of_a_wheel(upgrade, wheels):
    for version in ("1.0", "2.0"):
        build_wheel(wheels, "untidy", version, files={"utils/__init__.py": ""})
    Path("utils.py").write_text("x = 1")
    assert upgrade("import untidy, utils\nprint(utils.x)", "untidy==1.0", "untidy==2.0").status == 0


@pytest.mark.parametrize(
    ("rest", "advice"),
    [
        ("\t# why", "  +print(toy.scale(1.5, by=2.0))\t# why\n"),
        (" # a\u200cb", "  Add by=2.0 to the call at run.py:2.\n"),
    ],
)
def test_a_pinned_line_is_never_shown_with_escapes(upgrade, rest, advice):
    outcome = upgrade(f"import toy\nprint(toy.scale(1.5)){rest}", "toy==1.0", "toy==2.0")
    assert outcome.out.endswith(advice)


def test_the_report_does_not_replace_the_requirements(upgrade):
    Path("new.txt").write_text("toy==2.0")
    outcome = upgrade("print(1)", "toy==1.0", "-r new.txt", "--output", "new.txt")
    assert (outcome.status, Path("new.txt").read_text()) == (2, "toy==2.0")


def test_a_module_that_the_new_release_dropped_is_not_found_in_the_environment(install):
    install("toy", "0.9", {"toyextra.py": ""})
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
