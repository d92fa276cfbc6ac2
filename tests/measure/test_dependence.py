import sys

import numpy as np
import pytest

from rfpad.dependence import Cause, DependenceReport, LayerError
from rfpad.measure.dependence.layouts import SequenceLocator, errors_by_row

BATCH = np.random.default_rng(0).normal(size=(3, 2, 5, 4))
ALONE = BATCH[1:2, :, :3, :2]


def compare(batched, alone, name="layer", shape=ALONE.shape, side="right"):
    if not (fits := SequenceLocator(1, BATCH.shape, shape, side).fits(batched, alone, 1e-4)):
        return None
    errors = errors_by_row({1: fits})[1]
    return LayerError(name, "Kind", errors.max(), 1, tuple(errors), errors.max() > 1e-4)


def report():
    moved = BATCH.copy()
    moved[1, :, 2] *= 1.25
    layers = compare(BATCH, ALONE, "stem"), compare(moved, ALONE, "pool")
    return DependenceReport(layers, Cause.PADDING, "it reads the padding.", "Convert it.")


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x,
        lambda x: x.transpose(2, 0, 3, 1),
        lambda x: x.reshape(len(x), 2, -1),
        lambda x: x.reshape(len(x), -1),
        lambda x: x.reshape(-1, *x.shape[2:]),
        lambda x: x.transpose(0, 2, 3, 1).reshape(-1, 2),
        lambda x: np.arange(x.shape[2]),
        lambda x: np.arange(1 - x.shape[2], x.shape[2]),
    ],
)
def test_real_cells_are_found_when_axes_are_moved_or_merged(arrange):
    assert compare(arrange(BATCH), arrange(ALONE)).error == 0
    assert compare(arrange(BATCH), arrange(BATCH[1:2, :, 2:, 2:]), side="left").error == 0
    assert compare(arrange(BATCH) + 1, arrange(ALONE)).differs


@pytest.mark.parametrize("alone", [BATCH[1:2, :, :3], BATCH[1:2, :, :, :3], BATCH[1:2, :, :2, :2]])
def test_a_flattened_image_is_lined_up_whichever_sides_are_short(alone):
    assert compare(BATCH.reshape(3, -1), alone.reshape(1, -1), shape=alone.shape).error == 0


def test_the_error_is_a_share_of_the_cells_size_at_each_position():
    assert report().first.by_position == pytest.approx((0, 0, 0.25))


def test_nan_differs_from_a_number_but_not_from_nan():
    spoilt = np.full_like(BATCH, np.nan)
    assert compare(spoilt, ALONE).error == np.inf
    assert compare(spoilt, np.full_like(ALONE, np.nan)).error == 0


def test_results_of_unlike_rank_and_losses_are_not_compared():
    assert compare(BATCH, ALONE[0, 0]) is None
    assert compare(np.array(1.0), np.array(2.0)) is None


def test_the_report_names_the_first_layer_the_error_the_cause_and_the_fix():
    assert (report().module, report().error) == ("pool", pytest.approx(0.25))
    assert str(report()).splitlines() == [
        "pool (Kind) is the first to depend on the batch",
        "  sequence 1 differs from its result alone by 25.0%; "
        "at the end, pool (Kind) differs by 25.0%",
        "  Likely cause (padding): it reads the padding.",
        "  Fix: Convert it.",
    ]


def test_a_clean_report_names_no_module_and_lists_what_it_skipped():
    clean = DependenceReport((compare(BATCH, ALONE),), skipped=("loss",))
    assert clean.module is None
    assert str(clean).startswith("No layer depends on this batch: 1 compared")
    assert str(clean).endswith("do not line up: loss")


def test_the_plot_has_a_row_for_each_layer_and_shows_the_error_at_the_end():
    figure = report().plot()
    cells = figure.axes[0].images[0].get_array()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["stem", "pool"]
    assert [cells[0, -1], cells[1, 0], cells[1, -1]] == pytest.approx([1e-7, 1e-7, 0.25])


def test_a_plot_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"rfpad\[plot\]"):
        report().plot()
