import pytest


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path_factory, monkeypatch):
    """A file that a parallel test wrote into the checkout would count as a run's result."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
