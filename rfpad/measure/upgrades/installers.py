"""Asking pip or uv what a requirement would install, and installing it into a folder.

Both run with the user's own configuration, so they use the user's index.
"""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from behavior_versions import ConfigError
from rfpad.measure.upgrades.requirements import (
    arguments,
    index_options,
    name_of,
    requirement_lines,
    with_credentials,
    without_credentials,
)

_UV_ADDITION = re.compile(r"(?m)^ \+ (?P<name>[\w.-]+)(?:==(?P<version>\S+)| @ (?P<url>\S+))")
_UV_DIRECT = re.compile(r"(?m)^ \+ ([\w.-]+)==\S+ \(from (\S+)\)")


class InstallError(ConfigError):
    """A requirement cannot be met. `reason` holds the installer's lines."""

    def __init__(self, message: str, reason: Sequence[str] = ()) -> None:
        super().__init__(without_credentials(message))
        self.reason = [*map(without_credentials, reason)]


class Release(NamedTuple):
    """One package that an installer would install."""

    name: str
    version: str
    """It is empty for a URL whose version the installer does not know yet."""
    url: str = ""
    """Where it comes from, with its hash or commit, if the installer says so."""
    is_direct: bool = False
    """The user named a file, a folder or a repository, so the version does not identify it."""

    @property
    def requirement(self) -> str:
        return f"{self.name} @ {self.url}" if self.url else f"{self.name}=={self.version}"


class Installer(Protocol):
    def resolve(self, requirements: Sequence[str], *, newest: bool) -> list[Release]:
        """What the environment lacks. With `newest`, also what has a newer release that fits."""

    def install(self, releases: Sequence[Release], folder: Path, asked: Sequence[str]) -> None:
        """Install just these releases. `asked` are the requirements that led to them."""

    def versions(
        self, name: str, low: Version, high: Version, asked: Sequence[str] = ()
    ) -> list[Version]:
        """The index's final releases between the two, without them, from the oldest."""


def find_installer() -> Installer:
    """Prefer the tool that made the environment, since the user has configured that one."""
    uv = shutil.which("uv", path=os.path.dirname(sys.executable)) or shutil.which("uv")
    uv = os.environ.get("UV") or uv  # `uv run` sets it
    config = Path(sys.prefix, "pyvenv.cfg")
    if uv and config.exists() and re.search(rb"(?m)^uv =", config.read_bytes()):
        return Uv(uv)
    if importlib.util.find_spec("pip"):
        return Pip([sys.executable, "-P", "-m", "pip"])
    if uv:
        return Uv(uv)
    if pip := shutil.which("pip"):
        return Pip([pip, "--python", sys.executable])
    raise InstallError(
        "rfpad upgrade needs pip or uv, and found neither. Put uv on the PATH, or run "
        "`python -m ensurepip`."
    )


class Pip:
    def __init__(self, command: Sequence[str]) -> None:
        self._command = [*command, "--no-input", "--disable-pip-version-check", "--no-color"]

    def resolve(self, requirements: Sequence[str], *, newest: bool) -> list[Release]:
        with tempfile.TemporaryDirectory(prefix="rfpad-") as folder:
            report = Path(folder, "report.json")
            options = ["--dry-run", "--report", str(report), *["--upgrade"] * newest]
            _call([*self._command, "install", *options, *arguments(requirements)], requirements)
            return [_from_report(item) for item in json.loads(report.read_bytes())["install"]]

    def install(self, releases: Sequence[Release], folder: Path, asked: Sequence[str]) -> None:
        options = ["--no-deps", "--no-compile", "--no-user", "--target", str(folder)]
        _call([*self._command, "install", "--quiet", *options, *_wanted(releases, asked)], asked)

    def versions(
        self, name: str, low: Version, high: Version, asked: Sequence[str] = ()
    ) -> list[Version]:
        listing = _call(
            [*self._command, "index", "versions", name, *index_options(asked)], [name]
        ).stdout
        found = set()
        for word in listing.partition("Available versions:")[2].partition("\n")[0].split(","):
            with contextlib.suppress(InvalidVersion):
                found.add(Version(word))
        return sorted(v for v in found if low < v < high and not v.is_prerelease)


