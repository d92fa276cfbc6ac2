import functools
import itertools
import json
import os
import random
import threading

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from behavior_versions import Behavior, Setting, flag
from behavior_versions.bisection import Difference, Outcome, bisect, describe, stand_in


def toolkit(count, **options):
    """A setting with the switches f0, f1, ..., one for each version after the first."""
    body = {
        f"f{n}": flag(since=n + 2, off="Off.", on="On.", why="Why.", **options.get(f"f{n}", {}))
        for n in range(count)
    }
    body["__annotations__"] = dict.fromkeys(body, bool)
    registry = type("Many", (Behavior,), body, history="many", versions=range(1, count + 2))
    return Setting(registry, "MANY_BEHAVIOR")


def search(setting, formula, **arguments):
    """Bisect a function of all the switches, and also return the behavior of each call."""
    calls = []

    def run():
        calls.append(now := setting.current())
        return formula([getattr(now, name) for name in now.flags])

    return setting.bisect(run, **arguments), calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("combine", "pins"),
    [(lambda a, b: a + 2 * b, 2), (lambda a, b: a or b, 2), (lambda a, b: a and b, 1)],
    ids=["sum", "either", "both"],
)
def test_two_of_forty_flags_are_found_in_at_most_25_runs(combine, pins):
    setting = toolkit(40)
    pairs = list(itertools.combinations(range(40), 2))
    for i, j in [(0, 1), (0, 39), (38, 39), *random.Random(0).sample(pairs, 25)]:
        result, calls = search(setting, lambda on, i=i, j=j: combine(on[i], on[j]), new=41)
        assert result.flags == [f"f{i}", f"f{j}"]
        assert [each.together for each in result.effects.values()] == [pins == 1] * 2
        assert len(result.pins) == pins
        assert result.runs == len(calls) <= 25
        assert calls[-1] == setting.registry.at(41, **result.pins)


@pytest.mark.slow
@given(st.lists(st.integers(0, 2), min_size=32, max_size=32), st.sampled_from([5, 9]))
def test_for_any_function_the_pins_keep_the_output_and_none_is_spare(table, count):
    def formula(on):
        return table[sum(value << n for n, value in enumerate(on[-5:]))]

    def with_pins(pins):
        return formula([f"f{n}" not in pins for n in range(count)])

    assume(table[0] != table[-1])
    result, _ = search(toolkit(count), formula)
    assert (result.verdict, result.verified) == ("changes", True)
    assert with_pins(result.pins) == table[0]
    assert all(with_pins(set(result.pins) - {name}) != table[0] for name in result.pins)
    assert set(result.pins) <= set(result.flags) <= {f"f{n}" for n in range(count - 5, count)}


def test_a_flag_that_only_modifies_another_is_named_but_not_pinned():
    result, _ = search(toolkit(10), lambda on: on[2] * (1 + on[7]))
    assert (result.flags, result.pins) == (["f2", "f7"], {"f2": False})
    assert [each.together for each in result.effects.values()] == [False, True]


def test_flags_that_are_never_read_cost_no_runs():
    setting = toolkit(40)
    result = setting.bisect(lambda: [getattr(setting.current(), f"f{n}") for n in (3, 9, 20, 31)])
    assert result.flags == ["f3", "f9", "f20", "f31"]
    assert result.runs <= 10


def test_a_wrong_list_of_reads_is_only_a_hint():
    registry = toolkit(9).registry
    result = bisect(
        registry.at(1),
        registry.at(10),
        lambda now: Outcome((now.f1, now.f5), reads=["f1"]),
        lambda a, b: None if a == b else Difference(),
    )
    assert (result.flags, result.verified) == (["f1", "f5"], True)


def test_a_failure_under_a_mixture_is_a_finding():
    result, _ = search(toolkit(8), lambda on: 1 / (1 - on[3]) + on[6])
    assert result.pins == {"f3": False, "f6": False}
    assert result.effects["f3"].failure == "raised ZeroDivisionError: division by zero"
    assert "makes the run fail" in str(result)


