"""Adapts docstrings for the site's API reference. `zensical.toml` loads this."""

from typing import Any

import griffe


class ExamplesAsCode(griffe.Extension):
    """Griffe shows `>>>` lines as code only under the plural heading, "Examples"."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
