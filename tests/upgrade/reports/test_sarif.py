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


def test_each_rule_has_the_texts_that_code_scanning_shows(sarif):
    for rule in sarif["runs"][0]["tool"]["driver"]["rules"]:
        texts = [rule[key]["text"] for key in ("shortDescription", "fullDescription", "help")]
        assert len(set(texts)) == 3
        assert all(0 < len(text) <= 1024 for text in texts)


def test_a_fingerprint_tells_findings_apart_and_survives_a_move_to_another_line(tmp_path):
    def findings(path):
        (run,) = rfpad_cli("check", "--format", "sarif", path).json["runs"]
        return [
            (each["partialFingerprints"], each["locations"][0]["physicalLocation"]["region"])
            for each in run["results"]
        ]

    path = Path(config_file(tmp_path, SUBSAMPLE, SUBSAMPLE | {"name": "other"}))
    (first, line), (second, _) = findings(path)
    path.write_text(f"# a new comment\n{path.read_text()}")
    (first_again, new_line), (second_again, _) = findings(path)
    assert first == first_again != second == second_again
    assert new_line != line
