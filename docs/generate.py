"""Write the pages that are made from the code: `python -m docs.generate`."""

from functools import partial
from pathlib import Path

from rfpad.histories import registry_named
from rfpad.upgrade.reports.registry import history_markdown

_NOTICE = "<!-- Made by `python -m docs.generate`. Edit the code, not this page. -->"


def page_of(history: str) -> str:
    """What `rfpad versions HISTORY --format markdown` prints, under a notice."""
    return f"{_NOTICE}\n{history_markdown(registry_named(history))}\n"


GENERATED = {
    "flags.md": partial(page_of, "rfpad"),
    "toolkits/returnn-versions.md": partial(page_of, "returnn-torch"),
}

if __name__ == "__main__":
    for page, make in GENERATED.items():
        (Path(__file__).parent / page).write_text(make())
