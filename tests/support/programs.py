"""Writes random programs out of all of torch's functions. Each line works for a sequence alone."""

import math
import random as python_random
import re
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from rfpad.torch.ragged.dispatch.registry import RULES
from tests.support.alone import Argument, tensors_in

_SPACES = {
    "torch": torch,
    "T": torch.Tensor,
    "F": functional,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.fft": torch.fft,
}
_LEFT_OUT = re.compile(
    # Memory and its layout, autograd's own state, and other kinds of tensors.
    "empty|resize|^set_|strided|stride|storage|data_ptr|memory|^new$|is_set_to|contiguous|dim_order"
    "|backward|grad|hook|detach_|^is_(leaf|pinned|shared|conj|neg)|sparse|dense|quant(?!ile)|^q_"
    "|dlpack|module_load|^sym_|slice_inverse|hash_tensor|coalesce|numpy|apply_|^map2?_|record_stream"
    # Kernels that do not check their arguments.
    "|^(native|cudnn|miopen|mkldnn|fbgemm|batch_norm)_|_cell$|^(lstm|gru|rnn_)|unpool|embedding_"
    "|ctc_loss|lu_|ldl_|ormqr|orgqr|householder|segment_reduce|qparams|fused|grid_sampler|unsafe"
    # Kernels that never end for some infinite inputs.
    "|binomial|matrix_exp"
    # Batch norms use the whole batch on purpose, and these factors are not unique.
    "|batch_norm|svd$|qr|eig|lstsq|lobpcg|lowrank"
)


def _functions():
    known = {f for found in torch.overrides.get_overridable_functions().values() for f in found}
    known |= set(RULES) | {torch.linspace, torch.eye, torch.hann_window, torch.tril_indices}
    return [
        f"{prefix}.{name}"
        for prefix, space in _SPACES.items()
        for name in dir(space)
        if not name.startswith("_") and not _LEFT_OUT.search(name)
        if callable(func := getattr(space, name, None)) and func in known
    ]


FUNCTIONS = _functions()
WITH_RULES = [each for each in FUNCTIONS if eval(each, {"torch": torch, **_SPACES}) in RULES]

