"""A release of torch that changes a private part stops only the features that need that part."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import rfpad.torch
from rfpad_torch import internals, releases

ROOT = Path(__file__).parents[2]
NOT_OF_TORCH = {"_asdict", "_fields", "_getframe", "_make", "_replace", "_op"}
PRIVATE = r"_[A-Za-z]\w*"


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "id", None) or getattr(node, "attr", None)


def used_in(tree):
    """Private attributes, imports and texts, each with whether it is spelt as a part of torch."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(PRIVATE, node.attr):
            yield node.lineno, node.attr, ast.unparse(node).startswith("torch.")
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".")
                if re.match(rf"torch\b.*\.{PRIVATE}", path):
                    yield node.lineno, path, True
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if re.fullmatch(PRIVATE, node.value):
                yield node.lineno, node.value, False
            for word in node.value.split():
                if re.fullmatch(rf"(torch|T|F)(\.\w+)*\.{PRIVATE}[\w.]*", word):
                    yield node.lineno, word, True


def private_names_of_torch():
    samples = [nn.ConvTranspose1d(1, 1, 1), nn.LazyBatchNorm1d(), nn.GRU(1, 1), torch.ones(1)]
    samples += [torch.ops.aten.add.Tensor, nn.modules.module, torch, torch.compiler]
    samples += [torch.fx._symbolic_trace, nn.modules.batchnorm, nn.modules.instancenorm]
    samples += [nn.modules.conv, nn.modules.pooling, nn.modules.padding, checkpoint]
    names = {name for sample in samples for name in dir(sample)}
    return names | {"_orig_mod", "_cdata", "_callback_from_stance", "_is_fx_tracing_flag"}


def strays(sources):
    """A name is a stray if torch has it and the file does not define it, as an override does."""
    trees = {name: ast.parse(text) for name, text in sources.items()}
    theirs = private_names_of_torch() - NOT_OF_TORCH
    return [
        f"{file}:{line}: {name}"
        for file, tree in trees.items()
        for line, name, is_of_torch in used_in(tree)
        if is_of_torch
        or (name in theirs and "torch" in sources[file] and name not in defined_in(tree))
    ]


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.anything",
        "from torch.utils import _pytree",
        "import torch._dynamo",
        "module._forward_hooks",
        "hasattr(module, '_orig_mod')",
        "sys.modules.get('torch._dynamo')",
        "rule('T.sum T._is_all_true')",
    ],
)
def test_a_stray_is_found(line):
    assert strays({"a.py": f"import torch\nself._own = self._own\n{line}"})[0].startswith("a.py:3")


def is_repeated_without_torch(stray):
    """These files may not import torch, so they spell a name again that `internals` has."""
    file, _, name = stray.replace(" ", "").split(":")
    return name in {
        "rfpad/core/hooks.py": ["torch._dynamo"],
        "rfpad/upgrade/auditing/call_sites.py": ["_modules"],
        "rfpad/upgrade/auditing/probe.py": [*internals.COMPILER_ENTRY, *internals.JIT_TRACE],
    }.get(file, [])


def test_only_internals_has_private_names_of_torch():
    folders = "rfpad", "behavior_versions", "backends"
    paths = {path for folder in folders for path in (ROOT / folder).rglob("*.py")}
    paths.remove(ROOT / "backends/rfpad_torch/internals.py")
    found = strays(
        {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in sorted(paths)}
    )
    found = [line for line in found if not is_repeated_without_torch(line)]
    assert not found, "Move these to rfpad_torch.internals:\n" + "\n".join(found)


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.0"))
    releases._fault.cache_clear()
    yield
    releases._fault.cache_clear()


X = torch.tensor([[[1.0, 1.0, 1.0]], [[4.0, 6.0, 0.0]]])


def eager_means():
    with rfpad.torch.lengths(pool := nn.AdaptiveAvgPool1d(1), [3, 2]):
        return pool(X).flatten().tolist()


def traced_means():
    module = rfpad.torch.with_lengths(nn.AdaptiveAvgPool1d(1), X, axes=2)
    return module(X, [3, 2])[0].flatten().tolist()


def test_an_untested_release_that_changes_nothing_works_whatever_the_callers_modes(untested):
    with torch.inference_mode(), torch.device("cpu"):
        assert eager_means() == traced_means() == [1, 5]


@pytest.mark.parametrize(
    ("name", "stops", "works"),
    [("version_of", eager_means, traced_means), ("decomposition", traced_means, eager_means)],
)
def test_a_part_that_works_differently_stops_only_its_feature(
    name, stops, works, untested, monkeypatch
):
    real = getattr(internals, name)
    monkeypatch.setattr(internals, name, lambda _: 0)
    with pytest.raises(RuntimeError, match=r"cannot run on torch 2.99.0, because .+ pip install"):
        stops()
    monkeypatch.setattr(internals, name, real)
    assert works() == [1, 5]


def test_a_name_that_is_gone_stops_only_its_feature():
    script = """
import torch
del torch._C._ExcludeDispatchKeyGuard, torch._C._len_torch_dispatch_stack
import rfpad.torch
x, pool = torch.tensor([[[4.0, 6.0, 0.0]]]), torch.nn.ReLU()
print(rfpad.avg_pool(x, 3, padding=1, lengths=torch.tensor([2]), behavior=5)[1].tolist())
for start in (lambda: rfpad.torch.with_lengths(pool, x), lambda: rfpad.torch.lengths(pool, [2])):
    try:
        with start():
            pool(x)
    except RuntimeError as error:
        print(error)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    lengths, traced, eager = run.stdout.splitlines()
    assert lengths == "[1]"
    assert re.match(r"rfpad.torch.with_lengths cannot .+_ExcludeDispatchKeyGuard is gone", traced)
    assert re.match(r"rfpad.torch.lengths.+_len_torch_dispatch_stack is gone", eager)


def test_a_checkpoint_that_cannot_be_steered_raises_and_other_models_run(monkeypatch):
    class Checkpointed(nn.Conv1d):
        def forward(self, x):
            return checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    monkeypatch.setattr(internals, "checkpoint_patch", lambda steer: None)
    model = Checkpointed(1, 1, 1)
    with (
        pytest.raises(ValueError, match=r"Activation checkpointing .+ cannot run on torch"),
        rfpad.torch.lengths(model, [3, 2]),
    ):
        model(X)
    assert eager_means() == [1, 5]


def test_the_tested_releases_are_those_that_ci_installs():
    scripts = "".join((ROOT / ".ci" / name).read_text() for name in ("floors.txt", "run", "newest"))
    assert tuple(re.findall(r"torch==(\d+\.\d+)", scripts)) == internals.TESTED_RELEASES
