import functools
import gc
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rfpad
from rfpad import engine
from rfpad.core.layer import describe
from rfpad.upgrade.auditing import probe, recorder
from rfpad.upgrade.reports import render
from tests.support.backends import Backend
from tests.support.cases import channels_last, random_case

NEGATIVE = np.array([[[-1.0, -2.0]]])


def ramp(size, batch=1):
    return np.tile(np.arange(1.0, size + 1), (batch, 1, 1))


def test_a_call_gets_its_line_shape_count_verdict_and_movement(backend):
    x = backend.array(NEGATIVE)
    with rfpad.behavior(2), rfpad.audit(new=3) as report:
        for _ in range(3):
            y, line = rfpad.max_pool(x, 2, padding=1), sys._getframe().f_lineno
    assert backend.values(y) == [[[0, 0]]]
    (layer,) = report.layers
    assert (str(report.old), report.verdict, layer.line) == ("rfpad:2", "changes", line)
    assert __file__.endswith(layer.file)
    assert layer.flags == ["pool_ignore_pad"]
    assert (layer.observed["calls"], layer.observed["shapes"]) == (3, [[1, 1, 2]])
    assert layer.observed["moved"]["values"]["max_abs"] == 2
    assert '  pool_ignore_pad = false\nAs a dict:\n  {"pool_ignore_pad": False}' in str(report)


def test_real_cells_and_the_tail_are_measured_apart(backend):
    with rfpad.behavior(3), rfpad.audit(new=4) as report:
        rfpad.max_pool(backend.array(ramp(4, batch=2)), 2, lengths=[4, 2])
    (layer,) = report.layers
    assert layer.extent == "tail"
    assert layer.observed["moved"] == {
        "values": {"max_abs": 0, "relative": 0},
        "tail": {"max_abs": 4, "relative": 1},
    }


@settings(max_examples=120)
@given(st.integers(0, 10**6), st.integers(1, 5), st.booleans())
def test_the_movement_is_that_of_running_both_and_never_beside_unchanged(seed, new, last):
    op, arguments = random_case(seed, dtypes=["float64"], versions=[1, 2, 3], wild=False)
    arguments = channels_last(arguments) if last else arguments
    with rfpad.audit(new=new) as report:
        before, _ = Backend("numpy").run(op, **arguments)
    after, _ = Backend("numpy").run(op, **arguments | {"behavior": new})
    differs = ~np.isclose(before, after, 0, 1e-9)
    expected = np.abs(before[differs] - after[differs]).max(initial=0)
    (layer,) = report.layers
    moved = max(float(part["max_abs"]) for part in layer.observed["moved"].values())
    assert moved == pytest.approx(expected, abs=1e-9)
    assert layer.verdict == "changes" or not expected


def test_data_that_happens_to_be_positive_proves_nothing():
    with rfpad.behavior(2), rfpad.audit(new=3) as report:
        rfpad.max_pool(-NEGATIVE, 2, padding=1)
    assert report.verdict == "changes"
    assert "the output did not move" in str(report)


def test_an_axis_without_lengths_has_the_sizes_seen_and_one_with_lengths_any():
    def verdict(sizes, with_lengths):
        with rfpad.behavior(4), rfpad.audit() as report:
            for size in sizes:
                lengths = [size] if with_lengths else None
                rfpad.conv(ramp(size), ramp(3), stride=2, padding="same", lengths=lengths)
        assert len(report.layers) == 1
        return report.verdict

    assert verdict([5, 7], with_lengths=False) == "unchanged"
    assert verdict([5, 6, 7], with_lengths=False) == "changes"
    assert verdict([5, 7], with_lengths=True) == "changes"
    assert verdict([*range(1, 4 * recorder.MAX_SIZES, 2), 6], with_lengths=False) == "changes"


SAME_PADDING = {"rf_use_same_static_padding": False}


