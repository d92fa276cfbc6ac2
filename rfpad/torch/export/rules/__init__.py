"""How each op runs on all inputs of a padded batch at once."""

from rfpad.torch.export.rules import (  # noqa: F401  (importing them fills the tables)
    attention,
    factories,
    indexing,
    norms,
    padding,
    products,
    recurrent,
    reductions,
    resampling,
    shapes,
    slicing,
    windows,
)
from rfpad.torch.export.rules.constants import padding_after, padding_of
from rfpad.torch.export.rules.elementwise import cast, detach
from rfpad.torch.export.rules.randomness import draws, note_known, updates_statistics
from rfpad.torch.export.rules.registry import apply_rule, example, name_of, rewrite, rule
from rfpad.torch.export.rules.writes import out_of_place, write_back

__all__ = [
    "apply_rule",
    "cast",
    "detach",
    "draws",
    "example",
    "name_of",
    "note_known",
    "out_of_place",
    "padding_after",
    "padding_of",
    "rewrite",
    "rule",
    "updates_statistics",
    "write_back",
]
