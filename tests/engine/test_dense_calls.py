"""A call without lengths is prepared once, and its shortcuts must keep every promise."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rfpad
from rfpad.engine.backend import backend_of
from tests.support.backends import Backend

LAST = {"channels_last": True, "behavior": 5}
SPECIAL_VALUES = [np.nan, -np.inf, np.inf, np.finfo(np.float32).min]


@pytest.fixture(params=["torch", "tensorflow"], scope="module")
def backend(request):
    return Backend(request.param)


@pytest.fixture
def tf():
    """Imported late: under conda, TensorFlow must not load the C++ library before torch does."""
    import tensorflow

    return tensorflow


def own_layout(backend):
    return {"channels_last": backend_of(backend.array([1.0])).CHANNELS_LAST, "behavior": 5}


@settings(max_examples=40)
@given(
    op=st.sampled_from([rfpad.max_pool, rfpad.avg_pool]),
    rank=st.integers(1, 3),
    kernel=st.integers(1, 3),
    stride=st.integers(1, 3),
    padding=st.sampled_from(["same", "same_upper", "causal", "valid", 1, 2]),
    special=st.sampled_from(SPECIAL_VALUES[:3]),
)
def test_a_repeat_on_special_values_gives_what_numpy_gives(
    backend, op, rank, kernel, stride, padding, special
):
    options = {"stride": stride, "padding": padding, **own_layout(backend)}
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, *[4] * (rank + 1))).astype(np.float32)
    for values in (x, np.where(rng.random(x.shape) < 0.5, np.float32(special), x), -x):
        found = op(backend.array(values), kernel, **options)
        np.testing.assert_allclose(found, op(values, kernel, **options), atol=1e-6)


def test_a_repeat_uses_its_own_weights_and_keeps_no_tensor(backend):
    options, x = own_layout(backend), backend.array([[[2.0]]])
    for value in (3.0, 5.0):
        weight, bias = backend.array([[[value]]]), backend.array([value])
        assert backend.values(rfpad.conv(x, weight, bias, **options)) == [[[3 * value]]]
        assert backend.values(rfpad.conv(x, weight, **options)) == [[[2 * value]]]
        references = [weakref.ref(weight), weakref.ref(bias)]
        del weight, bias
        gc.collect()
        assert [reference() for reference in references] == [None, None]
    with pytest.raises(ValueError, match="bias has shape"):
        rfpad.conv(x, x, backend.array([1.0, 2.0]), **options)


@pytest.mark.parametrize("kernel", [(1, 2), (4, 1), (1, 3), (2, 2)])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_large_tensorflow_pool_keeps_nan_and_infinity(tf, kernel, threads, monkeypatch):
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: threads)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 128, 128, 33)).astype(np.float32)
    for value in SPECIAL_VALUES:
        x[rng.random(x.shape) < 0.01] = value
    x[0, :4, :6] = -np.inf
    found = rfpad.max_pool(tf.constant(x), kernel, **LAST)
    np.testing.assert_array_equal(found, rfpad.max_pool(x, kernel, **LAST))


@pytest.mark.parametrize("channels", [1, 19])
def test_tensorflows_global_max_keeps_nan_and_infinity(tf, channels):
    x = np.full((65, 8, 8, channels), -np.inf, np.float32)
    x.reshape(65, 64, channels)[range(64), range(64)] = np.nan
    found = rfpad.global_max_pool(tf.constant(x), **LAST).numpy()
    assert np.isnan(found[:64]).all()
    assert (found[64] == -np.inf).all()


@pytest.mark.parametrize(
    ("shape", "pool"),
    [
        ((1, 2, 1), lambda x: rfpad.global_max_pool(x, **LAST)),
        ((1, 2, 2, 1), lambda x: rfpad.max_pool(x, 3, padding=[(1, 0), (1, 0)], **LAST)),
        ((1, 2, 1 << 19), lambda x: rfpad.max_pool(x, 2, **LAST)),
    ],
    ids=["global", "padded", "large"],
)
def test_after_inference_a_tie_still_sends_its_gradient_to_the_first_cell(tf, shape, pool):
    x = tf.ones(shape)
    pool(x)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = pool(x) ** 2
        first = inner.gradient(y, x)
    for gradient in (first, outer.gradient(first, x)):
        cells = gradient.numpy().reshape(-1, shape[-1])
        assert (cells[0] == 2).all()
        assert not cells[1:].any()
