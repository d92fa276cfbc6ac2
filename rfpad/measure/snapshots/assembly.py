"""Putting one snapshot together from what a run's processes recorded, printed and wrote."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from behavior_versions.errors import printable
from rfpad.measure.snapshots import encoding, storage
from rfpad.measure.snapshots.files.accesses import stamp
from rfpad.measure.snapshots.files.contents import digest_of, read_parts
from rfpad.measure.snapshots.files.search import MOST_FILES, FileSearch, Written, opened_and_written
from rfpad.measure.snapshots.summary import ACTIVATION_BUCKETS, WEIGHT_BUCKETS
from rfpad.measure.snapshots.words import without_progress_bars, without_secrets
from rfpad.measure.snapshots.writer import LISTED_BYTES, SUMMARIZED_BYTES, RecordWriter
from rfpad.runs import Watch
from rfpad.runs.process import MAIN

MOST_PRINTED_BYTES = 4 * 2**20
_MOST_STAMPS = 500_000
_FEW_TENSORS = 16
_NO_DIGEST = hashlib.sha256().hexdigest()


class Recording(NamedTuple):
    """A snapshot in the folder of its run, and what it holds."""

    path: Path
    calls: int
    kept: int
    files: int
    lines: int
    doubts: list[str]
    """Why no comparison with it can say `same`."""


def assemble(watch: Watch, search: FileSearch, printed: Sequence[Path]) -> Recording:
    reports = {message.process: message.data for message in watch.messages("recorded")}
    doubts = [*watch.doubts, *(message.data for message in watch.messages("doubt"))]
    parts = sorted(watch.folder.glob("*.records"), key=lambda part: (part.stem != MAIN, part.stem))
    if any(part.stem not in reports for part in parts):
        doubts.append(
            "A process that called a model was killed, or had not ended when the run did. Let the "
            "program close its workers, and wait for them."
        )
    parts = [part for part in parts if part.stem in reports]

    renamed = _with_steady_names([message.data for message in watch.messages("temporary")])
    files, writer = search.written(watch), RecordWriter(watch.folder / "files")
    for file in files:
        _write_file(file, writer, renamed, doubts)
    writer.flush()
    if not search.is_complete:
        doubts.append(
            f"The working directory and the arguments hold more than {MOST_FILES:,} files, too "
            "many to search for written ones. Run the program in a folder of its own."
        )
    text, rest = _printed_text(printed)
    digests = [each["further_digest"] for each in reports.values()]
    digests = sorted({*digests, writer.further_digest.hexdigest(), rest} - {_NO_DIGEST})

    main = reports.get(MAIN, {})
    wrote = [*opened_and_written(watch), *(str(file.path) for file in files)]
    # Native code opens files unseen. But a program first looks whether its cache is there.
    looks = [message.data for message in watch.messages("looked for")]
    wrote += [path for path, found in looks if found is None]
    stamps = {mark: renamed(os.path.basename(path)) for path in wrote if (mark := stamp(path))}
    relied_on = {found for path, found in looks if found and found == stamp(path)}
    read = sorted(relied_on.union(each.data for each in watch.messages("read")) - stamps.keys())
    if len(stamps) + len(read) > _MOST_STAMPS:
        doubts.append("The program opened too many files to tell which an earlier run wrote.")
        stamps, read = {}, []
    run: dict[str, Any] = {
        "packages": {n: v for each in reports.values() for n, v in each["packages"].items()},
        "behaviors": list(dict.fromkeys(b for each in reports.values() for b in each["behaviors"])),
        "is_threaded": sum(each["threads"] for each in reports.values()) > 1,
        "further_calls": sum(each["further_calls"] for each in reports.values()),
        "further_digest": " ".join(digests) or _NO_DIGEST,
        "printed": renamed(text),
        "random": main.get("random", {}),
        "wrote": stamps,
        "read": read,
    }
    room = storage.MAX_BYTES - len(encoding.line("run", **run)) - 2**20
    parts = _fitting([*parts, *[watch.folder / "files"] * bool(writer.size)], room, doubts)
    doubts = list(dict.fromkeys(doubts))
    path = watch.folder / "snapshot"
    path.write_bytes(storage.packed([*_lines(parts), encoding.line("run", **run, doubts=doubts)]))
    calls, kept = (sum(each[key] for each in reports.values()) for key in ("calls", "kept"))
    return Recording(path, calls, kept, len(files), len(text.splitlines()), doubts)


def _fitting(parts: list[Path], room: int, doubts: list[str]) -> list[Path]:
    """Each process stays within the limit of a file, but many together may not."""
    fitting = []
    for part in parts:
        if (size := part.stat().st_size) > room:
            doubts.append("The run's processes recorded too much for one file. Shorten the run.")
        else:
            fitting.append(part)
            room -= size + 100
    return fitting


def _lines(parts: list[Path]) -> Iterator[bytes]:
    for index, part in enumerate(parts):
        if index:
            yield encoding.line("part")
        yield part.read_bytes()


def _with_steady_names(temporary: list[str]) -> Callable[[str], str]:
    """Replace the names that `tempfile` made up, which differ in every run."""
    made_up = set(temporary)
    if not made_up:
        return str
    return lambda text: re.sub(
        r"[\w.+-]{8,}", lambda word: "<temporary>" if word[0] in made_up else word[0], text
    )


def _printed_text(paths: Sequence[Path]) -> tuple[str, str]:
    """The start of what was printed, and a digest of the rest."""
    start, rest = b"", hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            start += file.read(MOST_PRINTED_BYTES - len(start))
            while chunk := file.read(2**20):
                rest.update(chunk)
    return without_progress_bars(start.decode(errors="backslashreplace")), rest.hexdigest()


def _write_file(
    file: Written, writer: RecordWriter, renamed: Callable[[str], str], doubts: list[str]
) -> None:
    fields: dict[str, Any] = {"texts": {}, "values": {}, "unread": {}}
    try:
        with file.path.open("rb") as whole:
            whole.seek(file.start)
            content = io.BytesIO(whole.read()) if file.start else whole
            digest = digest_of(content).hex()
            if writer.size > LISTED_BYTES:
                writer.further_digest.update(f"{renamed(file.name)!a}{digest}".encode())
                return
            room = SUMMARIZED_BYTES - writer.size
            for name, part in read_parts(content) if room > 0 else [("", bytes.fromhex(digest))]:
                if isinstance(part, dict):
                    is_few = len(fields["values"]) < _FEW_TENSORS
                    values = {f"{name}{path}": value for path, value in part.items()}
                    buckets = ACTIVATION_BUCKETS if is_few else WEIGHT_BUCKETS
                    fields["values"] |= writer.results(values, buckets)
                elif isinstance(part, str) and (room := room - 6 * len(part)) > 0:
                    fields["texts"][name] = without_secrets(renamed(without_progress_bars(part)))
                else:
                    raw = part if isinstance(part, bytes) else digest_of(io.BytesIO(part.encode()))
                    fields["unread"][name] = raw.hex()
    except OSError as error:
        doubts.append(f"The written file {printable(file.name)} cannot be read: {error.strerror}.")
        return
    argument = file.argument and renamed(file.argument)
    writer.write("file", name=renamed(file.name), argument=argument, digest=digest, **fields)