class Uv:
    def __init__(self, program: str) -> None:
        self._program = program

    def _command(self, name: str) -> list[str]:
        return [self._program, "--color=never", "pip", name, "--python", sys.executable]

    def resolve(self, requirements: Sequence[str], *, newest: bool) -> list[Release]:
        # A plain --upgrade would move every dependency too, which pip's does not.
        names = filter(None, map(name_of, requirement_lines(requirements) if newest else ()))
        options = ["--dry-run", "--break-system-packages"]  # a dry run breaks nothing
        options += [f"--upgrade-package={name}" for name in names]
        command = [*self._command("install"), *options, *arguments(requirements)]
        plan = _call(command, requirements).stderr
        urls = dict(_UV_DIRECT.findall(plan))
        releases = []
        for name, version, url in _UV_ADDITION.findall(plan):
            url = url or urls.get(name, "")
            releases.append(Release(canonicalize_name(name), version, url, is_direct=bool(url)))
        if not releases and "Would make no changes" not in plan:
            raise InstallError(
                f"uv did not say what it would install for {', '.join(requirements)}.",
                plan.splitlines(),
            )
        return releases

    def install(self, releases: Sequence[Release], folder: Path, asked: Sequence[str]) -> None:
        # Otherwise uv's own cache supplies the old content of a wheel or folder that has changed.
        options = [f"--reinstall-package={release.name}" for release in releases]
        options += ["--no-deps", "--target", str(folder)]
        _call([*self._command("install"), *options, *_wanted(releases, asked)], asked)

    def versions(
        self, name: str, low: Version, high: Version, asked: Sequence[str] = ()
    ) -> list[Version]:
        """uv lists no releases, so ask again and again for the newest below the last one."""
        command = [*self._command("compile"), "--no-deps", "--no-header", "--no-annotate", "-"]
        command += index_options(asked)
        found: list[Version] = []
        while True:
            others = "".join(f",!={version}" for version in (low, high, *found))
            wanted = f"{name}>={low.public},<={high.public}{others}"
            try:
                version = _call(command, [name], wanted).stdout.partition("==")[2].split()[0]
            except InstallError as error:
                reason = " ".join(" ".join(error.reason).split())
                if broken := re.search(rf"Failed to [a-z ]*build `{name}==([^`]+)`", reason):
                    version = broken[1]  # it exists, and the search will say that it skips it
                elif "No solution found" in reason:
                    return sorted(v for v in found if low < v < high and not v.is_prerelease)
                else:
                    raise
            found.append(Version(version))


def _wanted(releases: Sequence[Release], asked: Sequence[str]) -> list[str]:
    """An installer's plan has neither the index that a file names, nor the passwords."""
    return [*index_options(asked), *(with_credentials(r.requirement, asked) for r in releases)]


def _from_report(item: dict[str, Any]) -> Release:
    source = item["download_info"]
    url, fragments = source["url"], []
    if repository := source.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    if checksum := source.get("archive_info", {}).get("hash"):
        fragments.append(checksum)
    if "subdirectory" in source:
        fragments.append(f"subdirectory={source['subdirectory']}")
    url += f"#{'&'.join(fragments)}" if fragments else ""
    metadata = item["metadata"]
    return Release(canonicalize_name(metadata["name"]), metadata["version"], url, item["is_direct"])


def _call(
    command: Sequence[str], asked: Sequence[str], text: str = ""
) -> subprocess.CompletedProcess[str]:
    # An installer that is killed cannot delete its downloads.
    with tempfile.TemporaryDirectory(prefix="rfpad-", ignore_cleanup_errors=True) as folder:
        done = subprocess.run(
            command,
            input=text,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, "TMPDIR": folder},
        )
    if done.returncode:
        lines = [line.rstrip() for line in done.stderr.splitlines() if line.strip()]
        # A warning may be the cause too, as when the index cannot be reached.
        lines = [line for line in lines if not line.startswith("WARNING: Location ")]
        raise InstallError(f"{', '.join(asked)} cannot be installed.", lines)
    return done
