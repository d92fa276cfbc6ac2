"""Changing environment variables."""

import contextlib
import os
from collections.abc import Iterator, Mapping

Variables = Mapping[str, str | None]
"""Values by name. `None` stands for a variable that is not set."""


def set_variables(variables: Variables) -> None:
    for name, text in variables.items():
        if text is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = text


@contextlib.contextmanager
def variables_set(variables: Variables) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    set_variables(variables)
    try:
        yield
    finally:
        set_variables(before)
