"""Auditing the flags of a toolkit that has nothing to do with conv or pool."""

import enum
import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import rfpad
from behavior_versions import Behavior, Setting, change, flag
from rfpad import histories
from rfpad.histories.default import RfpadBehavior

TOOLKIT = """\
import atexit, multiprocessing, os, subprocess, sys
from behavior_versions import Behavior, Setting, flag

class Mine(Behavior, history="mytk", versions=[1, 2, 3]):
    scale: bool = flag(since=2, off="Raw.", on="Scaled.", why="It trains better.")
    eps: float = flag(since=3, old=1e-5, new=1e-6, why="It is more exact.")
    name: str = flag(since=1, old="a", new="b", why="It never differs.")

SETTING = Setting(Mine, "MYTK_BEHAVIOR")
SETTING.set(1)

def norm():
    return SETTING.current().eps

def label():
    return SETTING.current().name
"""
EPS = {"eps": 1e-5}
BOTH = {"scale": False, "eps": 1e-5}


class Mode(enum.Enum):
    FAST = "fast"
    EXACT = "exact"


class Audited(Behavior, history="audited", versions=[1, 2, 3]):
    mode: Mode = flag(since=2, old=Mode.FAST, new=Mode.EXACT, why="It is exact.")
    sizes: list[int] = flag(since=3, old=[1], new=[2], why="They are larger.")
    layout: bool = flag(since=3, off="Rows.", on="Columns.", why="Speed.", keep="Pass rows=True.")


SETTING = Setting(Audited, "AUDITED_BEHAVIOR")


@pytest.fixture
def audit(tmp_path):
    def run(body, *options):
        main = textwrap.indent(textwrap.dedent(body), "    ")
        (script := tmp_path / "run.py").write_text(f"{TOOLKIT}if __name__ == '__main__':\n{main}")
        command = [sys.executable, "-m", "rfpad", "audit", "--format", "json", *options, script]
        done = subprocess.run(command, capture_output=True, text=True)
        is_report = done.stderr.startswith("{")
        return done.returncode, json.loads(done.stderr)["files"][0] if is_report else done.stderr

    return run


@pytest.mark.parametrize("options", [[], ["--to", "mytk:3"], ["--to", "3"], ["--from", "mytk:1"]])
def test_a_flag_that_is_read_is_unknown_and_pinned_and_the_others_are_cleared(audit, options):
    status, report = audit("norm()", *options)
    assert (status, report["from"], report["to"]) == (3, "mytk:1", "mytk:3")
    assert report["pins"] == {"eps": 1e-5}
    scale, eps = report["flags"]
    assert (scale["verdict"], eps["verdict"]) == ("unchanged", "unknown")
    assert eps["places"][0].endswith("run.py:13")


@pytest.mark.parametrize(
    ("body", "status", "pins"),
    [
        ("label()", 0, {}),
        ("pass", 3, BOTH),
        ("label(); vars(SETTING.current())['eps']", 3, BOTH),
        ("label(); dict(**SETTING.current().__dict__)", 3, BOTH),
        ("label(); SETTING.current().differing(Mine.at(3))", 3, BOTH),
        ("label(); atexit.register(norm)", 3, {"eps": 1e-5}),
        ("label(); atexit.unregister(atexit.register(norm))", 0, {}),
        ("label(); print(SETTING.current().version)", 0, {}),
        ("label(); size = 2 if SETTING.current().version < 3 else 1", 3, {}),
        ("label(); subprocess.run(['uname'], capture_output=True)", 0, {}),
        ("label(); os.system('ls . | wc -l > ' + os.devnull)", 0, {}),
        ("label(); subprocess.run([sys.executable, '-c', 'pass'])", 0, {}),
        ("label(); subprocess.run([sys.executable, '-I', '-c', 'pass'])", 3, BOTH),
        ("label(); sys.argv[1:] and norm() or os.system(f'{sys.executable} {__file__} 1')", 3, EPS),
        ("label(); os.system('true && ' + sys.executable + ' -c pass')", 0, {}),
        ("label(); multiprocessing.get_context('spawn').Pool(1).apply(norm)", 3, EPS),
        ("label(); multiprocessing.get_context('forkserver').Pool(1).apply(norm)", 3, EPS),
        ("label(); multiprocessing.get_context('spawn').Pool(1).apply(label)", 0, {}),
        ("label(); multiprocessing.get_context('fork').Pool(1).apply(norm)", 3, EPS),
    ],
)
@pytest.mark.skipif(os.name != "posix", reason="needs fork and a shell")
def test_only_a_run_that_was_seen_whole_clears_a_flag(audit, body, status, pins):
    found, report = audit(body, "--to", "mytk:3")
    assert (found, report["pins"]) == (status, pins)


@pytest.mark.parametrize(
    "late",
    [
        "import weakref; weakref.finalize(Mine, norm)",
        "kept = type('Kept', (), {'__del__': lambda _: norm()})()",
        "sys.last_value = type('Kept', (), {'__del__': lambda _: norm()})()",
    ],
)
def test_a_read_as_python_shuts_down_counts(audit, late):
    status, report = audit(f"label(); {late}")
    assert (status, report["pins"]) == (3, EPS)


def test_an_installed_toolkit_is_first_imported_by_the_script(audit, tmp_path, monkeypatch):
    (info := tmp_path / "installed-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: installed\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[rfpad.histories]\ninstalled = installed:SETTING\n")
    toolkit = TOOLKIT.replace('"mytk"', '"installed"').replace("[1, 2, 3]", "[1, 2, 3, 99]")
    (tmp_path / "installed.py").write_text(f"{toolkit}EPS = norm()")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    for target in ("installed:3", "99"):
        status, report = audit("import installed; installed.label()", "--to", target)
        assert (status, report["pins"]) == (3, {"eps": 1e-5})
    status, error = audit("open(__file__ + '.ran', 'w')", "--to", "installed:4")
    assert (status, list(tmp_path.glob("*.ran"))) == (2, [])
    assert "installed has versions 1 to 99" in error


