"""Write the page that is made from the code: `python -m docs.generate`."""

import re
from pathlib import Path

from rfpad.histories import registry_named
from rfpad.upgrade.reports.registry import history_markdown

FLAGS_PAGE = Path(__file__).with_name("flags.md")
_HEAD = "<!-- Made by `python -m docs.generate`. Edit the code, not this page. -->\n# Flags\n"


def flags_page() -> str:
    """What `rfpad versions HISTORY --format markdown` prints, as a section for each history."""
    pages = [history_markdown(registry_named(name)) for name in ("rfpad", "returnn-torch")]
    return "\n".join([_HEAD, *(re.sub("^#", "##", page) + "\n" for page in pages)])


if __name__ == "__main__":
    FLAGS_PAGE.write_text(flags_page())