# Each capital letter after a `$` is replaced by one of its choices. `$X` is an earlier tensor,
# and `$Y` is one that stays the same throughout a line.
_GRAMMAR = {
    "D": "0; 1; 2; -1; -1; -2; 3",
    "K": "1; 2; 2; 3",
    "I": "0; 1; 2; 3; -1; -2; $S",
    "R": "0.5; -1.5; 2.0; 0.0; 2; $S; $S ** -0.5; $S / 2",
    "L": "$X.shape[$D]; $Y.size($D); $Y.shape[-1]",
    "S": "$L; $L; $L - 1; $L // 2; $L % 3; -$L % 4; 2 * $L + 1; math.ceil($L / 3); max($L, 4); "
    "int($L); $L * $L // 5; round($L * 0.7); $X.numel() % 5; len($X); ($X > 0).sum().item() % 4",
    "B": "True; False",
    "P": "torch.float64; torch.float32; torch.int64; torch.int32; torch.bool; torch.uint8",
    "M": "$Y > 0; $Y > 0; $X < 0.5; $Y == $Y.amax($D, True); is_padding",
    "J": "$Y.argsort($D); ($Y > 0).long(); $Y.argmax($D, True); torch.arange($S); "
    "torch.tensor([1, 0, 1]); torch.tensor([-1, 0]); torch.tensor($I)",
    "W": "w[0, 0]; w[0]; w; w[0, 0, 0]; w[:1, :, :1]; w.flatten()[:$L]",
    "O": "$X; $X; $Y; $Y.flip($D); $Y.mT; $Y.sum($D, True); $Y.sum(); $Y.cos(); $W; $M; $J; $H",
    "H": "is_padding; n; gain; gain; mean; mean; noise",
    "C": ":; :; :; $I; $I:; :$I; $I:$I; ::2; 1::$K; None; ...; $J; [0, -1]",
    "E": "$C; $C, $C; :, $C, $C; ..., $C; ..., $C, $C; $M; :, ($M)[0]",
    "A": "$O; $O; $D; $D; $I; $R; $B; ($D, $D); ($I, $I); [$K]",
    "N": "dim=$D; dim=$D; dim=$D, keepdim=$B; dim=($D, $D); dtype=$P; dim=$D, dtype=$P; alpha=$R; "
    "inplace=True; out=$Y.clone(); descending=True, stable=True; rounding_mode='floor'; "
    "min=$A; max=$A; correction=$I; p=$R, dim=$D; reduction='none'; reduction='sum'; value=$R",
    "G": "$Y; $Y; $Y; $Y, $O; $Y, $O; $O, $Y; $Y, $D; $Y, $A; $Y, $A, $A; $Y, $A, $A, $A; $Y, $N; "
    "$Y, $N; $Y, $A, $N; $Y, $O, $O; $Y, $D, $J; $Y, $D, $J, $O; $Y, $M, $A; $M, $A, $A; "
    "[$Y, $O]; [$O, $Y, $O], $D; $S; ($S, $K); $I, $S; ($K, $S), $R; $Y, w; $Y[0], $O[0]; "
    "$Y.flatten(), $O.flatten(); $Y, $K, $K, 1; $Y[:, None], $K; $Y @ $Y.mT",
    "Z": "$Y[$E]; $Y[$E]; $Y[$E] = $A; $Y[$E] = $Y[$E] * 2; $Y[$E] += $R; $Y[$E].mul_($A); "
    "$Y.transpose($D, $D)[$E] = $R; $Y.flatten()[$I] = $R; $Y[$E].copy_($O); "
    "$Y $Q $O; $Y $Q $R; $R $Q $Y; $Y $Q= $O; $Y $Q= $R; $Y.to($P); $Y.mT; $Y.T; "
    "$Y.reshape($I, -1); $Y.reshape(1, -1, $L); $Y.unflatten($D, ($S, -1)); "
    "$Y.permute($D, $D, $D); $Y[..., None].expand(*$Y.shape, $S); $Y.repeat(1, $K, $S); "
    "$Y if $S > 3 else -$Y; $Y.new_zeros($Y.shape); torch.ones($Y.shape); "
    "F.pad($Y, ($I, $I), value=$R); F.pad($Y, ($I, $I, $I, $I)); F.pad($Y, ($K, $K), $U); "
    "F.conv1d($Y, w, w[0, 0], $K, $I, $K); F.conv_transpose1d($Y, w, None, $K, $I); "
    "F.conv2d($Y, w[..., None], padding='same'); F.avg_pool1d($Y, $K, $K, 1, $B, $B); "
    "F.max_pool2d($Y, $K, $K, $I, ceil_mode=$B); F.interpolate($Y, $S, mode=$V); "
    "F.interpolate($Y, scale_factor=$R, mode=$V); F.linear($Y.mT, w[0], w[0, 0]); "
    "F.layer_norm($Y, $Y.shape[$D:]); F.group_norm($Y, $K, w[0, 0]); "
    "F.scaled_dot_product_attention($Y.mT, $X.mT, $X.mT, is_causal=$B); "
    "F.scaled_dot_product_attention($Y.mT, $Y.mT, $Y.mT, $Y.mT @ $Y > 0); "
    "torch.einsum('...ct,...cs->...ts', $Y, $O); torch.einsum('bct,bdt->dbc', $Y, $O); "
    "$Y.masked_fill($M, -math.inf).softmax($D); F.cross_entropy($Y, $Y.argmin(1), $N); "
    "F.embedding(($M).long(), w[0])",
    "T": "is_padding; ~is_padding; is_padding[..., ::2]; $Y.masked_fill(is_padding, $R); $Y $Q $H; "
    "torch.where(~is_padding, $Y, -7.0).mT; $Y * (1 - is_padding.double()); $H $Q $Y; "
    "$Y.masked_fill_(is_padding, -3); $Y.sum(-1) / n[:, None]; torch.arange($L) >= n[:, None]; "
    "$Y.new_zeros(len($Y), $K); torch.ones($Y.size(0), $S); torch.ones(1, $S); $Y.squeeze()",
    "Q": "+; -; *; *; /; //; %; **; &; |; >; @",
    "U": "'reflect'; 'replicate'; 'circular'",
    "V": "'nearest'; 'nearest-exact'; 'linear'; 'bilinear'; 'bicubic'; 'area'",
}
_CHOICES = {letter: text.split("; ") for letter, text in _GRAMMAR.items()}
_MOST_CELLS = 3000

