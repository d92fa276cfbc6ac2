import json
import os
from pathlib import Path

import jsonschema
import pytest

from tests.support.cli import POOL, SUBSAMPLE, config_file, rfpad_cli
from tests.support.shared import unavailable


@pytest.fixture
def sarif(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config_file(tmp_path, SUBSAMPLE | {"name": "[a](b)"}, POOL | {"padding": 0}, name="a b.toml")
    bare = config_file(tmp_path, name="bare.toml")
    return rfpad_cli("check", "--format", "sarif", "a b.toml", bare, "missing.toml").json


def test_each_finding_points_at_its_line(sarif):
    (run,) = sarif["runs"]
    changes, unknown = run["results"]
    assert (changes["ruleId"], unknown["ruleId"]) == ("changes", "unknown")
    place = changes["locations"][0]["physicalLocation"]
    assert place == {"artifactLocation": {"uri": "a%20b.toml"}, "region": {"startLine": 3}}
    assert changes["message"]["text"].startswith(r"\[a\](b)")
    assert run["invocations"][0]["executionSuccessful"] is False


def test_the_sarif_is_valid(sarif):
    if not (path := os.environ.get("RFPAD_SARIF_SCHEMA")):
        unavailable("RFPAD_SARIF_SCHEMA does not name a copy of the SARIF 2.1.0 schema")
    validator = jsonschema.Draft7Validator(json.loads(Path(path).read_text("utf-8-sig")))
    validator.validate(sarif)
    assert not validator.is_valid(sarif | {"version": "2"})
