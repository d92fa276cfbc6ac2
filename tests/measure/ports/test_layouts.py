"""Which orders of a result's cells count as the same result."""

import itertools

import keras
import numpy as np
import pytest
import torch
from torch import nn

import rfpad
from rfpad.measure.snapshots.comparison import Comparer
from rfpad.measure.snapshots.comparison.rules import Rules
from rfpad.measure.snapshots.storage import read_snapshot
from tests.support.snapshots import Function

X = np.float32([[1, 2]])


class Returning(keras.layers.Layer):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def call(self, x):
        return keras.tree.map_structure(keras.ops.convert_to_tensor, self.make())


def returning(old, new):
    return (Returning(lambda: old), X), (Function(lambda *_: new), X)


def cells(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 13, 11, 17)])
def test_any_order_of_axes_of_distinct_sizes_is_the_same_result(ported, shape):
    y = cells(*shape)
    for order in list(itertools.permutations(range(4)))[::5]:
        assert ported(*returning(y, y.transpose(order))).verdict == "same"
        wrong = y.transpose(order).copy()
        wrong[1, 1, 1, 1] += 1
        assert ported(*returning(y, wrong)).verdict == "changes"


@pytest.mark.parametrize("shape", [(2, 4, 4, 3), (2, 32, 32, 3), (2, 4, 24, 24), (2, 1, 40, 40)])
def test_where_sizes_are_equal_the_channels_may_move_and_nothing_else(ported, shape):
    y = cells(*shape)
    moved = y.transpose(0, 3, 1, 2)
    report = ported(*returning(y, moved))
    assert report.verdict == "same"
    for order in itertools.permutations(range(4)):
        other = y.transpose(order)
        if other.shape == moved.shape and not np.array_equal(other, moved):
            assert ported(*returning(y, other)).verdict == "changes"


@pytest.mark.parametrize("size", [4, 64])
@pytest.mark.parametrize(
    "reorder",
    [
        lambda y: y.swapaxes(1, 2),
        lambda y: y[:, ::-1],
        lambda y: y[::-1],
        lambda y: y.reshape(2, -1),
        lambda y: y.swapaxes(1, 2).reshape(2, -1),
        lambda y: y.reshape(y.shape[::-1]),
    ],
)
def test_the_same_values_in_another_order_are_a_change(ported, size, reorder):
    y = cells(2, size, size)
    assert ported(*returning(y, reorder(y))).verdict == "changes"


@pytest.mark.parametrize("size", [4, 16])
@pytest.mark.parametrize(("swapped", "verdict"), [((2, 2), "same"), ((2, 3), "changes")])
def test_the_layers_tell_where_the_channels_of_a_cube_are(ported, size, swapped, verdict):
    old, conv = keras.layers.Conv2D(size, 1, use_bias=False), nn.Conv2d(3, size, 1, bias=False)
    old.build(x_shape := (2, size, size, 3))
    old.set_weights([conv.weight.detach().numpy().transpose(2, 3, 1, 0)])
    new, x = Function(lambda self, x: self.conv(x).transpose(*swapped), conv=conv), cells(*x_shape)
    assert ported((old, x), (new, x.transpose(0, 3, 1, 2))).verdict == verdict
    assert ported((new, x.transpose(0, 3, 1, 2)), (old, x)).verdict == verdict


def test_results_that_trade_places_are_a_change(ported):
    a, b = cells(2, 3, 4)
    assert ported(*returning((a, b), (a, b))).verdict == "same"
    assert ported(*returning((a, b), (b, a))).verdict == "changes"
    assert ported(*returning({"a": a, "b": b}, {"b": b, "a": a})).verdict == "same"
    assert ported(*returning({"a": a, "b": b}, {"b": a, "a": b})).verdict == "changes"
    assert ported(*returning((a, b[0]), (b[0], a))).verdict == "changes"
    assert ported(*returning((a, b), a)).verdict == "unknown"


def scripted(folder, old, new):
    for name, (model, program) in {"old": (Returning(lambda: X), old), "new": (None, new)}.items():
        with rfpad.snapshot(folder / name) as snapshot:
            model(X) if model else nn.Identity()(torch.tensor(X))
            program(snapshot)
    return rfpad.compare(folder / "old", folder / "new")


@pytest.mark.parametrize("shape", [(2, 4, 4, 3), (2, 32, 32, 3)])
@pytest.mark.parametrize(("order", "verdict"), [((0, 3, 1, 2), "same"), ((0, 3, 2, 1), "changes")])
def test_a_kept_value_follows_the_same_rule(tmp_path, shape, order, verdict):
    y = cells(*shape)
    report = scripted(tmp_path, lambda s: s.keep("y", y), lambda s: s.keep("y", y.transpose(order)))
    assert report.verdict == verdict


def test_printed_text_counts_between_two_runs_of_one_program_but_not_in_a_port(tmp_path):
    assert scripted(tmp_path, lambda _: print("cat"), lambda _: print("dog")).verdict == "same"
    runs = (read_snapshot(tmp_path / name) for name in ("old", "new"))
    assert Comparer(Rules()).compare(*runs, {}).verdict != "same"


@pytest.mark.parametrize(("is_cache", "verdict"), [(False, "same"), (True, "unknown")])
def test_a_port_may_read_its_weights_but_not_its_results(tmp_path, monkeypatch, is_cache, verdict):
    monkeypatch.chdir(tmp_path)
    boxes = cells(3, 4)

    def old(snapshot):
        np.save("stored.npy", boxes if is_cache else cells(5))
        snapshot.keep("boxes", boxes)

    def new(snapshot):
        stored = np.load("stored.npy")
        snapshot.keep("boxes", stored if is_cache else boxes)

    assert scripted(tmp_path, old, new).verdict == verdict


@pytest.mark.parametrize("frames", [3, 200])
def test_a_complex_spectrum_may_have_its_axes_in_another_order(tmp_path, frames):
    y = cells(2, frames, 8).view(np.complex64)
    for other, verdict in ((y, "same"), (y.conj(), "changes")):
        turned = other.swapaxes(1, 2)
        report = scripted(tmp_path, lambda s: s.keep("y", y), lambda s, t=turned: s.keep("y", t))
        assert report.verdict == verdict
