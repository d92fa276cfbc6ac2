"""Released numbers. Rows may be added to the table; none is ever changed or removed."""

import json
from pathlib import Path

import numpy as np
import pytest

from rfpad.core.layer import OPS
from rfpad.histories.default import RfpadBehavior

ROWS = [
    json.loads(line) for line in Path(__file__).with_name("frozen.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("version", RfpadBehavior.versions)
def test_a_released_version_keeps_its_numbers(backend, version):
    for row in ROWS:
        y, out_lengths = backend.run(row["op"], **row["args"], behavior=version)
        np.testing.assert_allclose(y, np.array(row["y"][str(version)], float), 1e-6, 1e-6)
        assert out_lengths == row["out_lengths"]


def test_the_table_covers_every_op_and_tells_every_version_from_the_last():
    assert {row["op"] for row in ROWS} == set(OPS)
    for version in RfpadBehavior.versions[1:]:
        assert any(row["y"][str(version)] != row["y"][str(version - 1)] for row in ROWS)


def test_a_released_flag_keeps_its_version():
    assert {name: flag.since for name, flag in RfpadBehavior.flags.items()}.items() >= {
        "global_pool_ignore_pad": 2,
        "pool_ignore_pad": 3,
        "rf_use_mask": 4,
        "rf_use_same_static_padding": 5,
    }.items()
