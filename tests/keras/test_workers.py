import subprocess
import sys

import pytest

from tests.support.shared import ROOT


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    command = [sys.executable, "-m", "tests.support.keras_workers", folder]
    subprocess.run(command, cwd=ROOT, check=True, timeout=300)
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_two_devices_reach_the_weights_of_one(printed):
    assert "2 replicas reach the weights of one" in printed["mirrored"]


@pytest.mark.parametrize("worker", ["0", "1"])
def test_workers_that_disagree_on_behavior_are_named(printed, worker):
    message = "workers disagree on the behavior: rfpad:5 on worker 0; rfpad:3 on worker 1."
    assert "agreed" in printed[worker]
    assert f"layer: {message}" in printed[worker]
    assert f"convert: {message}" in printed[worker]
