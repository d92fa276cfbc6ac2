"""The commands on a toolkit with later changes, old versions, and its own key and table."""

import pytest

import rfpad
from behavior_versions import Behavior, ConfigError, Setting, change, flag
from rfpad import histories
from tests.support.cli import rfpad_cli

WORDS = {"off": "Off.", "on": "On.", "why": "Why."}


class Aged(Behavior, history="aged", versions=[1, 2, 3, 4], deprecated=[2], retired=[1]):
    noise_floor: float = flag(
        since=2, old=0.5, new=0.25, why="A.", later=[change(since=4, new=0.125, why="B | <b>*.")]
    )
    whiten: bool = flag(since=3, aliases=("whitening",), **WORDS)


SETTING = Setting(Aged, "AGED_BEHAVIOR", key="compat", table="model.options", extra_keys=["bins"])


class Bare(Behavior, history="bare", versions=[1, 2, 3, 7]):
    squash: bool = flag(since=2, **WORDS)


@pytest.fixture
def write(tmp_path):
    def run(text, name="model.toml"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    yield run
    SETTING.reset()


@pytest.fixture
def bare_is_installed(monkeypatch):
    monkeypatch.setattr(histories, "_imported", {"bare"})


@pytest.mark.parametrize("migrate", [rfpad.migrate, SETTING.migrate])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", "[model]\nwidth = 3\n[model.options]\ncompat = 1\nbins = 80\n"),
        ("a.toml", "model.options.compat = 1\n"),
        ("a.toml", "[tool.model]\noptions = {compat = 'aged:1'}\n"),
        ("a.toml", "[model.options]\nwhiten = false\n"),
        ("a.toml", "compat = 1\n"),
        ("a.yaml", "\ufeffmodel:\r\n  options:\r\n    compat: 1  # old\r\n"),
        ("a.json", '{"model": {"options": {"compat": 1}}}'),
    ],
)
def test_a_toolkits_own_key_and_table_are_found_and_migrated(write, migrate, name, text):
    path = write(text, name)
    (report,) = rfpad_cli(
        "check", path.parent if "compat" in text else path, "--format", "json"
    ).json["files"]
    assert (report["from"], report["verdict"]) == ("aged:1", "unknown")
    assert set(report["pins"]) - {"whiten"} == {"noise_floor"}
    assert "Version 1 is retired" in report["notes"][0]
    migrate(path, write=True)
    assert "behavior_version" not in path.read_text()
    assert str(SETTING.configure(path)) == "aged:4,noise_floor=0.5,whiten=false"
    assert rfpad.check(path).verdict == "unchanged"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[model]\ncompat = 3", r":2: .*inside another table"),
        ("[model]\nwhiten = true\n[model.options]\ncompat = 3", ":2: .*not read in model"),
        ("compat = 3\n[model.options]\nbins = 1", ":1: .*not read at the top level"),
        ("[model.option]\ncompat = 3", 'Did you mean the table "model.options"'),
        ("[model.options]\ncompta = 3", 'Did you mean "compat"'),
        ("[model.options]\nbehavior_version = 3", "unknown key"),
        ("behavior_version = 'aged:3'", 'Name the key "compat"'),
        ("[model.options]\ncompat = 9", ":2: compat: unknown behavior version"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(write, text, problem):
    with pytest.raises(ConfigError, match=problem):
        SETTING.configure(write(text))


def test_a_value_computed_from_a_toolkits_own_key_stops_a_migration(write):
    path = write("model: {options: {compat: 3}}\nname: v${model.options.compat}", "a.yaml")
    with pytest.raises(ConfigError, match="computes a value from compat"):
        rfpad.migrate(path)


def test_rfpads_version_and_a_toolkits_own_key_share_a_file(write):
    path = write("behavior_version = 5\n[model.options]\ncompat = 3\n")
    ours, theirs = rfpad_cli("check", path, "--format", "json").json["files"]
    assert (ours["from"], theirs["from"]) == ("rfpad:5", "aged:3")
    assert theirs["pins"] == {"noise_floor": 0.25}


@pytest.mark.parametrize("text", ["behavior_version = 2", "rate = 0.1"])
@pytest.mark.parametrize("history", ["bare", "rfpad"])
def test_an_ambiguous_file_gets_no_pins_and_is_clear_once_migrated(
    write, bare_is_installed, text, history
):
    path = write(text)
    report = rfpad.check(path)
    assert (report.verdict, report.old, report.pins) == ("unknown", None, {})
    assert f"--to {history}:latest" in report.doubts[0]
    migrated = rfpad.migrate(path, f"{history}:latest", write=True).new
    report = rfpad.check(path)
    assert (report.verdict, report.old) == ("unchanged", migrated)


def test_a_bare_from_is_never_taken_for_rfpads_in_another_toolkits_file(write, bare_is_installed):
    with pytest.raises(ConfigError, match="does not say whether it is for rfpad or for bare"):
        rfpad.check(write("behavior_version = 2"), old=1)
    hidden = write("_base_: missing.yaml\nmodel: {options: {whiten: false}}", "a.yaml")
    assert rfpad.check(hidden, old=3).pins == {"noise_floor": 0.25}


def test_a_plan_is_judged_at_each_value_of_a_flag_that_changes_twice(write):
    class Thrice(histories.Behavior, history="thrice", versions=[1, 2, 3]):
        fill: str = flag(
            since=2, old="zero", new="skip", why="A.", later=[change(since=3, new="nil", why="B.")]
        )

        def plan(self, layer):
            axes = tuple(map(histories.sliding_axis, layer.windows, layer.padding))
            return histories.Plan(layer.op, axes, zero_padding=self.fill != "skip")

    layers = "layers = [{op = 'max_pool', kernel = 2, padding = 1, lengths = false}]"
    path = write(f"behavior_version = 'thrice:1'\n{layers}")
    assert [rfpad.check(path, new=new).verdict for new in (2, 3)] == ["changes", "unchanged"]
    assert rfpad.check(path, old=2).pins == {"fill": "skip"}
    assert rfpad.check(path, old="rfpad:3", new="thrice:3").pins == {"fill": "skip"}


def test_the_library_also_writes_a_top_level_version_with_its_history(write):
    path = write("behavior_version = 2\n")
    assert Setting(Bare, "BARE").migrate(path).after == 'behavior_version = "bare:7"\n'


@pytest.mark.parametrize(("version", "owner"), [(5, "rfpad:5"), (7, "bare:7")])
def test_a_version_that_only_one_toolkit_has_is_that_toolkits(
    write, bare_is_installed, version, owner
):
    assert str(rfpad.check(write(f"behavior_version = {version}")).old) == owner


def test_a_migration_does_not_aim_at_a_retired_version(write):
    with pytest.raises(ConfigError, match="aged:1 is retired"):
        rfpad.migrate(write("compat = 1"), 1)
    assert "aged:2 is deprecated" in rfpad.migrate(write("compat = 1"), 2).notes[-1]


def test_a_migration_stops_before_each_change_that_has_no_key(write):
    class Keyless(Behavior, history="keyless", versions=[1, 2, 3, 4]):
        back: bool = flag(
            since=2, keep="A.", later=[change(since=4, new=False, why="Why.", keep="B.")], **WORDS
        )
        other: bool = flag(since=3, keep="C.", **WORDS)

    for migrate in (rfpad.migrate, Setting(Keyless, "KEYLESS").migrate):
        path = write("[keyless]\nbehavior_version = 1")
        reached = [migrate(path, accept=accept).new.version for accept in ([], [2], [3])]
        assert reached == [1, 2, 4]
        (stop,) = migrate(write("[keyless]\nbehavior_version = 3")).obstacles
        assert stop == (4, "back", "B.")
    assert "No pin holds back back, from version 4. B." in rfpad.check(path).doubts


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.toml", "compat = 4\r\nwhiten = false  # old\r\nx = 1\r\n", "compat = 4\r\nx = 1\r\n"),
        ("a.toml", 'compat = "aged:4,whitening=false"', 'compat = "aged:4"'),
        ("a.toml", "model.options = {compat = 4, whiten = false}", "model.options = {compat = 4}"),
        ("a.yaml", "compat: 4\nwhitening: no", "compat: 4\n"),
        ("a.json", '{\n "whiten": false,\n "compat": 4\n}', '{\n "compat": 4\n}'),
        ("a.json", '{\n "compat": 2,\n "whiten": false\n}', '{\n "compat": 4\n}'),
    ],
)
def test_pruning_takes_out_a_pin_and_nothing_else(write, name, before, after):
    migration = rfpad.migrate(write(before, name), unneeded=["noise_floor"], prune=["whiten"])
    assert (migration.after, migration.new) == (after, Aged.at(4))
    assert (migration.pins, migration.removed) == ({}, {"whiten": False})


