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
from rfpad.torch.export.rules.elementwise import cast, detach
from rfpad.torch.export.rules.randomness import DRAWN_FOR_EACH_ROW, is_repeatable, note_known
from rfpad.torch.export.rules.registry import EXAMPLES, REWRITES, RULES, find, name_of
from rfpad.torch.export.rules.writes import out_of_place, write_back

__all__ = [
    "DRAWN_FOR_EACH_ROW",
    "EXAMPLES",
    "REWRITES",
    "RULES",
    "cast",
    "detach",
    "find",
    "is_repeatable",
    "name_of",
    "note_known",
    "out_of_place",
    "write_back",
]