def test_a_failure_at_the_old_behavior_is_raised():
    with pytest.raises(ZeroDivisionError):
        search(toolkit(2), lambda on: 1 / on[0])


@pytest.mark.parametrize("steady_runs", [1, 3])
def test_a_run_that_is_not_repeatable_is_unknown(steady_runs):
    counter = itertools.count()
    result, _ = search(
        toolkit(1), lambda on: {"y": on[0], "noise": max(0, next(counter) - steady_runs + 1)}
    )
    assert (result.verdict, result.pins, result.verified) == ("unknown", {}, False)
    assert steady_runs > 1 or "['noise']" in result.doubts[0]


def test_a_branch_on_the_version_cannot_be_pinned():
    setting = toolkit(9)
    result = setting.bisect(lambda: (setting.current().version > 4, setting.current().f6))
    assert (result.verdict, result.flags, result.pins) == ("changes", ["f6"], {})
    assert not result.verified
    assert "No pins keep the old outputs" in result.doubts[0]


def test_an_interruption_gives_what_was_found_and_restores_the_setting():
    def stop(progress):
        if progress.flags:
            raise KeyboardInterrupt

    setting = toolkit(40)
    result, _ = search(setting, lambda on: (on[5], on[30]), progress=stop)
    assert (result.verdict, result.flags) == ("changes", ["f30"])
    assert (result.interrupted, result.verified) == (True, False)
    assert setting.choice() == (setting.registry.at(1), False)
    assert "MANY_BEHAVIOR" not in os.environ


def test_the_mixture_wins_over_what_the_function_sets_and_reaches_its_threads():
    setting, seen = toolkit(3), []

    def run():
        setting.configure({"behavior_version": 2})
        thread = threading.Thread(target=lambda: seen.append(setting.current().flag_values))
        thread.start()
        thread.join()
        with setting.scope(2):
            return seen[-1]["f0"], seen[-1]["f1"], setting.current().f2

    result = setting.bisect(run)
    assert (str(result.old), result.flags) == ("many:2", ["f1", "f2"])


def test_a_model_that_was_built_before_the_run_is_not_called_the_same():
    setting = toolkit(2)
    behavior = setting.current()
    value = behavior.f0
    assert setting.bisect(lambda: behavior.f0).verdict == "unknown"
    assert setting.bisect(lambda: value).verdict == "unknown"
    assert setting.bisect(lambda: 0 * setting.current().f0).verdict == "same"


def test_arrays_are_compared_exactly_even_in_a_buffer_that_is_reused():
    setting, buffer = toolkit(3), np.array([np.nan, 4.0, 0.0])

    def run():
        now = setting.current()
        buffer[2] = now.f0 + 1e-300 * now.f2
        return buffer, "a\nb" if now.f1 else "a\nc"

    result = setting.bisect(run)
    assert result.flags == ["f0", "f1", "f2"]
    assert result.effects["f0"].moves == 0.25
    assert result.effects["f1"].where == "line 2 of the result[1]"


def test_a_result_that_cannot_be_compared_is_refused():
    with pytest.raises(TypeError, match=r"result\[0\] is a object"):
        toolkit(1).bisect(lambda: [object()])


def test_a_flag_without_a_config_key_is_a_step_and_no_pin():
    result, _ = search(toolkit(2, f1={"keep": "Pass bias=False."}), tuple)
    assert (result.pins, result.steps) == ({"f0": False}, {"f1": "Pass bias=False."})


def test_a_stand_in_has_the_texts_of_its_registry():
    registry = toolkit(2, f1={"part_of": "f0"}).registry
    copy = stand_in(json.loads(json.dumps(describe(registry))))
    assert copy.flags == registry.flags
    assert str(copy.at(3, f0=False)) == "many:3,f0=false"


def test_a_cached_function_or_one_with_a_version_of_its_own_is_not_called_the_same():
    setting = toolkit(2)
    assert setting.bisect(functools.cache(lambda: setting.current().f0)).verdict == "unknown"
    assert setting.bisect(setting.scope(2)(lambda: setting.current().f1)).verdict == "unknown"