def test_a_pin_that_stands_elsewhere_is_left_with_a_note(write):
    path = write("base: &base {whiten: false}\nmodel:\n  options: {<<: *base, compat: 4}", "a.yaml")
    migration = rfpad.migrate(path, prune=["whiten"])
    assert (migration.diff, migration.removed) == ("", {})
    assert "Remove it yourself" in migration.notes[-1]


def test_a_returnn_key_is_pruned_only_with_its_own_lines(write):
    head = '#!rnn.py\nbackend = "torch"\nbehavior_version = 24\n'
    for line, after in [
        ("rf_use_mask_conv = False\n", ""),
        ("rf_use_mask_conv = False; a = 1\n", None),
    ]:
        migration = rfpad.migrate(write(head + line, "a.config"), 24, prune=["rf_use_mask_conv"])
        assert migration.after == head + (line if after is None else after)


def test_versions_and_explain_show_every_change_and_the_old_versions():
    text = rfpad_cli("versions", "aged").out
    changes = [
        "2     noise_floor: 0.5 becomes 0.25",
        "3     whiten",
        "4     noise_floor: 0.25 becomes 0.125",
    ]
    assert [line for line in text.splitlines() if line[:1] in list("234")] == changes
    assert "Version 1 is retired.\nVersion 2 is deprecated." in text
    versions = rfpad_cli("versions", "aged", "--format", "json").json["versions"]
    assert [(v["flags"], v["retired"]) for v in versions[::3]] == [
        ([], True),
        (["noise_floor"], False),
    ]
    text = rfpad_cli("explain", "aged:noise_floor").out
    assert "0.5 becomes 0.25 from aged:2" in text
    assert "0.25 becomes 0.125 from aged:4" in text


def test_the_markdown_page_has_a_row_for_each_change_and_keeps_words_as_text():
    page = rfpad_cli("versions", "aged", "--format", "markdown").out
    assert "Version 1 is retired. Version 2 is deprecated." in page
    assert page.splitlines()[-1] == (
        "| 4 | `noise_floor`: 0.25 becomes 0.125 | The value is 0.25. | The value is 0.125. | "
        r"B \| &lt;b&gt;\*. | `noise_floor = 0.25` |"
    )
