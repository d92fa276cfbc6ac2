"""A side of an upgrade: the environment, with some releases in a folder that comes first."""

import contextlib
import filecmp
import functools
import hashlib
import os
import re
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import platformdirs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rfpad.measure.upgrades.installers import Installer, InstallError, Release
from rfpad.measure.upgrades.requirements import without_credentials

_DRAFT = "draft-"
_MODULE_SUFFIXES = (".py", ".so", ".pyd")
_COMMON = ("benchmarks", "docs", "examples", "scripts", "test", "tests", "tools", "utils")
_ABANDONED_AFTER_SECONDS = 24 * 3600
_FIXED_URL = re.compile(r"[#&]sha256=[0-9a-f]{64}|@[0-9a-f]{40}(?:#|$)")
"""A URL with a hash or a commit names its content. A name and a version do not."""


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

    def strays(self, name: str, imported: Collection[tuple[str, str]]) -> list[tuple[str, str]]:
        """Those of the imported modules, with their files, that stood in for a package's own."""
        if (distribution := self.distribution(name)) is None:
            return []
        modules = {
            ".".join([*file.parts[:-1], file.name.partition(".")[0]])
            for file in distribution.files or ()
            if file.suffix in _MODULE_SUFFIXES
        }
        root = os.path.realpath(str(distribution.locate_file("")))
        is_copy = functools.cache(functools.partial(_is_copy, distribution))
        found, is_used = [], False
        for module, file in sorted(imported):
            is_own = not modules.isdisjoint([module, f"{module}.__init__"])
            # An editable install still supplies the modules that this release does not have.
            is_left_over = f"{module.rpartition('.')[0]}.__init__" in modules and not (
                {"site-packages", "dist-packages"} & set(Path(file).parts)
            )
            if is_own or is_left_over:
                is_right = Path(file).parent.resolve().is_relative_to(root)
                if is_own and not is_right:  # it may be the folder that `-e .` has installed
                    depth = module.count(".") + Path(file).name.startswith("__init__.")
                    is_right = is_copy(Path(file).parents[depth], module.partition(".")[0])
                is_used |= is_right
                found += [] if is_right else [(module, file)]
        # Many a wheel has a folder such as `tests` by mistake, which the user's own may hide.
        return [pair for pair in found if not (is_used and pair[0].partition(".")[0] in _COMMON)]

    def stale_data(self, opened: Iterable[str]) -> list[str]:
        """Those of these files under `sys.prefix` that installing the side would have changed."""

        @functools.cache  # most runs open no such file
        def replaced() -> set[str]:
            return {_absolute(file) for file in self._replaced() if file.parts[0] == os.pardir}

        def is_stale(file: str) -> bool:
            name = os.path.relpath(file, sysconfig.get_path("data"))
            own = next(
                (folder / name for folder in self.folders if (folder / name).is_file()), None
            )
            if own is None:
                return file in replaced()
            return not (os.path.isfile(file) and filecmp.cmp(own, file, shallow=False))

        return sorted(filter(is_stale, opened))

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
        return [
            _absolute(file)
            for file in self._replaced()
            if file.suffix in _MODULE_SUFFIXES and not self._has_package(file.parts[0])
        ]

    def _replaced(self) -> Iterator[metadata.PackagePath]:
        """The files of the environment's releases that this side stands in for."""
        for name in self.aside.keys() & self.environment.keys():
            yield from self.environment[name].files or ()

    def _has_package(self, name: str) -> bool:
        return any((folder / name / "__init__.py").exists() for folder in self.folders)


