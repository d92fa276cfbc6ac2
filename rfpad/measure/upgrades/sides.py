"""A side of an upgrade: the environment, with some releases in a folder that comes first."""

import contextlib
import hashlib
import os
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

import platformdirs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rfpad.measure.upgrades.installers import Installer, InstallError, Release

_DRAFT = "draft-"
_ABANDONED_AFTER_SECONDS = 24 * 3600


class Side(NamedTuple):
    releases: tuple[Release, ...]
    folders: tuple[Path, ...]
    """They hold the releases, and go first on the script's path."""
    aside: Mapping[str, metadata.Distribution]
    """The packages in those folders, by their canonical names."""
    environment: Mapping[str, metadata.Distribution]

    def distribution(self, name: str) -> metadata.Distribution | None:
        return self.aside.get(name) or self.environment.get(name)

    def version(self, name: str) -> str | None:
        distribution = self.distribution(name)
        return None if distribution is None else distribution.version

    def differing(self, other: "Side") -> list[str]:
        """The packages that the two sides take from different releases."""

        def identity(side: Side, name: str) -> object:
            urls = [r.url for r in side.releases if r.name == name and r.is_direct]
            return side.version(name), urls

        names = sorted({*self.aside, *other.aside})
        return [name for name in names if identity(self, name) != identity(other, name)]

    def modules(self, names: Iterable[str]) -> set[str]:
        """The top-level names that these packages are imported by."""
        found = set()
        for name in names:
            distribution = self.distribution(name)
            files = distribution.files or () if distribution else ()
            found |= {file.parts[0].partition(".")[0] for file in files}
            found.add(name.replace("-", "_"))  # an editable install lists none of its modules
        return {name for name in found if name.isidentifier()}

    def unmet(self) -> dict[str, str]:
        """The environment's packages that cannot use what is aside, each with what it requires."""
        found = {}
        for name in self.environment.keys() - self.aside.keys():
            for line in self.environment[name].requires or ():
                with contextlib.suppress(ValueError):  # it is not well formed
                    needed = Requirement(line)
                    aside = self.aside.get(canonicalize_name(needed.name))
                    applies = aside and (not needed.marker or needed.marker.evaluate({"extra": ""}))
                    if aside and applies and not needed.specifier.contains(aside.version, True):
                        found[name] = f"{needed.name}{needed.specifier}"
        return found

    def replaced_files(self) -> list[str]:
        """The environment's modules that a real upgrade would delete, and no folder hides."""
        hidden = []
        for name in self.aside.keys() & self.environment.keys():
            for file in self.environment[name].files or ():
                is_module = file.suffix in (".py", ".so", ".pyd")
                if is_module and not self._has_package(file.parts[0]):
                    hidden.append(os.path.abspath(str(file.locate())))
        return hidden

    def _has_package(self, name: str) -> bool:
        return any((folder / name / "__init__.py").exists() for folder in self.folders)


class Store:
    """Installs sides into the user's cache folder.

    A side is built under another name and then renamed. So a folder of the cache is always whole,
    whatever interrupts the command, and two commands need no lock.
    """

    def __init__(
        self, installer: Installer, scratch: Path, progress: Callable[[str], object]
    ) -> None:
        self.installer, self._scratch, self._progress = installer, scratch, progress
        self._cache = platformdirs.user_cache_path("rfpad", appauthor=False) / "sides"
        self._environment = _by_name(metadata.distributions())

    def side(self, requirements: Sequence[str], *, newest: bool = False) -> Side:
        """Install what the environment lacks to meet the requirements.

        With `newest`, a range means its newest release, even if the installed one fits.
        """
        releases = []
        if requirements:
            self._progress(f"resolving {', '.join(requirements)}")
            releases = self.installer.resolve(requirements, newest=newest)
        return self.side_with(releases, requirements)

    def side_with(self, releases: Iterable[Release], asked: Sequence[str]) -> Side:
        """Install just these releases, without their dependencies."""
        releases = sorted(release for release in releases if not self._is_installed(release))
        if not releases:
            return Side((), (), {}, self._environment)
        sources = [_source(release) for release in releases]
        parent = self._cache if all(sources) else self._scratch
        # A side's programs name the interpreter that installed them.
        platform = sys.executable, sys.implementation.cache_tag, sysconfig.get_platform()
        key = hashlib.sha256(repr((platform, releases, sources)).encode()).hexdigest()[:20]
        folder = parent / key
        if not folder.is_dir():
            self._progress(f"installing aside: {_listed(releases)}")
            try:
                self._install(releases, folder, asked)
            except OSError as error:
                raise InstallError(
                    f"{parent}: nothing can be installed there: {error.strerror}. Make room, or "
                    "set XDG_CACHE_HOME to another folder."
                ) from None
        aside = _by_name(metadata.distributions(path=[str(folder)]))
        return Side(tuple(releases), (folder,), aside, self._environment)

    def _is_installed(self, release: Release) -> bool:
        installed = self._environment.get(release.name)
        return not release.is_direct and bool(installed and installed.version == release.version)

    def _install(self, releases: Sequence[Release], folder: Path, asked: Sequence[str]) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        for draft in folder.parent.glob(f"{_DRAFT}*"):  # left by a command that was killed
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    shutil.rmtree(draft)
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=folder.parent) as holder:
            draft = Path(holder, "side")
            self.installer.install(releases, draft, asked)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # otherwise another command was faster
                    raise


def _source(release: Release) -> object:
    """What identifies a release's content besides its name and URL, or None if nothing does."""
    url = urlsplit(release.url)
    if not release.url:
        settings = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX", "UV_FIND_LINKS")
        return "index", sorted(item for item in os.environ.items() if item[0].startswith(settings))
    if url.scheme == "file":
        path = Path(url2pathname(url.path))
        return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
    revision = url.path.rpartition("@")[2]
    is_fixed = not release.is_direct or "sha256=" in url.fragment or len(revision) == 40
    return "url" if is_fixed else None


def _by_name(found: Iterable[metadata.Distribution]) -> dict[str, metadata.Distribution]:
    """The first one on the path wins, as it does for an import."""
    return {canonicalize_name(item.name): item for item in reversed(list(found)) if item.name}


def _listed(releases: Sequence[Release]) -> str:
    return ", ".join(f"{release.name} {release.version}".strip() for release in releases)
