"""Reading what the user gave to `--from` and `--to`."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from behavior_versions import ConfigError

_INCLUDE = re.compile(r"(?:-r\s*|--requirement[\s=]+)(.+)")
_INDEX_OPTION = re.compile(r"-[if]|--(?:(?:extra-)?index-url|find-links|no-index|trusted-host)\b")
_LOGIN = re.compile(r"(?P<scheme>\w+://)(?:(?P<login>[^\s/]+)@)?(?P<host>[^\s/]+)")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s#]+")


def name_of(requirement: str) -> str | None:
    """The package that a requirement names. A path, a URL or an option names none."""
    if requirement.endswith((".whl", ".zip", ".tar.gz")) and "@" not in requirement:
        return None
    try:
        return canonicalize_name(Requirement(requirement).name)
    except InvalidRequirement:
        return None


def arguments(requirements: Sequence[str]) -> list[str]:
    """A requirement such as `-r requirements.txt` is two arguments."""
    return [
        word
        for requirement in requirements
        for word in (_words(requirement) if requirement[:1] == "-" else [requirement])
    ]


def requirement_lines(requirements: Sequence[str]) -> list[str]:
    """The requirements, with each `-r FILE` replaced by that file's lines."""
    return [line for line, _ in _read(requirements, Path(), set()) if line]


def requirement_files(requirements: Sequence[str]) -> list[Path]:
    """The wheels and the files of requirements that they name."""
    named = (file or line for line, file in _read(requirements, Path(), set()))
    return [Path(file) for file in named if os.path.isfile(file)]


def index_options(requirements: Sequence[str]) -> list[str]:
    """The arguments among them that say where to look for releases."""
    lines = dict.fromkeys(requirement_lines(requirements))
    return arguments([line for line in lines if _INDEX_OPTION.match(line)])


def without_credentials(text: str) -> str:
    """Hide the login and the query of each URL. A token can stand in either."""
    text = _LOGIN.sub(lambda url: _url(url, url["login"] and "****"), text)
    return _QUERY.sub(r"\1****", text)


def with_credentials(text: str, requirements: Sequence[str]) -> str:
    """Give each URL the login that the requirements have for its host."""
    urls = _LOGIN.finditer(" ".join(requirement_lines(requirements)))
    logins = {url.group("scheme", "host"): url["login"] for url in urls if url["login"]}
    return _LOGIN.sub(
        lambda url: _url(url, logins.get(url.group("scheme", "host"), url["login"])), text
    )


def _url(url: re.Match[str], login: str | None) -> str:
    return f"{url['scheme']}{f'{login}@' if login else ''}{url['host']}"


def _read(lines: Sequence[str], folder: Path, seen: set[Path]) -> Iterator[tuple[str, Path | None]]:
    """Each line without a file, and each included file without a line."""
    for line in lines:
        included = _INCLUDE.fullmatch(line)
        file = folder / _words(included[1])[0] if included and included[1].strip() else None
        if file is None or not (os.path.isfile(file) and os.access(file, os.R_OK)):
            yield line, None  # the installer says what is wrong with it
        elif file.resolve() not in seen:
            seen.add(file.resolve())
            yield "", file
            text = file.read_text("utf-8-sig", errors="replace")
            text = re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], name[0]), text)
            cut = (re.split(r"(?:^|\s)(?:#|--hash|\\$)", row)[0] for row in text.splitlines())
            yield from _read([row.strip() for row in cut], file.parent, seen)


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise ConfigError(
            f"The requirement with {without_credentials(text)} has an open quote. Close it."
        ) from None
