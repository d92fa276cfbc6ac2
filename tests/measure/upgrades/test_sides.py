"""Installing a side with the real pip and uv, from a folder of wheels."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from threading import Barrier

import pytest
from packaging.version import Version

from rfpad.measure.upgrades.installers import InstallError, Pip, Release, requirement_lines
from rfpad.measure.upgrades.sides import Store
from tests.support.upgrades import build_wheel, use_index, uv


@pytest.fixture
def index(tmp_path, monkeypatch):
    (wheels := tmp_path / "wheels").mkdir()
    for version in ("1.0", "1.1", "1.2", "2.0rc1", "2.0"):
        build_wheel(wheels, "toy", version, requires=["toydep"])
    build_wheel(wheels, "toydep", "1.0")
    use_index(monkeypatch, wheels, tmp_path)
    return wheels


@pytest.fixture(params=["pip", "uv"])
def installer(request):
    return Pip([sys.executable, "-m", "pip"]) if request.param == "pip" else uv()


def versions(side):
    return {name: distribution.version for name, distribution in side.aside.items()}


def test_a_side_is_installed_once_and_leaves_the_environment_alone(index, installer, tmp_path):
    messages = []
    store = Store(installer, tmp_path, messages.append)
    side = store.side(["toy<2"], newest=True)
    assert versions(side) == {"toy": "1.2", "toydep": "1.0"}
    assert store.side_with(side.releases, []).folders == side.folders
    assert sum("installing" in message for message in messages) == 1
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("toy")


def test_a_requirement_that_cannot_be_met_has_the_installers_reason(index, installer):
    with pytest.raises(InstallError, match="toy==9 cannot be installed") as raised:
        installer.resolve(["toy==9"], newest=True)
    assert "toy==9" in " ".join(raised.value.reason)


def test_the_releases_between_two_leave_out_pre_releases(index, installer):
    between = installer.versions("toy", Version("1.0"), Version("2.0"))
    assert between == [Version("1.1"), Version("1.2")]


def test_a_wheel_that_was_built_again_is_installed_again(index, installer, tmp_path):
    store = Store(installer, tmp_path, print)
    for code in ("x = 1", "x = 22"):
        (folder,) = store.side([str(build_wheel(tmp_path, "solo", "1.0", code))]).folders
        assert code in (folder / "solo" / "__init__.py").read_text()


class Writer:
    """An installer that writes one file, and then does what it is told."""

    def __init__(self, then):
        self.then = then

    def install(self, releases, folder, asked):
        folder.mkdir()
        (folder / "toy.py").touch()
        self.then()


def test_an_interrupted_install_leaves_nothing(index, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Store(Writer(interrupt), tmp_path, print).side_with([Release("toy", "1.0")], [])
    assert list(Path(tmp_path, "rfpad", "sides").iterdir()) == []


def test_two_commands_can_install_the_same_side_at_once(index, tmp_path):
    store = Store(Writer(Barrier(2, timeout=60).wait), tmp_path, print)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(store.side_with, [[Release("toy", "1.0")]] * 2, [[], []])
    assert first.folders == second.folders == tuple(Path(tmp_path, "rfpad", "sides").iterdir())


def test_a_release_that_the_environment_has_is_not_installed_again(index, tmp_path):
    release = Release("numpy", metadata.version("numpy"))
    assert Store(Writer(pytest.fail), tmp_path, print).side_with([release], []).folders == ()


def test_a_requirements_file_is_read_without_its_comments_and_hashes(tmp_path):
    text = "\ufeff# pins\r\ntoy==1.0 \\\r\n    --hash=sha256:00\r\n\r\nother>2  # why\r\n"
    (file := tmp_path / "requirements.txt").write_bytes(text.encode())
    assert requirement_lines([f"-r {file}", "third"]) == ["toy==1.0", "other>2", "third"]


def test_a_release_whose_source_does_not_build_is_listed_too(index, installer):
    (source := index / "toy-1.5").mkdir()
    (source / "pyproject.toml").write_text("[build-system]\nrequires = []\nbuild-backend = 'none'")
    shutil.make_archive(str(source), "gztar", index, source.name)
    assert Version("1.5") in installer.versions("toy", Version("1.0+cpu"), Version("2.0"))


def test_an_index_that_cannot_be_read_is_not_taken_for_an_empty_one(index, installer):
    shutil.rmtree(index)
    with pytest.raises(InstallError):
        installer.versions("toy", Version("1.0"), Version("2.0"))
