import pytest

import rfpad
from tests.support.ports import record


@pytest.fixture
def ported(tmp_path):
    """Compare two calls. Each is a model and its inputs."""

    def compare(old, new, **options):
        paths = record(tmp_path / "old", *old), record(tmp_path / "new", *new)
        return rfpad.compare(*paths, **options)

    return compare
