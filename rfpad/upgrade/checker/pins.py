"""These names have moved to `rfpad.upgrade.prover`."""

from rfpad.upgrade.prover.pins import deciding_flags, keeps_outputs, pins_to_keep

__all__ = ["deciding_flags", "keeps_outputs", "pins_to_keep"]
