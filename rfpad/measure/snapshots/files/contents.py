"""Reading what a written file holds: text, JSON, arrays, tensors, images and sound.

Nothing in a file is executed. What cannot be read is left as a digest.
"""

import gzip
import hashlib
import importlib
import io
import itertools
import json
import warnings
import wave
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, cast

import numpy as np

from rfpad.measure.frameworks import ADAPTERS
from rfpad.measure.values import Values, read_values

MOST_TEXT_BYTES = 4 * 2**20
MOST_UNPACKED_BYTES = 2**31

Part = str | Values | bytes
"""A text, some tensors, or the digest of something that could not be read."""
_Parts = Iterator[tuple[str, Part]]

_MOST_NESTING = 3


def digest_of(file: IO[bytes]) -> bytes:
    file.seek(0)
    return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").digest()[:12]


def read_parts(file: IO[bytes], name: str = "", nesting: int = 0) -> _Parts:
    """Yield the parts of a file by their names. Large ones come one at a time."""
    file.seek(0)
    start = file.read(12)
    file.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield from _reader(start)(file, name, nesting)
    except Exception:  # any library may refuse it, or be missing
        yield name, digest_of(file)


def _reader(start: bytes) -> Callable[[IO[bytes], str, int], _Parts]:
    if start.startswith(b"\x93NUMPY"):
        return _array
    if start.startswith(b"PK\x03\x04"):
        return _archive
    if start.startswith(b"\x1f\x8b"):
        return _compressed
    if start.startswith(b"\x89HDF"):
        return _hdf5
    if start.startswith((b"\x89PNG", b"\xff\xd8\xff")):
        return _image
    if start.startswith(b"RIFF") and start.endswith(b"WAVE"):
        return _sound
    return _safetensors if start[4:9] == b"\0\0\0\0{" else _text


def _text(file: IO[bytes], name: str, _: int) -> _Parts:
    content = file.read(MOST_TEXT_BYTES + 1)
    if len(content) > MOST_TEXT_BYTES or b"\0" in content:
        raise ValueError("this is no text, or too much")
    text = content.decode()
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError:
        data = None
    yield from _fields(data, name) if data and isinstance(data, dict | list) else [(name, text)]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a repeated key would hide a value")
    return fields


def _fields(data: Any, name: str, read: Callable[[Any], Values] | None = None) -> _Parts:
    """Each tensor by its path, and then one text with a line for each other field."""
    lines, pending = [], [("", data)]
    addresses: dict[int, int] = {}
    while pending:
        path, node = pending.pop()
        if isinstance(node, Mapping) and node:
            items = sorted(node.items(), key=lambda item: str(item[0]), reverse=True)
            pending += [(f"{path}.{key}".lstrip("."), value) for key, value in items]
        elif isinstance(node, list | tuple) and any(not np.isscalar(item) for item in node):
            pending += [(f"{path}[{index}]", item) for index, item in enumerate(node)][::-1]
        elif read is not None and hasattr(node, "detach"):
            yield _joined(name, path), read(node)
        elif path.endswith(".shared_object_id") and isinstance(node, int):
            # Keras writes an object's address in memory, only to say which objects are one.
            lines.append(f"{path} = {addresses.setdefault(node, len(addresses))}")
        else:
            lines.append(f"{path} = {json.dumps(node, default=repr, ensure_ascii=False)}")
    yield name, "\n".join(lines)


def _array(file: IO[bytes], name: str, _: int) -> _Parts:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    for index in itertools.count():  # `np.save` may be called again on an open file.
        array = np.lib.format.read_array(file, allow_pickle=False)
        yield _joined(name, f"array {index + 1}" * bool(index)), read_values(array, ())
        if file.tell() >= size:
            return


def _archive(file: IO[bytes], name: str, nesting: int) -> _Parts:
    with zipfile.ZipFile(file) as archive:
        if any(member.endswith("/data.pkl") for member in archive.namelist()):
            yield from _checkpoint(file, name)
            return
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            with archive.open(member) as content:
                yield from _unpacked(content, _joined(name, member.filename), nesting)


def _compressed(file: IO[bytes], name: str, nesting: int) -> _Parts:
    with gzip.open(file) as content:
        yield from _unpacked(content, name, nesting)  # type: ignore[arg-type]


def _unpacked(content: IO[bytes], name: str, nesting: int) -> _Parts:
    copy = io.BytesIO()
    while chunk := content.read(2**24):
        if (copy.write(chunk) and copy.tell() > MOST_UNPACKED_BYTES) or nesting >= _MOST_NESTING:
            raise ValueError("this is too large to unpack")
    yield from read_parts(copy, name, nesting + 1)


def _checkpoint(file: IO[bytes], name: str) -> _Parts:
    torch = importlib.import_module("torch")
    file.seek(0)
    path = getattr(file, "name", None)
    data = torch.load(path or file, "cpu", weights_only=True, mmap=path is not None)
    frameworks = [importlib.import_module(ADAPTERS["torch"]).FRAMEWORK]
    yield from _fields(data, name, lambda tensor: read_values(tensor, frameworks))


def _safetensors(file: IO[bytes], name: str, _: int) -> _Parts:
    library = importlib.import_module("safetensors")
    has_bfloat16 = b'"BF16"' in file.read(min(int.from_bytes(file.read(8), "little"), 2**27))
    frameworks = [importlib.import_module(ADAPTERS["torch"]).FRAMEWORK] if has_bfloat16 else []
    with library.safe_open(file.name, "pt" if has_bfloat16 else "numpy") as tensors:
        for key in sorted(tensors.keys()):
            yield _joined(name, key), read_values(tensors.get_tensor(key), frameworks)
        yield from _fields(tensors.metadata(), name)


def _hdf5(file: IO[bytes], name: str, _: int) -> _Parts:
    with importlib.import_module("h5py").File(file) as root:
        paths: list[str] = []
        root.visit(paths.append)
        attributes: dict[str, Any] = {}
        for path in ["/", *paths]:
            if hasattr(node := root[path], "shape"):
                yield _joined(name, path), read_values(node[()], ())
            attributes |= {f"{path}.{k}": np.asarray(v).tolist() for k, v in node.attrs.items()}
        yield from _fields(attributes, name)


def _image(file: IO[bytes], name: str, _: int) -> _Parts:
    with importlib.import_module("PIL.Image").open(file) as image:
        if getattr(image, "n_frames", 1) > 1:
            raise ValueError("this is an animation")
        yield name, read_values(image, ())


def _sound(file: IO[bytes], name: str, _: int) -> _Parts:
    with wave.open(file, "rb") as sound:
        dtype = {1: "u1", 2: "<i2", 4: "<i4"}[sound.getsampwidth()]
        samples = np.frombuffer(sound.readframes(sound.getnframes()), dtype)
        described = {"samples": samples.reshape(-1, sound.getnchannels())}
        yield name, read_values(described | {"rate": np.array(sound.getframerate())}, ())


def _joined(*names: str) -> str:
    return "/".join(filter(None, names))
