import subprocess
import sys

import numpy as np
import pytest

from behavior_versions import Behavior, ConfigError, Setting, change, flag
from behavior_versions.testing import assert_frozen

WHY = {"why": "Why."}


def release(versions=(1, 2), retired=(), **flags):
    flags = {"gain": flag(since=2, old=1.0, new=2.0, **WHY)} | flags
    flags = {name: declared for name, declared in flags.items() if declared}
    body = {"__annotations__": dict.fromkeys(flags, float), **flags}
    registry = type("Tk", (Behavior,), body, history="tk", versions=versions, retired=retired)
    return Setting(registry, "TK_BEHAVIOR")


@pytest.fixture
def path(tmp_path):
    assert_frozen(release(), lambda: 0, tmp_path / "frozen.json", update=True)
    return tmp_path / "frozen.json"


def test_run_is_called_at_each_version_that_is_not_retired(tmp_path):
    setting, seen = release((1, 2, 3), retired=[1]), []
    assert_frozen(setting, lambda: seen.append(str(setting.current())), tmp_path / "a", update=True)
    assert seen == ["tk:2", "tk:3"]


def test_a_new_version_fails_until_update_adds_it_and_nothing_else(path):
    before = path.read_text().splitlines()
    later = [change(since=3, new=3.0, **WHY)]
    setting = release((1, 2, 3), gain=flag(since=2, old=1.0, new=2.0, later=later, **WHY))
    with pytest.raises(AssertionError, match=r"tk:3: the file lacks it.*update=True"):
        assert_frozen(setting, lambda: 0, path)
    assert_frozen(setting, lambda: 0, path, update=True)
    assert_frozen(setting, lambda: 0, path)
    after = [line.removesuffix(",") for line in path.read_text().splitlines()]
    assert after[:3] == [line.removesuffix(",") for line in before[:3]]


@pytest.mark.parametrize("update", [False, True])
@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"gain": flag(since=2, old=1.0, new=2.5, **WHY)}, "tk:2: gain was 2.0, and is now 2.5"),
        ({"gain": flag(since=2, old=0.5, new=2.0, **WHY), "retired": [1]}, "tk:1: gain was 1.0"),
        ({"bias": flag(since=2, old=0.0, new=1.0, **WHY)}, "tk:2: bias was 0.0"),
        ({"gain": None}, "gain is gone"),
        ({"versions": (2, 3)}, "tk:1: it is gone.*retired="),
    ],
)
def test_a_released_declaration_cannot_change_even_where_run_ignores_it(
    path, changes, problem, update
):
    before = path.read_bytes()
    with pytest.raises(AssertionError, match=problem):
        assert_frozen(release(**changes), lambda: 0, path, update)
    assert path.read_bytes() == before


def test_a_flag_may_be_renamed_with_an_alias(path):
    renamed = flag(since=2, old=1.0, new=2.0, aliases=("gain",), **WHY)
    assert_frozen(release(gain=None, volume=renamed), lambda: 0, path)


def test_a_later_flag_keeps_the_value_that_it_gave_to_earlier_versions(path):
    def with_bias(old):
        return release((1, 2, 3), bias=flag(since=3, old=old, new=1.0, **WHY))

    assert_frozen(with_bias(0.0), lambda: 0, path, update=True)
    with pytest.raises(AssertionError, match=r"tk:1: bias was 0\.0, and is now 0\.5"):
        assert_frozen(with_bias(0.5), lambda: 0, path)


SCORES = np.float32([0.3, -1e7, np.nan, np.inf, 0])


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (SCORES, SCORES * np.float32(1 + 1e-6), None),
        ([1.0, 0.0], [1.0, 1e-17], None),
        ({"a": (1j, None), "b": np.array(["x"])}, {"b": np.array(["x"]), "a": [1j, None]}, None),
        (SCORES, np.float32([0.31, *SCORES[1:]]), r"0\.3 is now 0\.31"),
        (SCORES, np.nan_to_num(SCORES), "nan is now 0"),
        (SCORES, SCORES.astype(float), "dtype"),
        (SCORES, SCORES[None], "shape"),
        (1.0, 1.000001, "moves by 0.0001%"),
        (1j, -1j, "moves by 200%"),
        (np.array([2**60]), np.array([2**60 + 1]), "and is now"),
        ({"text": "don't"}, {"text": "do n't"}, r"\['text'\] was"),
        ([1, 2], [1], r"\[1\] is gone"),
        (1, True, "and is now true"),
    ],
)
def test_a_result_may_move_by_rounding_and_in_no_other_way(tmp_path, old, new, problem):
    setting, path = release(), tmp_path / "frozen.json"
    assert_frozen(setting, lambda: old, path, update=True)
    before = path.read_bytes()
    if problem is None:
        assert_frozen(setting, lambda: new, path, update=True)
    else:
        with pytest.raises(AssertionError, match=problem):
            assert_frozen(setting, lambda: new, path, update=True)
    assert path.read_bytes() == before


def test_a_result_that_cannot_be_stored_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"the result\[0\] is a object"):
        assert_frozen(release(), lambda: [object()], tmp_path / "a", update=True)


@pytest.mark.parametrize("content", ["", "[]", '{"rate": 1}', "\0", "<<<<<<< HEAD"])
def test_another_file_is_never_replaced(path, content):
    path.write_text(content)
    with pytest.raises(ConfigError, match="not a file that assert_frozen wrote"):
        assert_frozen(release(), lambda: 0, path, update=True)
    assert path.read_text() == content


@pytest.mark.slow
def test_numpy_is_imported_only_for_testing():
    code = (
        "import behavior_versions as library, sys; assert 'numpy' not in sys.modules;"
        "library.testing.assert_frozen"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_masked_cell_does_not_shrink_the_reported_change(tmp_path):
    class Single(Behavior, history="single", versions=[1]): ...

    setting, path = Setting(Single, "SINGLE_BEHAVIOR"), tmp_path / "frozen.json"
    assert_frozen(setting, lambda: [2.0, -1e9], path, update=True)
    with pytest.raises(AssertionError, match=r"moves by 50%: 2\.0 is now 3\.0"):
        assert_frozen(setting, lambda: [3.0, -1e9], path)