# Each gives a number for each row of `x`. The stock model shows whether the rows share it.
DRAWS = [
    *(f"torch.rand({rows})" for rows in ("len(x)", "x.size(0)", "1", "()")),
    *(f"torch.randint(1 << 40, ({rows},))" for rows in ("len(x)", "x.shape[0]", "1")),
    *(f"torch.empty({rows}, 1).normal_()[:, 0]" for rows in ("len(x)", "x.shape[0]", "1")),
    *(f"torch.tensor(np.random.rand({rows}))" for rows in ("len(x)", "x.shape[0]", "1")),
    *(f"torch.randn({rows}, x.shape[-1])[:, 0]" for rows in ("len(x)", "x.shape[0]")),
    "torch.rand(x.shape[-1])[0]",
    "torch.rand_like(x.double()).flatten(1)[:, 0]",
    "torch.stack([torch.rand(()) for _ in x])",
    "torch.tensor([random.random() for _ in range(x.size(0))])",
    "random.random()",
]


class Program(NamedTuple):
    """Lines that work on the list `v`, which starts with the input, and on the weight `w`."""

    lines: list[str]
    rows: list[torch.Tensor]
    axes: list[int]
    weight: torch.Tensor
    arguments: dict[str, Argument]
    """The further arguments that the lines may name."""
    draw: str = ""

    @property
    def used_arguments(self):
        text = " ".join(self.lines)
        return {name: a for name, a in self.arguments.items() if re.search(rf"\b{name}\b", text)}

    def drawing(self, x, **arguments):
        """Run the lines, which may branch, and return a random number for each row."""
        self(x.clone(), **arguments)
        drawn = eval(self.draw, {"x": x, "torch": torch, "np": np, "random": python_random})
        return x.flatten(1)[:, 0].isnan().double() * 0 + drawn

    def __call__(self, x, **arguments):
        names = {"v": [x], "w": self.weight, "math": math, "torch": torch, **_SPACES}
        names |= {name: value.clone() for name, value in arguments.items()}
        for line in self.lines:
            if re.match(r"v\[\d+\](\S*\[.*\])? \S{0,2}= ", line):
                exec(line, names)
            else:
                names["v"] += tensors_in(eval(line, names))[:2]
        return names["v"]

    def __repr__(self):
        shapes = [list(row.shape) for row in self.rows]
        return "\n".join([f"{self.rows[0].dtype} {shapes}", *self.lines, self.draw])


def _spelt(template, random, count):
    def tensor():
        return f"v[{max(random.randrange(count), random.randrange(count))}]"

    def choice(match):
        letter = match[1]
        return {"X": tensor(), "Y": main}.get(letter) or random.choice(_CHOICES[letter])

    main = tensor()
    while "$" in template:
        template = re.sub(r"\$([A-Z])", choice, template)
    return template