def test_a_run_that_reads_nothing_is_reported_for_the_toolkit_that_it_set_up(audit):
    status, report = audit("pass")
    assert (status, report["from"], report["pins"]) == (3, "mytk:1", BOTH)


PLUG_IN = """\
from rfpad import histories
from rfpad.histories.default import RfpadBehavior

class PlugIn(histories.Behavior, history="plug", versions=[1, 2]):
    ignore_pad: bool = histories.flag(since=2, off="Zeros.", on="Ignored.", why="It is right.")
    def plan(self, layer):
        return RfpadBehavior.at(3 if self.ignore_pad else 2).plan(layer)
"""


@pytest.mark.parametrize(("definition", "status"), [("from plug import PlugIn\n", 1), (PLUG_IN, 3)])
def test_a_plan_is_proved_if_it_can_be_imported_and_else_pinned(
    audit, tmp_path, definition, status
):
    (tmp_path / "plug.py").write_text(PLUG_IN)
    call = "rfpad.max_pool(numpy.ones((1, 1, 2)), 2, padding=1, behavior=PlugIn.at(1))"
    found, report = audit(f"import numpy, rfpad\n{definition}{call}")
    assert (found, report["pins"]) == (status, {"ignore_pad": False})


def test_a_history_that_the_script_does_not_define_is_an_error(audit):
    status, error = audit("norm()", "--to", "yourtk:3")
    assert status == 2
    assert 'unknown history "yourtk"' in error


@pytest.mark.parametrize(
    ("version", "since", "pins"), [(1, 2, {"floor": 1.0}), (2, 3, {"floor": 2.0}), (3, None, {})]
)
def test_a_flag_that_changes_twice_is_judged_by_the_changes_on_the_way(version, since, pins):
    class Twice(Behavior, history="audited-twice", versions=[1, 2, 3, 4]):
        floor: float = flag(
            since=2, old=1.0, new=2.0, why="First.", later=[change(since=3, new=3.0, why="Again.")]
        )

    with rfpad.audit() as report:
        assert Twice.at(version).floor == version
    assert (report.pins, [each.since for each in report.flags]) == (pins, [since] * bool(since))
    assert not since or report.flags[0].change.endswith("After: The value is 3.0.")


def test_values_of_any_type_are_pinned_and_a_flag_without_a_key_gets_its_step():
    with rfpad.audit() as report:
        behavior = SETTING.current()
        assert (behavior.mode, behavior.sizes, behavior.layout) == (Mode.FAST, [1], False)
    assert report.pins == {"mode": Mode.FAST, "sizes": [1]}
    assert 'mode = "fast"' in str(report)
    assert "No pin keeps layout (3). Pass rows=True." in str(report)


def test_a_run_at_another_behavior_than_from_clears_nothing_after_it_reads_a_difference():
    with SETTING.scope(3), rfpad.audit(old=1) as report:
        assert SETTING.current().mode is Mode.EXACT
    assert report.pins == {"mode": Mode.FAST, "sizes": [1]}


def test_a_second_toolkit_is_judged_too_unless_another_one_is_named():
    def verdict(new):
        with rfpad.behavior(5), rfpad.audit(new=new) as report:
            rfpad.max_pool(np.ones((1, 1, 2)), 2)
            assert SETTING.current().sizes
        return report.verdict

    assert [verdict(new) for new in (None, "rfpad:5", "audited:2", "audited:3")] == [
        *("unknown", "unchanged", "unchanged", "unknown")
    ]


def test_the_users_own_read_of_a_padding_flag_is_not_left_to_the_prover():
    with rfpad.behavior(2), rfpad.audit(new=3) as report:
        rfpad.max_pool(np.ones((1, 1, 2)), 2)
        assert not rfpad.current_behavior().pool_ignore_pad
    assert (report.verdict, report.pins) == ("unknown", {"pool_ignore_pad": False})


def test_a_plug_ins_plan_is_proved_and_its_other_flags_are_watched():
    class PlugIn(histories.Behavior, history="audited-plug-in", versions=[1, 2]):
        ignore_pad: bool = flag(since=2, off="Zeros.", on="Ignored.", why="It is right.")
        scale: float = flag(since=2, old=1.0, new=2.0, why="It trains better.")

        def plan(self, layer):
            return RfpadBehavior.at(3 if self.ignore_pad else 2).plan(layer)

    def pins(reads_scale):
        with rfpad.behavior(PlugIn.at(1)), rfpad.audit() as report:
            rfpad.max_pool(np.ones((1, 1, 2)), 2)
            assert not reads_scale or rfpad.current_behavior().scale
        return report.verdict, report.pins

    try:
        assert [pins(False), pins(True)] == [("unchanged", {}), ("unknown", {"scale": 1.0})]
    finally:
        del histories.HISTORIES[PlugIn.history]


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.parametrize(("work", "status"), [("int", 0), ("padded", 1)])
def test_the_calls_of_a_fork_are_judged_too(audit, work, status):
    body = f"""
        import numpy, rfpad
        def pool():
            rfpad.max_pool(numpy.ones((1, 1, 2)), 2)
        def padded():
            rfpad.max_pool(numpy.ones((1, 1, 2)), 2, padding=1, behavior=1)
        pool()
        child = multiprocessing.get_context("fork").Process(target={work})
        with __import__("warnings").catch_warnings(action="ignore"):
            child.start()
        child.join()
    """
    assert audit(body)[0] == status
