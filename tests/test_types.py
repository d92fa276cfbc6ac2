"""Under strict mypy, an op returns its input's type, and a misspelt padding is an error."""

import subprocess
import sys

from tests.support.shared import ROOT

# A `type: ignore` that is not needed is an error in strict mode, so each one is an assertion.
PROGRAM = """
from typing import assert_type

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import rfpad
from rfpad import geometry, masking, quantized

Pair = tuple[Tensor, Tensor]
Array = NDArray[np.float32]


def use(x: Tensor, w: Tensor, n: Tensor, maybe: Tensor | None, array: Array) -> None:
    assert_type(rfpad.conv(x, w), Tensor)
    assert_type(rfpad.conv(x, w, w, stride=2, padding="same", lengths=n), Pair)
    assert_type(rfpad.conv(x, w, lengths=maybe), Tensor | Pair)
    assert_type(rfpad.conv(array, [[[1.0]]], padding=[(1, 2)], lengths=None), Array)
    assert_type(rfpad.conv_transpose(x, w, output_padding=1, lengths=[[3, 4]]), Pair)
    assert_type(rfpad.max_pool(x, (2, 2), padding=["causal", 1], ceil_mode=True), Tensor)
    assert_type(rfpad.avg_pool(x, 2, count_include_pad=True, lengths=[3]), Pair)
    assert_type(rfpad.global_max_pool(array, behavior=5), Array)
    assert_type(rfpad.global_avg_pool(x, lengths=n), Pair)
    assert_type(quantized.conv(x, w, zero_point=3, lengths=n), Pair)
    assert_type(quantized.requantize(quantized.max_pool(x, 2), 0.5), Tensor)
    assert_type(masking.mask(n, x), Tensor)
    assert_type(masking.moments(x, n), Pair)
    assert_type(geometry.output_size(n, 3, padding=(1, 2)), Tensor)
    rfpad.conv(x, w, padding="smae")  # type: ignore[arg-type]
    rfpad.conv(x, w, padding_mode="edge")  # type: ignore[call-overload]
    rfpad.max_pool(x, 2, groups=2)  # type: ignore[call-overload]
"""


def test_the_ops_have_the_types_that_users_expect(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "program.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
