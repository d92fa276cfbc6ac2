import pytest

from behavior_versions import Behavior, flag
from tests.support.cli import POOL, config_file, rfpad_cli


def test_migrate_prints_a_diff_and_writes_only_when_told(tmp_path):
    path = config_file(tmp_path, POOL)
    before = path.read_text()
    assert "+behavior_version = 5" in rfpad_cli("migrate", path).out
    assert path.read_text() == before
    done = rfpad_cli("migrate", path, "--write", "--format", "json").json
    assert (done["written"], done["pins"]) == (True, {"pool_ignore_pad": False})
    assert rfpad_cli("check", path, "--from", 1).status == 0
    assert "nothing to do" in rfpad_cli("migrate", path, "--write").out


def test_versions_lists_each_flag_under_its_version():
    assert "3     pool_ignore_pad" in rfpad_cli("versions").out
    listed = rfpad_cli("versions", "MXNet", "--format", "json").json["versions"]
    assert [(v["version"], v["flags"]) for v in listed if v["flags"]] == [
        ("1.2", ["global_pool_ignore_pad"])
    ]


def test_explain_finds_a_flag_by_its_other_spelling_and_in_other_histories():
    text = rfpad_cli("explain", "rf_use_consistent_same_padding").out
    assert text.startswith("rf_use_same_static_padding: on from rfpad:5")
    (found,) = rfpad_cli("explain", "returnn-tf:rf_use_mask", "--format", "json").json["flags"]
    assert found["since"] == 23


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [(("explain", "rf_use_maks"), '"rf_use_mask"'), (("versions", "mxnt"), '"mxnet"')],
)
def test_a_misspelt_name_gets_a_suggestion(arguments, fix):
    status, _, err = rfpad_cli(*arguments)
    assert status == 2
    assert f"Did you mean {fix}?" in err


def test_migrate_refuses_a_file_whose_version_comes_from_the_environment(tmp_path, monkeypatch):
    path = config_file(tmp_path, POOL)
    path.write_text(before := path.read_text().replace("behavior_version = 1", ""))
    monkeypatch.setenv("RFPAD_BEHAVIOR", "3")
    status, _, err = rfpad_cli("migrate", path, "--write")
    assert (status, path.read_text()) == (2, before)
    assert "RFPAD_BEHAVIOR runs it at rfpad:3" in err


@pytest.mark.parametrize("arguments", [("versions", "loud"), ("explain", "loud:red")])
def test_a_toolkits_words_cannot_steer_the_terminal(arguments):
    class Loud(Behavior, history="loud", versions=[1, 2]):
        red: bool = flag(since=2, off="Plain.", on="\x1b[31mRed.", why="\x9b31m")

    out = rfpad_cli(*arguments).out
    assert "\\x1b[31mRed." in out
    assert out.replace("\n", "").isprintable()