def _results_alone(program, is_finite, largest):
    """How many tensors the program makes, or 0 unless all sequences give results of one kind."""
    state, kinds = torch.get_rng_state(), set()
    if re.search(r"%=? v|mod|remainder|frac", " ".join(program.lines)):
        largest = min(largest, 1e6)
    for place, row in enumerate(program.rows):
        own = {name: argument.rows[place] for name, argument in program.used_arguments.items()}
        try:
            results = program(row.clone().requires_grad_(row.is_floating_point()).clone(), **own)
            results = [y.view_as(y) if y.requires_grad else y for y in results]  # may be stale
        except Exception:
            return 0
        if results[0].shape != row.shape:
            return 0  # The caller's padded input could not take on a shape for each sequence.
        if any(
            y.layout != torch.strided or y.numel() > _MOST_CELLS or y.dim() > 6 for y in results
        ):
            return 0
        if is_finite and not all(y.isfinite().all() for y in results):
            return 0
        sizes = (y.abs().nan_to_num(0, 0) for y in results if y.is_floating_point())
        if any((size > largest).any() for size in sizes):
            return 0  # A later sine or remainder would give nothing but its rounding error.
        kinds.add(tuple((y.dim(), y.dtype) for y in results))
    is_random = not torch.equal(state, torch.get_rng_state())
    return len(results) if len(kinds) == 1 and not is_random else 0


def _inputs(random, noise, is_finite):
    axes = random.choice([[2], [2], [2], [1], [2, 3]])
    dtype = random.choice([torch.float64] * 6 + [torch.int64, torch.bool])
    is_even, has_infinity = random.random() < 0.15, not is_finite
    rows, shape, rank = [], None, 2 + len(axes) + (random.random() < 0.15)
    for _ in range(random.choice([2, 3, 3, 4])):
        if shape is None or not is_even:
            shape = [1, *(random.randint(1, 7) if a in axes else 3 for a in range(1, rank))]
        row = 2 * torch.randn(shape, generator=noise, dtype=torch.float64)
        if has_infinity and dtype.is_floating_point:
            row.view(-1)[random.randrange(row.numel())] = random.choice(
                [-math.inf, math.inf, math.nan]
            )
        rows.append(row > 0 if dtype == torch.bool else row.to(dtype))
    return rows, axes


def _arguments(rows, axes, noise):
    """With three rows, the shape of `mean` looks like that of an argument for each row."""

    def normal(*shape):
        return torch.randn(shape, generator=noise, dtype=torch.float64)

    rank = rows[0].dim()
    outlines = [[size if a in axes else 1 for a, size in enumerate(row.shape)] for row in rows]
    channels = next(axis for axis in range(1, rank) if axis not in axes)
    mean = normal(3, *[1] * (rank - channels - 1))
    return {
        "is_padding": Argument([torch.zeros(shape, dtype=torch.bool) for shape in outlines], True),
        "noise": Argument([normal(*row.shape) for row in rows], 0.0),
        "n": Argument([torch.tensor([row.shape[axes[0]]]) for row in rows]),
        "gain": Argument([normal(*[1] * rank) for _ in rows]),
        "mean": Argument([mean] * len(rows), is_shared=True),
    }


def random_program(random, length=4, is_finite=True, largest=math.inf):
    """A program of up to this many lines, with the sequences that it works for."""
    noise = torch.Generator().manual_seed(random.randrange(1 << 30))
    weight = torch.nn.Parameter(torch.randn(3, 3, 3, generator=noise, dtype=torch.float64))
    rows, axes = _inputs(random, noise, is_finite)
    arguments = _arguments(rows, axes, noise)
    draw = random.choice(DRAWS) if random.random() < 0.2 else ""
    program, count = Program([], rows, axes, weight, arguments, draw), 1
    for _ in range(length):
        template = random.choice(
            [
                random.choice(_CHOICES[random.choice("ZZZT")]),
                *(f"{random.choice(f)}($G)" for f in (FUNCTIONS, WITH_RULES)),
            ]
        )
        for _ in range(25):
            longer = program._replace(lines=[*program.lines, _spelt(template, random, count)])
            if made := _results_alone(longer, is_finite, largest):
                program, count = longer, made
                break
        if "fft" in template:
            break  # its rounding would decide what a later comparison with 0 gives
    return program
