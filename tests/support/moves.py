"""Seeded random layers with two behaviors, and inputs that they can get."""

import random

import numpy as np

import rfpad
from rfpad.core.layer import describe
from rfpad.core.source import Inputs
from rfpad.histories import history_named
from rfpad.upgrade.prover.move import Move
from tests.support.cases import OPS, random_layer

OTHERS = (
    *(f"returnn-{backend}:{version}" for backend in ("torch", "tf") for version in (22, 23, 24)),
    *("mxnet:1.0", "mxnet:1.9", "aidge:0.7", "aidge:0.8", "aidge:0.10"),
)


def random_move(seed):
    rng, own = random.Random(seed), history_named("rfpad")
    op, rank = rng.choice(OPS[:4] * 3 + OPS), rng.choice([1, 1, 2, 2, 3])
    arguments = random_layer(rng, op, rank)
    old = own.at(rng.randint(1, 5), **{name: rng.random() < 0.5 for name in own.flags})
    flipped = rng.sample(list(own.flags), rng.choice([1, 1, 2]))
    new = old.with_flags(**{name: not getattr(old, name) for name in flipped})
    if rng.random() < 0.35:
        with rfpad.behavior(rng.choice(OTHERS)) as old, rfpad.behavior(rng.choice(OTHERS)) as other:
            new = rng.choice([new, other, old.at(old.versions[-1])])
        arguments = {k: v for k, v in arguments.items() if k in ("kernel", "stride", "dilation")}
        named = ["same", "same"] if op in ("conv", "max_pool", "avg_pool") else []
        arguments["padding"] = rng.choice([0, 1, 2, *named])
        arguments["ceil_mode"] = rng.random() < 0.2
    sizes = tuple(
        rng.choice([None, None, rng.randint(1, 9), rng.randint(1, 40 // rank)]) for _ in range(rank)
    )
    inputs = Inputs(sizes, rng.randint(0, rank), rng.random() < 0.5)
    return Move(describe(op, rank, **arguments), inputs, rng.choice(["config", "onnx"]), old, new)


def random_inputs(move, seed):
    rng, inputs = np.random.default_rng(seed), move.inputs
    while True:
        sizes = [size or int(rng.integers(1, 14)) for size in inputs.sizes]
        x = rng.normal(size=(3, 1, *sizes)) - rng.integers(0, 3)
        arguments = {"x": abs(x) if inputs.nonnegative else x, "lengths": None}
        if ragged := rng.integers(0, inputs.ragged + 1):
            arguments["lengths"] = rng.integers(0, np.add(sizes[:ragged], 1), (3, ragged)).tolist()
        if move.layer.op.startswith("conv"):
            arguments |= {"weight": rng.normal(size=(1, 1, *move.layer.kernel)), "bias": [0.5]}
        yield arguments


def run_move(move, arguments):
    """`(y, out_lengths)` under each of the two behaviors."""
    for behavior in (move.old, move.new):
        op = getattr(rfpad, move.layer.op)
        result = op(**arguments, **move.layer_at(behavior).arguments(), behavior=behavior)
        yield (result, None) if arguments["lengths"] is None else result
