"""These names have moved to `rfpad.upgrade.prover`."""

from rfpad.upgrade.prover.proof import compare

__all__ = ["compare"]
