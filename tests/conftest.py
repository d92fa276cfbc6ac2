import os

import pytest
from hypothesis import HealthCheck, settings

from rfpad.core.settings import SETTING
from tests.support.backends import NAMES, Backend

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=NAMES, scope="session")
def backend(request):
    return Backend(request.param)


@pytest.fixture(autouse=True)
def _no_behavior_is_set(monkeypatch):
    monkeypatch.delenv("RFPAD_BEHAVIOR", raising=False)
    yield
    SETTING.reset()