class Store:
    """Installs sides into the user's cache folder.

    A side is built under another name and then renamed. So a folder of the cache is always whole,
    whatever interrupts the command, and two commands need no lock.
    """

    def __init__(self, installer: Installer, progress: Callable[[str], object]) -> None:
        self.installer, self._progress = installer, progress
        self._cache = platformdirs.user_cache_path("rfpad", appauthor=False) / "sides"
        self._environment = _by_name(metadata.distributions())

    def side(self, requirements: Sequence[str], *, newest: bool = False) -> Side:
        """Install what the environment lacks to meet the requirements.

        With `newest`, a range means its newest release, even if the installed one fits.
        """
        releases = []
        if requirements:
            self._progress(f"resolving {without_credentials(', '.join(requirements))}")
            releases = self.installer.resolve(requirements, newest=newest)
        return self.side_with(releases, requirements)

    def side_with(self, releases: Iterable[Release], asked: Sequence[str]) -> Side:
        """Install just these releases, without their dependencies."""
        releases = sorted(release for release in releases if not self._is_installed(release))
        if not releases:
            return Side((), (), {}, self._environment)
        folder = self._folder(releases)
        if not (all(_FIXED_URL.search(release.url) for release in releases) and folder.is_dir()):
            self._progress(f"installing aside: {_listed(releases)}")
            try:
                folder = self._install(releases, asked)
            except OSError as error:
                raise InstallError(
                    f"{self._cache}: nothing can be installed there: {error.strerror}. Make room, "
                    "or set XDG_CACHE_HOME to another folder."
                ) from None
        aside = _by_name(metadata.distributions(path=[str(folder)]))
        return Side(tuple(releases), (folder,), aside, self._environment)

    def _is_installed(self, release: Release) -> bool:
        installed = self._environment.get(release.name)
        return not release.is_direct and bool(installed and installed.version == release.version)

    def _folder(self, *identity: object) -> Path:
        # A side's programs name the interpreter that installed them.
        platform = sys.executable, sys.implementation.cache_tag, sysconfig.get_platform()
        return self._cache / hashlib.sha256(repr((platform, identity)).encode()).hexdigest()[:20]

    def _install(self, releases: Sequence[Release], asked: Sequence[str]) -> Path:
        """Where no URL names the content, it is known only once it is installed."""
        self._cache.mkdir(parents=True, exist_ok=True)
        for draft in self._cache.glob(f"{_DRAFT}*"):  # left by a command that was killed
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    shutil.rmtree(draft)
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=self._cache) as holder:
            draft = Path(holder, "side")
            self.installer.install(releases, draft, asked)
            for file in draft.glob("*.dist-info/direct_url.json"):  # its URL may hold a token
                file.unlink()
            is_fixed = all(_FIXED_URL.search(release.url) for release in releases)
            folder = self._folder(releases, *([] if is_fixed else _contents(draft)))
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # otherwise an earlier command has made the same
                    raise
        return folder


def _absolute(file: metadata.PackagePath) -> str:
    return os.path.abspath(str(file.locate()))


def _is_copy(distribution: metadata.Distribution, folder: Path, package: str) -> bool:
    """Whether a folder has all files of a top-level package, with the same content."""
    names = [
        str(file)
        for file in distribution.files or ()
        if file.parts[0].partition(".")[0] == package and file.suffix != ".pyc"
    ]
    equal, _, _ = filecmp.cmpfiles(str(distribution.locate_file("")), folder, names, shallow=False)
    return len(equal) == len(names)


def _contents(folder: Path) -> list[tuple[str, str]]:
    """Each installed file with its hash, except the installer's notes, which hold times."""
    return sorted(
        (str(file), file.hash.value if file.hash else _hash(folder / file))
        for distribution in metadata.distributions(path=[str(folder)])
        for file in distribution.files or ()
        if file.name == "METADATA" or not file.parts[0].endswith(".dist-info")
        if file.suffix != ".pyc" and (folder / file).is_file()
    )


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _by_name(found: Iterable[metadata.Distribution]) -> dict[str, metadata.Distribution]:
    """The first one on the path wins, as it does for an import."""
    return {canonicalize_name(item.name): item for item in reversed(list(found)) if item.name}


def _listed(releases: Sequence[Release]) -> str:
    return ", ".join(f"{release.name} {release.version}".strip() for release in releases)