@pytest.mark.parametrize(
    ("helper", "pins"),
    [
        (lambda: rfpad.geometry.pads(4, 3, stride=2, padding="same"), SAME_PADDING),
        (lambda: rfpad.geometry.pads(4, 3, stride=2, padding=1), {}),
        (lambda: rfpad.geometry.output_size(4, 3, stride=2, padding="same_upper"), {}),
        (lambda: rfpad.current_behavior().rf_use_consistent_same_padding, SAME_PADDING),
        (lambda: rfpad.current_behavior().plan(describe("conv", 1, kernel=3)), {"rf_use_mask": 0}),
        (lambda: str(rfpad.current_behavior()) and rfpad.max_pool(NEGATIVE, 2), {}),
    ],
)
def test_a_flag_that_a_helper_reads_for_the_user_counts_if_it_can_matter(helper, pins):
    with rfpad.behavior(3), rfpad.audit() as report:
        helper()
    assert (report.verdict, report.pins) == ("unknown" if pins else "unchanged", pins)
    assert all("test_audit.py" in place for each in report.flags for place in each.places)


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_calls_of_a_worker_are_added_to_those_of_the_block():
    def work(size):
        rfpad.max_pool(ramp(size), 2, behavior=2)

    with rfpad.audit() as report:
        work(4)
        worker = multiprocessing.get_context("fork").Process(target=work, args=[6])
        worker.start()
        worker.join()
    (layer,) = report.layers
    assert (layer.observed["calls"], layer.observed["shapes"]) == (2, [[1, 1, 4], [1, 1, 6]])
    assert report.verdict == "unchanged"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_thread_that_crashes_clears_nothing():
    with rfpad.behavior(4), rfpad.audit() as report:
        rfpad.max_pool(NEGATIVE, 2)
        (thread := threading.Thread(target=lambda: 1 / 0)).start()
        thread.join()
    assert (report.verdict, report.pins) == ("unknown", SAME_PADDING)


def test_layers_that_depend_on_the_batch_are_listed():
    def subsample():
        rfpad.conv(ramp(4, batch=2), ramp(3), stride=2, padding="same", lengths=[4, 3])

    with rfpad.behavior(1), rfpad.audit() as report:
        subsample()
    assert report.layers[0].batch_dependent == {"from": True, "to": False}
    assert report.notes[-1].endswith("depends on the rest of its batch in: subsample.")


@pytest.mark.parametrize("new", [None, 1, 24])
def test_a_run_with_no_calls_is_unknown(new):
    with rfpad.audit(new=new) as report:
        assert report.verdict == "unknown"
    assert report.verdict == "unknown"
    assert "no conv or pool call" in str(report)


def test_the_default_target_keeps_the_runs_pins():
    with rfpad.behavior(3, pool_ignore_pad=False), rfpad.audit() as report:
        rfpad.max_pool(NEGATIVE, 2, padding=1)
    assert (str(report.new), report.verdict) == ("rfpad:5,pool_ignore_pad=false", "unchanged")


def test_old_overrides_the_behavior_of_the_run_and_may_be_another_history():
    with rfpad.behavior(5), rfpad.audit(old="aidge:0.7", new="mxnet:1.9") as report:
        rfpad.max_pool(NEGATIVE, 2, padding=1)
    assert report.layers[0].observed["moved"]["values"]["max_abs"] == 2
    assert "The run itself used rfpad:5" in str(report)


def test_each_call_is_judged_from_its_own_behavior_and_pins_suit_the_process():
    with rfpad.behavior(3), rfpad.audit(new=5) as report:
        rfpad.max_pool(NEGATIVE, 2, padding=1)
        for _ in range(2):
            rfpad.max_pool(NEGATIVE, 2, padding=1, behavior=2)
    assert [layer.verdict for layer in report.layers] == ["unchanged", "changes"]
    assert (str(report.old), report.pins) == ("rfpad:3", {})
    notes = " ".join(report.layers[1].notes)
    assert "given behavior=" in notes
    assert '"rfpad:5,pool_ignore_pad=false"' in notes
    assert "several behaviors: rfpad:3; rfpad:2" in str(report)


def test_a_wrong_target_is_refused_before_the_block_runs():
    with pytest.raises(rfpad.ConfigError, match='Did you mean "mxnet"'):
        rfpad.audit(new="mxent:1.0").__enter__()
    with pytest.raises(rfpad.ConfigError, match="unknown behavior version 99"):
        rfpad.audit(old=99).__enter__()
    assert engine.observers == []


def test_an_exception_passes_and_the_report_is_filled_but_never_unchanged():
    reports = []

    def program():
        with rfpad.audit() as report:
            reports.append(report)
            rfpad.max_pool(NEGATIVE, 2, behavior=1)
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        program()
    assert (reports[0].layers[0].verdict, reports[0].verdict) == ("unchanged", "unknown")
    assert engine.observers == []


