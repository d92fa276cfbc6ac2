"""Released numbers. To add a new version to them, run `python -m tests.histories.test_frozen`."""

import json
from pathlib import Path

import pytest

from behavior_versions import Setting
from behavior_versions.testing import assert_frozen
from rfpad.core.layer import OPS
from rfpad.histories import NotModelledError, history_named
from tests.support.backends import Backend

FOLDER = Path(__file__).with_name("frozen")
CALLS = [json.loads(line) for line in (FOLDER / "calls.jsonl").read_text().splitlines()]
OTHERS = ["aidge", "mxnet", "onnxruntime", "returnn-tf", "returnn-torch"]


def results(backend, behavior):
    for call in CALLS:
        try:
            yield backend.run(**call, behavior=behavior)
        except NotModelledError:
            yield None


def check(history, backend, update=False):
    setting = Setting(history_named(history), "FROZEN_BEHAVIOR")
    path = FOLDER / f"{history}.json"
    assert_frozen(setting, lambda: results(backend, setting.current()), path, update)


def test_a_released_version_keeps_its_flags_and_numbers(backend):
    check("rfpad", backend)


@pytest.mark.slow
@pytest.mark.parametrize("history", OTHERS)
def test_another_toolkits_release_keeps_its_flags_and_numbers(history):
    check(history, Backend("numpy"))


def test_the_calls_cover_every_op_and_tell_every_version_from_the_last():
    assert {call["op"] for call in CALLS} == set(OPS)
    versions = history_named("rfpad").versions
    assert len({repr([*results(Backend("numpy"), v)]) for v in versions}) == len(versions)


if __name__ == "__main__":
    for name in ("rfpad", *OTHERS):
        check(name, Backend("numpy"), update=True)
