"""These names have moved to `rfpad.upgrade.prover`."""

from rfpad.upgrade.prover.move import Move, borrow

__all__ = ["Move", "borrow"]