def test_a_failure_inside_the_audit_makes_the_call_unknown_and_no_more(monkeypatch):
    monkeypatch.setattr(probe, "read_rfpad", lambda call: 1 / 0)
    with rfpad.behavior(5), rfpad.audit() as report:
        y = rfpad.max_pool(NEGATIVE, 2)
    assert (y.tolist(), report.verdict) == ([[[-1]]], "unknown")
    assert "ZeroDivisionError" in report.layers[0].reason


def test_a_call_that_the_new_history_refuses_is_unknown():
    with rfpad.behavior(5), rfpad.audit(new="returnn-torch:24") as report:
        rfpad.global_max_pool(NEGATIVE)
    assert (report.verdict, report.layers[0].observed["moved"]) == ("unknown", None)


def test_values_that_are_not_finite_make_valid_json_and_no_warning():
    x = np.array([[[1.0, np.nan]]])
    with np.errstate(all="raise"), rfpad.behavior(3), rfpad.audit() as report:
        rfpad.max_pool(x, 1, lengths=[1])
    (layer,) = json.loads(render([report], "json"))["files"][0]["layers"]
    assert (layer["moved"]["values"]["max_abs"], layer["moved"]["tail"]["max_abs"]) == (0, "inf")


def test_calls_of_all_threads_are_counted():
    def work():
        for _ in range(50):
            rfpad.max_pool(NEGATIVE, 2, padding=1, behavior=2)

    with rfpad.audit() as report:
        threads = [threading.Thread(target=work) for _ in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
    assert [layer.observed["calls"] for layer in report.layers] == [200]


def test_audits_may_overlap_in_any_order():
    def work():
        rfpad.max_pool(NEGATIVE, 2, behavior=2)

    environment, start = dict(os.environ), multiprocessing.Process.start.__code__
    finders, audits, reports = list(sys.meta_path), [rfpad.audit(), rfpad.audit()], []
    for each in audits:
        reports.append(each.__enter__())
        work()
    for each in audits:
        each.__exit__(None, None, None)
        work()
    assert [report.layers[0].observed["calls"] for report in reports] == [2, 2]
    assert (engine.observers, sys.meta_path) == ([], finders)
    assert (os.environ, multiprocessing.Process.start.__code__) == (environment, start)


def test_no_tensor_outlives_its_call():
    with rfpad.audit():
        x = ramp(4)
        rfpad.max_pool(x, 2, padding=1, behavior=1)
        reference = weakref.ref(x)
        del x
        assert reference() is None


def empty_the_bounded_caches():
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("rfpad") else ():
            if isinstance(value, functools._lru_cache_wrapper) and value.cache_info().maxsize:
                value.cache_clear()


def test_memory_does_not_grow_with_new_lengths_batches_or_sizes():
    def steps(sizes):
        for size in sizes:
            x = ramp(size, batch=size % 7 + 1)
            rfpad.max_pool(x, 2, padding=1, lengths=[size] * len(x))
            rfpad.max_pool(x, 2, padding=1)
        del x
        empty_the_bounded_caches()
        gc.collect()
        sys._clear_type_cache()  # it holds on to the attribute names that NumPy makes
        return tracemalloc.get_traced_memory()[0]

    with rfpad.behavior(1), rfpad.audit() as report:
        tracemalloc.start()
        try:
            # The sizes are above 256, since Python keeps the smaller numbers anyway.
            used = [steps(range(*ends)) for ends in itertools.pairwise([260, 300, 500, 700, 900])]
        finally:
            tracemalloc.stop()
    # A table may be rebuilt in any one stretch, but a leak shows in all of them.
    growth = min(late - early for early, late in itertools.pairwise(used))
    assert growth < 6000  # keeping one number for each call would take over 10,000
    assert [layer.observed["calls"] for layer in report.layers] == [640, 640]


def test_ever_new_layers_at_one_line_end_in_one_unknown(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_SETUPS", 3)
    with rfpad.behavior(1), rfpad.audit() as report:
        for size in range(1, 11):
            rfpad.avg_pool(ramp(size), size)
    found = [(layer.verdict, layer.observed["calls"]) for layer in report.layers]
    assert found == [("unchanged", 1)] * 3 + [("unknown", 7)]


def test_an_audit_imports_no_framework_and_import_rfpad_not_its_parts():
    program = """
import sys, rfpad
assert "rfpad.upgrade.auditing.probe" not in sys.modules
import numpy
with rfpad.audit() as report:
    rfpad.max_pool(numpy.ones((1, 1, 2)), 2, padding=1, behavior=1)
assert report.verdict == "changes" and str(report)
assert not {"torch", "tensorflow", "keras", "returnn"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
