"""Installing a side with the real pip and uv, from a folder of wheels."""

import base64
import functools
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path
from threading import Barrier, Thread

import pytest
from packaging.version import Version

from behavior_versions import ConfigError
from rfpad.measure.upgrades.installers import InstallError, Pip, Release
from rfpad.measure.upgrades.requirements import requirement_lines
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
    store = Store(installer, messages.append)
    side = store.side(["toy<2"], newest=True)
    assert versions(side) == {"toy": "1.2", "toydep": "1.0"}
    assert store.side_with(side.releases, []).folders == side.folders
    assert tuple(Path(tmp_path, "rfpad", "sides").iterdir()) == side.folders
    if isinstance(installer, Pip):  # uv's plan does not say which file a release is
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


@pytest.mark.parametrize("is_named", [False, True])
def test_a_wheel_that_was_built_again_is_installed_again(index, installer, is_named):
    store = Store(installer, print)
    for code in ("x = 1", "x = 2"):
        wheel = build_wheel(index, "solo", "1.0", code)
        os.utime(wheel, (1e9, 1e9))  # as a reproducible build has it
        (folder,) = store.side(["solo" if is_named else str(wheel)]).folders
        assert code in (folder / "solo" / "__init__.py").read_text()


BACKEND = """
import pathlib, shutil
def build_wheel(folder, *_, **__):
    (wheel,) = pathlib.Path().glob("*.whl")
    shutil.copy(wheel, folder)
    return wheel.name
"""


def test_a_folder_whose_code_has_changed_is_installed_again(index, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    (source := tmp_path / "solo").mkdir()
    (source / "backend.py").write_text(BACKEND)
    (source / "pyproject.toml").write_text(
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    )
    for code in ("x = 1", "x = 2"):
        build_wheel(source, "solo", "1.0", code)
        (folder,) = Store(uv(), print).side([f"solo @ {source.as_uri()}"]).folders
        assert code in (folder / "solo" / "__init__.py").read_text()


@pytest.fixture
def private(tmp_path, monkeypatch):
    """The address, with its login, of a local server that has wheels and asks for a password."""
    (wheels := tmp_path / "private").mkdir()
    for version in ("1.0", "1.5", "2.0"):
        build_wheel(wheels, "secret", version)

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:hunter2').decode()}":
                return super().send_head()
            return self.send_error(401)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(Handler, directory=wheels)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://me:hunter2@127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.parametrize(
    "line", ["secret @ {}secret-2.0-py3-none-any.whl?token=hunter2", "--find-links {}"]
)
def test_a_password_is_used_and_neither_shown_nor_kept(index, installer, private, line, tmp_path):
    messages = []
    side = Store(installer, messages.append).side([line.format(private), "secret"])
    assert versions(side) == {"secret": "2.0"}
    kept = [file.read_text() for file in (tmp_path / "rfpad").rglob("*") if file.is_file()]
    assert "hunter2" not in "".join([*messages, *kept])


def test_an_error_shows_no_password(index, private):
    with pytest.raises(InstallError, match="cannot be installed") as raised:
        uv().resolve([f"secret @ {private}secret-9-py3-none-any.whl?token=hunter2"], newest=True)
    assert "hunter2" not in "".join([str(raised.value), *raised.value.reason])


def test_releases_are_listed_from_the_index_that_a_file_names(
    index, installer, private, tmp_path, monkeypatch
):
    monkeypatch.setenv("WHEELS", private)
    (file := tmp_path / "requirements.txt").write_text("--find-links ${WHEELS}\nsecret")
    between = installer.versions("secret", Version("1.0"), Version("2.0"), [f"-r {file}"])
    assert between == [Version("1.5")]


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
        Store(Writer(interrupt), print).side_with([Release("toy", "1.0")], [])
    assert list(Path(tmp_path, "rfpad", "sides").iterdir()) == []


def test_two_commands_can_install_the_same_side_at_once(index, tmp_path):
    store = Store(Writer(Barrier(2, timeout=60).wait), print)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(store.side_with, [[Release("toy", "1.0")]] * 2, [[], []])
    assert first.folders == second.folders == tuple(Path(tmp_path, "rfpad", "sides").iterdir())


def test_a_release_that_the_environment_has_is_not_installed_again(index, tmp_path):
    release = Release("numpy", metadata.version("numpy"))
    assert Store(Writer(pytest.fail), print).side_with([release], []).folders == ()


def test_a_requirements_file_is_read_without_its_comments_and_hashes(tmp_path):
    text = "\ufeff# pins\r\ntoy==1.0 \\\r\n    --hash=sha256:00\r\n\r\nother>2  # why\r\n"
    (file := tmp_path / "requirements.txt").write_bytes(text.encode())
    assert requirement_lines([f"-r {file}", "third"]) == ["toy==1.0", "other>2", "third"]


def test_a_requirements_file_may_include_others(tmp_path):
    (tmp_path / "outer.txt").write_text("-r inner.txt\nfirst")
    (tmp_path / "inner.txt").write_text("second\n-router.txt")
    assert requirement_lines([f"--requirement={tmp_path / 'outer.txt'}"]) == ["second", "first"]


def test_an_open_quote_is_named():
    with pytest.raises(ConfigError, match="open quote"):
        requirement_lines(["-r 'my file.txt"])


def test_a_plan_that_uv_does_not_show_is_not_taken_for_an_empty_one(index):
    with pytest.raises(InstallError, match="did not say"):
        uv().resolve(["--quiet", "toy"], newest=True)


def test_a_release_whose_source_does_not_build_is_listed_too(index, installer):
    (source := index / "toy-1.5").mkdir()
    (source / "pyproject.toml").write_text("[build-system]\nrequires = []\nbuild-backend = 'none'")
    shutil.make_archive(str(source), "gztar", index, source.name)
    assert Version("1.5") in installer.versions("toy", Version("1.0+cpu"), Version("2.0"))


def test_an_index_that_cannot_be_read_is_not_taken_for_an_empty_one(index, installer):
    shutil.rmtree(index)
    with pytest.raises(InstallError):
        installer.versions("toy", Version("1.0"), Version("2.0"))
