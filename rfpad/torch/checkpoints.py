"""How a layer's behavior is stored with its weights.

Every checkpoint format keeps tensors, so each layer adds one tensor to the state dict: its record.
The record is a CRC-32 and then the behavior's text, with one float32 cell for each bit. Bits
survive a cast to any float type, and any average of equal records. An average of different records
has cells that are neither off nor on, however lopsided it is.
"""

import weakref
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from rfpad.histories import Behavior, parse_behavior

RECORD_KEY = "rfpad_behavior"

_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 256
"""One block holds any behavior of rfpad's own history, so that its records all have one shape."""
_owners = WeakIdKeyDictionary()
"""For each record in a live state dict, a weak reference to the layer that wrote it."""


class BehaviorMismatchError(ConfigError, RuntimeError):
    """Two behaviors that must be equal are not. Like torch's loading errors, a `RuntimeError`."""


class RecordedModule(nn.Module):
    """A module that writes its behavior into its state dict, and reads it back."""

    behavior: Behavior
    _unread: tuple[Tensor, str, RemovableHandle] | None = None
    """A record that a loader fills in place, its key, and the hook that will read it."""

    @property
    def rfpad_behavior(self) -> Tensor:
        """The record. Some loaders get and set each key of a state dict as an attribute."""
        return encode(self.behavior)

    def _adopt(self, saved: Behavior, key: str) -> None:
        """Take on the behavior of a checkpoint, or raise `BehaviorMismatchError`."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._read_expected_record()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        record = destination[prefix + RECORD_KEY] = self.rfpad_behavior
        note_owner(record, self)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **more: Any) -> None:
        key = prefix + RECORD_KEY
        if key in state_dict:
            self._load_record(state_dict.pop(key), key)
        super()._load_from_state_dict(state_dict, prefix, *rest, **more)

    def _load_record(self, stored: object, key: str) -> None:
        self._forget_expected_record()
        if isinstance(stored, Tensor) and stored.is_meta:
            return  # it came with no weights either
        self._adopt(read_record(stored, key), printable(key))

    def _expect_record(self, record: Tensor, key: str) -> None:
        """Read this record before the next call, unless `load_state_dict` brings one first.

        A loader that fills a state dict in place changes the weights without a word to the module.
        """
        self._forget_expected_record()
        self._unread = record, key, self.register_forward_pre_hook(_read_before_call)

    def _read_expected_record(self) -> None:
        if self._unread is not None:
            record, key, _ = self._unread
            # If this raises, the record stays, and so each call raises.
            self._adopt(read_record(record, key), printable(key))
            self._forget_expected_record()

    def _forget_expected_record(self) -> None:
        if self._unread is not None:
            vars(self).pop("_unread")[2].remove()


def _read_before_call(module: Any, args: Any) -> None:
    module._read_expected_record()


def note_owner(record: Tensor, module: nn.Module) -> None:
    """Remember which module has put a record into a state dict."""
    _owners[record] = weakref.ref(module)


def owner_of(record: object) -> Any:
    """Find the module whose `state_dict` returned this very record."""
    reference = _owners.get(record) if isinstance(record, Tensor) else None
    return reference() if reference else None


def read_record(stored: object, key: str, parse: Callable[[str], Any] = parse_behavior) -> Any:
    """Decode the record under a key, or raise a `BehaviorMismatchError` that names the key."""
    try:
        return decode(stored, parse)
    except ConfigError as error:
        raise BehaviorMismatchError(f"{printable(key)}: {error}") from None


def encode(behavior: Behavior | str) -> torch.Tensor:
    """Build the record of a behavior, on the CPU."""
    text = str(behavior).encode()
    data = _checksum(text) + text
    data += bytes(-len(data) % _BLOCK_BYTES)
    return torch.from_numpy(np.unpackbits(np.frombuffer(data, np.uint8)).astype(np.float32))


def decode(record: object, parse: Callable[[str], Any] = parse_behavior) -> Any:
    """Read a record, or raise `ConfigError`."""
    if isinstance(record, torch.Tensor) and record.numel():
        cells = record.detach().cpu().double().flatten()
        bits = cells != 0
        data = np.packbits(bits.numpy()).tobytes()
        text = data[_CHECKSUM_BYTES:].rstrip(b"\0")
        unmixed = torch.allclose(cells[bits], cells.max(), rtol=1e-4, atol=0)
        if text and unmixed and data[:_CHECKSUM_BYTES] == _checksum(text):
            return parse(text.decode(errors="replace"))
    raise ConfigError(
        "the stored behavior is damaged, or is an average of different behaviors. Average only "
        "checkpoints of one behavior, or delete this key to keep the model's own."
    )


def _checksum(text: bytes) -> bytes:
    return zlib.crc32(text).to_bytes(_CHECKSUM_BYTES, "big")
