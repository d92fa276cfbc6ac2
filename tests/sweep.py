"""Compare the backends with the loop reference, and with each other, on seeded random calls.

python -m tests.sweep [COUNT [FIRST_SEED]] [--strategy NAME]
"""

import argparse
import contextlib
import sys
import traceback

import numpy as np

from tests.support.backends import NAMES, Backend
from tests.support.cases import channels_last, random_case
from tests.support.reference import reference
from tests.support.strategies import STRATEGY_NAMES, forced

# A few units in the last place of each dtype, at the size of these sums.
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}

MISTAKES = (
    {"padding": -1},
    {"padding": "sam"},
    {"padding": [1, 1, 1, 1]},
    {"behavior": 99},
    {"lengths": [1] * 4},
    {"lengths": [99, 0]},
    {"lengths": [-1]},
    {"lengths": [0.5]},
    {"x": np.zeros((2, 2), np.float32)},
    {"x": np.zeros((1, 7, 4), np.bool_)},
)


def assert_close(found, expected, *, exact=False, scale=1.0):
    tolerance = 0 if exact else TOLERANCE[found.dtype.name]
    assert found.shape == expected.shape, f"shape {found.shape}, not {expected.shape}"
    if found.dtype.kind not in "iu":
        found, expected = found.astype(float), expected.astype(float)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * scale)


def check_case(seed, backends):
    op, arguments = random_case(seed)
    x = arguments["x"]
    with np.errstate(invalid="ignore"):
        expected, expected_lengths = reference(op, **arguments)
    if seed % 2:
        arguments, expected = channels_last(arguments), np.moveaxis(expected, 1, -1)
    for backend in backends:
        y, out_lengths = backend.run(op, **arguments)
        assert y.dtype == x.dtype, backend.name
        assert out_lengths == expected_lengths, backend.name
        assert_close(y, expected, exact=op.endswith("max_pool"))

    if seed % 10 == 0:
        mistaken = arguments | MISTAKES[seed // 10 % len(MISTAKES)]
        assert len({_error(backend, op, mistaken) for backend in backends}) == 1

    differentiable = [backend for backend in backends if backend.name != "numpy"]
    is_finite = np.isfinite(expected.astype(float))
    if x.dtype.kind in "iu" or len(differentiable) < 2:
        return
    # The gradient of a max that is not finite is unspecified, so none is sent into one.
    upstream = np.random.default_rng(seed).integers(-2, 3, expected.shape) * is_finite
    first, second = (b.gradients(op, upstream.astype(x.dtype), **arguments) for b in differentiable)
    for name in first:
        # 0 times a NaN among the real cells: kernels differ on which of these products they form.
        if name != "weight" or not _reads_nan(arguments):
            largest = np.abs(second[name].astype(float)).max(initial=1)
            assert_close(first[name], second[name], exact=op.endswith("max_pool"), scale=largest)


def _reads_nan(arguments):
    x = np.isnan(arguments["x"].astype(float))
    if arguments.get("lengths") is None or arguments["behavior"] < 4:
        return x.any()
    x = np.moveaxis(x, -1, 1) if arguments.get("channels_last") else x
    rows = zip(x, arguments["lengths"], strict=True)
    return any(row[(slice(None), *map(slice, np.atleast_1d(n)))].any() for row, n in rows)


def _error(backend, op, arguments):
    try:
        backend.run(op, **arguments)
    except (TypeError, ValueError) as error:
        return type(error), str(error)
    raise AssertionError(f"{backend.name} took a wrong argument")


def main(count=20_000, first=0):
    backends, failed = [Backend(name) for name in NAMES], 0
    for seed in range(first, first + count):
        try:
            check_case(seed, backends)
        except Exception:
            failed += 1
            op, arguments = random_case(seed)
            shown = {
                k: (v.shape, v.dtype.name) if hasattr(v, "shape") else v
                for k, v in arguments.items()
            }
            print(f"seed {seed}: {op} {shown}\n{traceback.format_exc(limit=-2)}", flush=True)
    print(f"{count - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, metavar="COUNT [FIRST_SEED]")
    parser.add_argument(
        "--strategy", choices=STRATEGY_NAMES, help="use this strategy wherever it applies"
    )
    options = parser.parse_args()
    with forced(options.strategy) if options.strategy else contextlib.nullcontext():
        sys.exit(main(*options.numbers))
