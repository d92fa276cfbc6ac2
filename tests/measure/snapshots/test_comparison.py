import collections
import cProfile
import dataclasses
import json
import math
import multiprocessing
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import rfpad
from behavior_versions import Behavior, Setting
from rfpad.measure.snapshots import recorder
from tests.support.snapshots import Function, compare_runs

X = torch.randn(2, 4, 300, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def compare(tmp_path):
    return lambda old, new, **options: compare_runs(tmp_path, old, new, **options)


def network(eps=1e-5, padding_mode="zeros", mode="nearest", names="abcd"):
    layers = [
        nn.Conv1d(4, 8, 3, padding=1, padding_mode=padding_mode),
        nn.Sequential(nn.GroupNorm(2, 8, eps=eps), nn.ReLU(inplace=True)),
        nn.Upsample(scale_factor=2, mode=mode),
        nn.Conv1d(8, 2, 1),
    ]
    return nn.Sequential(collections.OrderedDict(zip(names, layers, strict=True)))


def returning(value):
    return lambda: Function(lambda _, x: value)(X)


def test_two_equal_runs_are_the_same_and_give_equal_files(compare, tmp_path):
    network()(X)  # The first call imports modules, whose versions are stored.
    report = compare(lambda: network()(X), lambda: network()(X))
    assert (report.verdict, report.module, report.error) == ("same", None, 0)
    assert (tmp_path / "old.snapshot").read_bytes() == (tmp_path / "new.snapshot").read_bytes()


@pytest.mark.parametrize("names", ["abcd", "wxyz", "dcba"])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"padding_mode": "reflect"}, "{0}"),
        ({"eps": 1e-3}, "{1}.0"),
        ({"eps": 1.1e-5}, "{1}.0"),
        ({"mode": "linear"}, "{2}"),
    ],
)
def test_the_layer_that_changed_is_named_also_after_a_renaming(compare, change, name, names):
    report = compare(lambda: network()(X), lambda: network(**change, names=names)(X))
    assert (report.verdict, report.cause) == ("changes", "computation")
    assert (report.module, report.weights) == (name.format(*names), ())
    assert list(report.options) == list(change)


def test_a_renaming_alone_is_the_same(compare):
    report = compare(lambda: network()(X), lambda: network(names="wxyz")(X))
    assert (report.verdict, report.weights) == ("same", ())
    assert report.renamed == {"a": "w", "b.0": "x.0", "d": "z"}


@pytest.mark.parametrize("size", [10, 1_000_000])
def test_the_error_is_the_relative_change_of_the_output(compare, size):
    y, noise = torch.randn(size), 0.1 * torch.randn(size)
    report = compare(returning(y), returning(y + noise))
    assert report.error == pytest.approx(float(noise.norm() / y.norm()), rel=0.15)


def test_a_change_between_two_children_names_their_parent(compare):
    def run(scale):
        block = Function(lambda m, x: m.b(m.a(x) * scale), a=nn.Linear(300, 5), b=nn.Linear(5, 5))
        return lambda: nn.Sequential(nn.Tanh(), block, nn.Tanh())(X)

    torch.manual_seed(0)
    old = run(1)
    torch.manual_seed(0)
    report = compare(old, run(1.01))
    assert (report.module, report.cause) == ("1", "computation")


def test_other_preprocessing_shows_as_the_models_input(compare):
    report = compare(lambda: network()(X), lambda: network()(X * 1.01))
    assert (report.verdict, report.module, report.inputs) == ("changes", None, ("input",))
    assert "the model's input differs" in str(report)


def test_other_weights_are_told_from_another_computation(compare):
    def retrained():
        model = network()
        model.d.bias.data += 0.1
        model(X)

    report = compare(lambda: network()(X), retrained)
    assert (report.module, report.cause, report.weights) == ("d", "weights", ("d.bias",))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_another_order_of_summing_is_rounding(compare, dtype):
    def run(flip):
        weight = torch.randn(300, 300).to(dtype)
        product = Function(lambda _, x: x.flip(-1) @ weight.flip(0) if flip else x @ weight)
        nn.Sequential(product, nn.LayerNorm(300), nn.Linear(300, 9)).to(dtype)(X.to(dtype))

    assert compare(lambda: run(False), lambda: run(True)).verdict == "same"


def test_rounding_that_grows_large_is_unknown(compare):
    def run(scale):
        amplifiers = [Function(lambda _, x: (x - 1) * 10 + 1) for _ in range(4)]
        nn.Sequential(Function(lambda _, x: x * scale), *amplifiers)(torch.ones(5))

    assert compare(lambda: run(1), lambda: run(1 + 2**-21)).verdict == "unknown"


def test_going_to_half_precision_is_a_change(compare):
    report = compare(lambda: nn.Tanh()(X), lambda: Function(lambda _, x: x.tanh().bfloat16())(X))
    assert report.verdict == "changes"


def edited(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


LARGE = torch.randn(3_000_000, generator=torch.Generator().manual_seed(2))


@dataclasses.dataclass
class Result:
    y: object


class FeatureCache(Result):
    pass


SCORES = edited(LARGE[:200_000], slice(6, None), -1e7)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (LARGE, edited(LARGE, -1, LARGE[-1] + 0.05)),
        (LARGE, edited(LARGE, [5, 1026], LARGE[[1026, 5]])),
        (LARGE, edited(LARGE, 77, math.nan)),
        (edited(LARGE, 77, math.inf), edited(LARGE, 77, -math.inf)),
        (LARGE, LARGE + 1e-3),
        (LARGE, -LARGE),
        (torch.tensor([-1e9, 0.5]), torch.tensor([-1e9, 0.51])),
        (torch.tensor([-1e4, 0.5]), torch.tensor([-1e4, 0.51])),
        (torch.tensor([1e12]), torch.tensor([2e12])),
        (torch.tensor([1e12, 2e12]), torch.tensor([2e12, 1e12])),
        (torch.tensor([1e-30]), torch.tensor([2e-30])),
        (torch.zeros(9), torch.full((9,), 1e-6)),
        (torch.tensor([2**40]), torch.tensor([2**40 + 1])),
        (torch.tensor([1j]), torch.tensor([-1j])),
        (torch.ones(2, 3), torch.ones(3, 2)),
        ({"a": X, "b": -X}, {"a": -X, "b": X}),
        (Result(Result([X])), Result(Result([-X]))),
        ((X, "yes"), (X, "no")),
        ((X, 3), (X, 4)),
        (SCORES, torch.where(SCORES < -1e3, SCORES, SCORES * 1.2)),
        (SCORES, edited(SCORES, 5, SCORES[5] + 0.01)),
        (SCORES[:99] * 1e3, edited(SCORES[:99], 5, SCORES[5] + 0.01) * 1e3),
        (LARGE * 1e30, edited(LARGE, 9, LARGE[9] + 0.05) * 1e30),
        (LARGE * 1e-30, edited(LARGE, 9, LARGE[9] + 0.05) * 1e-30),
        (Image.new("L", (2, 2), 0), Image.new("L", (2, 2), 9)),
        ({"a", "b"}, {"a", "c"}),
        (collections.deque([X]), collections.deque([-X])),
        (Path("cat.wav"), Path("dog.wav")),
        (FeatureCache(X), FeatureCache(-X)),
    ],
)
def test_no_change_of_a_result_goes_unseen(compare, old, new):
    assert compare(returning(old), returning(new)).verdict == "changes"
    assert compare(returning(old), returning(old)).verdict == "same"


def test_a_tuple_that_became_a_dict_lines_up(compare):
    assert compare(returning((X, -X)), returning({"y": X, "z": -X})).verdict == "same"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (lambda: None, lambda: None, "nothing to compare"),
        (returning(X), lambda: [returning(X)() for _ in "ab"], "of which 1 could be lined up"),
        (returning((X, -X)), returning((X,)), 'Only the old run has "1"'),
        (returning((X,)), returning((X, -X)), 'Only the new run has "1"'),
        (returning(object()), returning(object()), "cannot be read"),
        (returning(X.to("meta")), returning(X.to("meta")), "cannot be read"),
        (returning({"cat": 0.5}), returning({"dog": 0.5}), '"cat" of the result'),
        (returning({"y": X}), returning({"y": X, "mask": X > 0}), 'Only the new run has "mask"'),
        (returning(Result(threading.Lock())), returning(Result(threading.Lock())), "be read"),
        (returning(None), returning(None), "returned nothing"),
        (lambda: nn.Tanh()(X), lambda: nn.Linear(3, 3)(X[0, 0, :3]), "0 could be lined up"),
    ],
)
def test_what_cannot_be_lined_up_is_unknown(compare, old, new, words):
    report = compare(old, new)
    assert report.verdict == "unknown"
    assert words in str(report)


@pytest.mark.parametrize("finish", [torch.relu, torch.argmax])
def test_a_change_that_reaches_no_result_is_only_noted(compare, finish):
    def run(slope):
        return lambda: Function(lambda m, x: finish(m.a(x)), a=nn.LeakyReLU(slope))(X)

    report = compare(run(0.1), run(0.2))
    assert report.verdict == "same"
    assert report.notes[0].startswith("a (LeakyReLU) returns other values")


def test_a_difference_that_is_undone_does_not_take_the_blame(compare):
    def run(is_new):
        scale = 2.0 if is_new else 1.0
        moved = Function(lambda m, x: m.a(x) / scale, a=Function(lambda _, x: x * scale))
        return lambda: nn.Sequential(moved, nn.LeakyReLU(scale / 10))(X)

    assert compare(run(False), run(True)).module == "1"


def test_a_submodule_that_is_called_directly_has_its_models_name(compare):
    def run(eps):
        model = network(eps)
        model.b(model.a(X))

    assert compare(lambda: run(1e-5), lambda: run(1e-2)).module == "b.0"


def test_the_end_of_a_method_that_is_called_directly_is_seen(compare):
    def run(scale):
        return lambda: Function(lambda m, x: m.a(x) * scale, a=nn.Tanh()).forward(X)

    report = compare(run(1), run(2))
    assert (report.verdict, report.module, report.kind) == ("changes", "", "Function.forward")
    assert compare(run(1), run(1)).verdict == "same"
    assert sys.getprofile() is None


def test_calls_from_threads_line_up_in_any_order(compare):
    def run(order):
        for scale in order:
            thread = threading.Thread(target=nn.Tanh(), args=[X * scale])
            thread.start()
            thread.join()
        nn.Tanh()(X)

    assert compare(lambda: run([2, 3]), lambda: run([3, 2])).verdict == "same"
    assert compare(lambda: run([2, 3]), lambda: run([4, 2])).verdict == "changes"


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_model_in_a_worker_is_seen(compare, start):
    def run(slope):
        context = multiprocessing.get_context(start)
        child = context.Process(target=nn.LeakyReLU(slope), args=[torch.tensor([-1.0])])
        child.start()
        child.join()

    report = compare(lambda: run(0.1), lambda: run(0.2))
    assert (report.verdict, report.kind, report.doubts) == ("changes", "LeakyReLU", ())


def killed_worker():
    def work():
        nn.Tanh()(X[0, 0, :1])
        os.kill(os.getpid(), 9)

    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join()


def profiled():
    with cProfile.Profile():
        nn.Tanh().forward(X)


def compiled():
    tanh = nn.Tanh()
    torch.compile(lambda x: tanh(x), backend="eager", fullgraph=True)(X)


@pytest.mark.parametrize(
    "hide",
    [
        killed_worker,
        profiled,
        compiled,
        lambda: subprocess.run([sys.executable, "-I", "-c", ""], check=True),
        lambda: os.system(f"{sys.executable} -E -c ''"),
    ],
)
def test_modules_that_may_run_unseen_make_the_verdict_unknown(compare, hide):
    def run():
        nn.Tanh()(X)
        hide()

    assert compare(run, run).verdict == "unknown"


def test_a_data_loaders_worker_and_a_harmless_program_hide_nothing(compare):
    def run():
        subprocess.run(["true"], check=True)
        for x in torch.utils.data.DataLoader(X, num_workers=1):
            nn.Tanh()(x)

    assert compare(run, run).verdict == "same"


def test_a_compiled_model_is_compared_as_a_whole(compare):
    def run(eps):
        return lambda: torch.compile(network(eps), backend="eager", fullgraph=True)(X)

    assert compare(run(1e-5), run(1e-5)).verdict == "same"
    assert compare(run(1e-5), run(1e-2)).verdict == "changes"


@pytest.mark.parametrize(
    ("step", "verdict", "module"), [(0, "changes", "0"), (8, "changes", ""), (99, "unknown", None)]
)
def test_a_long_run_has_a_bounded_file_and_no_step_is_ignored(
    compare, monkeypatch, tmp_path, step, verdict, module
):
    monkeypatch.setattr(recorder, "DETAILED_BYTES", 30_000)
    monkeypatch.setattr(recorder, "RECORDED_BYTES", 300_000)

    def run(changed):
        model = nn.Sequential(nn.LeakyReLU(), nn.Tanh())
        for index in range(100):
            model[0].negative_slope = 0.2 if index == changed else 0.1
            model(X + index / 100)

    report = compare(lambda: run(None), lambda: run(step))
    assert (report.verdict, report.module) == (verdict, module)
    assert (tmp_path / "new.snapshot").stat().st_size < 300_000
    assert compare(lambda: run(None), lambda: run(None)).verdict == "same"


def test_training_is_not_disturbed_and_nothing_stays_patched(tmp_path):
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(network(), nn.Dropout())
        torch.utils.checkpoint.checkpoint(model, X, use_reentrant=False).sum().backward()
        return [each.grad for each in model.parameters()]

    call = nn.Module.__call__
    with rfpad.snapshot(tmp_path / "a"):
        gradients = train()
    torch.testing.assert_close(gradients, train(), rtol=0, atol=0)
    assert nn.Module.__call__ is call


def test_a_block_that_raises_leaves_the_file_as_it_was(tmp_path):
    with rfpad.snapshot(path := tmp_path / "a"):
        print("old")
    old = path.read_bytes()
    with pytest.raises(RuntimeError), rfpad.snapshot(path):
        network()(X[:, :2])
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [old]


def test_a_toolkit_whose_default_is_retired_does_not_stop_the_recording(compare):
    class Ended(Behavior, history="ended", versions=[1, 2], retired=[1]): ...

    setting = Setting(Ended, "ENDED_BEHAVIOR")
    assert compare(lambda: network()(X), lambda: network()(X)).verdict == "same"
    assert setting.set(2).version == 2


def test_the_report_lists_the_behavior_and_the_packages(compare, monkeypatch):
    def run(version):
        monkeypatch.setattr(torch, "__version__", f"2.{version}")
        with rfpad.behavior(version):
            nn.Tanh()(X)

    report = compare(lambda: run(1), lambda: run(5))
    assert (report.behavior, report.packages) == (("rfpad:1", "rfpad:5"), {"torch": ("2.1", "2.5")})


def test_the_report_is_json_even_with_an_infinite_error(compare):
    report = compare(returning(X), returning(X[:1]))
    data = json.loads(json.dumps(report.to_json(), allow_nan=False))
    assert (data["format"], data["verdict"], data["module"], data["error"]) == (
        1,
        "changes",
        "",
        None,
    )


def test_the_plot_has_a_bar_for_each_module(compare):
    report = compare(lambda: network()(X), lambda: network(mode="linear")(X))
    axes = report.plot().axes[0]
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert names == ["a", "b.0", "b.1", "b", "c", "d", "the model"]
    assert [bar.get_width() > 1e-3 for bar in axes.patches] == [False] * 4 + [True] * 3


def test_a_step_that_moved_into_a_child_is_the_same(compare):
    def run(inside, outside):
        scale = Function(lambda _, x: x.sin() * inside)
        return lambda: Function(lambda m, x: m.b(m.a(x) * outside), a=scale, b=nn.Tanh())(X)

    assert compare(run(1, 3), run(3, 1)).verdict == "same"


def test_a_layer_that_stops_doing_anything_is_named(compare):
    def run(layer):
        return lambda: nn.Sequential(nn.Tanh(), layer, nn.Tanh())(X)

    assert compare(run(nn.ReLU()), run(nn.Identity())).module == "1"


def test_the_calls_that_compute_a_weight_are_no_calls_of_a_model(compare):
    def run(looks):
        layer = nn.utils.parametrizations.weight_norm(nn.Linear(300, 2))
        return [layer.weight for _ in range(looks)], layer(X)

    report = compare(lambda: run(0), lambda: run(2))
    assert (report.verdict, report.calls) == ("same", 1)


@pytest.mark.parametrize("scale", [1e-30, 1e8, 1e9, 1e30])
@pytest.mark.parametrize("size", [100, 10_000])
def test_rounding_and_change_are_told_apart_at_any_scale(compare, scale, size):
    y = (torch.rand(size) + 0.5) * scale
    assert compare(returning(y), returning(y * (1 + 2e-7))).verdict == "same"
    assert compare(returning(y), returning(y * 1.01)).error == pytest.approx(0.01, rel=0.2)


@pytest.mark.parametrize("wrap", [lambda run: run(), lambda run: Function(lambda _: run())()])
def test_one_models_coarse_rounding_does_not_excuse_another(compare, wrap):
    def run(step):
        coarse = Function(lambda _: torch.tensor([1.5 + step * 2**-7, 1]).bfloat16(), a=nn.Tanh())
        fine = Function(lambda _: X.double() * (1 + step * 5e-4), a=nn.Tanh())
        return lambda: wrap(lambda: (coarse(), fine()))

    assert compare(run(0), run(1)).verdict != "same"


def test_a_change_of_type_is_named_as_the_cause(compare):
    def run(dtype):
        model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8)).bfloat16()
        model.to(dtype)(torch.arange(9))

    report = compare(lambda: run(torch.float32), lambda: run(torch.bfloat16))
    assert (report.cause, report.module, report.dtype) == ("dtype", "0", ("float32", "bfloat16"))
    assert "was float32, and is bfloat16" in str(report)


def test_other_seeds_are_named_as_a_likely_cause(compare):
    def run(seed):
        return lambda: (torch.manual_seed(seed), nn.Dropout()(X))

    assert "random numbers in torch" in str(compare(run(1), run(2)))
    unseeded = [lambda y=y: (torch.seed(), returning(y)()) for y in (X, -X)]
    assert "random" not in str(compare(*unseeded))


class Scorer(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.head, self._scale = nn.Tanh(), scale

    def forward(self, x):
        return self.head(x)

    def loss(self, x):
        return self(x).sum().item() * self._scale

    def score(self, text):
        return len(text) * self._scale

    def stream(self, x):
        yield self(x)
        yield self._scale

    def step(self, x):
        self(x * self._scale)

    def best(self, x):
        return self(x * self._scale).argmax()


@pytest.mark.parametrize(
    ("use", "verdict"),
    [
        (lambda scale: Scorer(scale).loss(X), "changes"),
        (lambda scale: Scorer(scale).score("text"), "changes"),
        (lambda scale: list(Scorer(scale).stream(X)), "changes"),
        (lambda scale: Scorer(scale).step(X), "changes"),
        (lambda scale: nn.LeakyReLU(scale).forward(X), "changes"),
        (lambda scale: Scorer(scale).best(X), "same"),
    ],
)
def test_what_a_method_returns_is_the_result(compare, use, verdict):
    assert compare(lambda: use(1), lambda: use(1)).verdict == "same"
    assert compare(lambda: use(1), lambda: use(0.5)).verdict == verdict


def test_a_method_is_seen_in_a_thread_that_is_older_than_the_snapshot(compare):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        runs = [
            lambda pool=pool, scale=scale: pool.submit(Scorer(scale).loss, X).result()
            for pool, scale in [(first, 1), (second, 2)]
            if pool.submit(int).result() == 0
        ]
        assert compare(*runs).verdict == "changes"


def test_an_output_that_has_only_a_position_is_ignored_by_its_models_name(compare):
    runs = returning((X, 1)), returning((X, 2))
    assert compare(*runs, ignore=r"\d").verdict == "changes"
    assert compare(*runs, ignore=r"Function\[1\]").verdict == "same"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_forward_of_a_scripted_model_is_a_result(compare):
    def run(slope):
        return lambda: torch.jit.script(nn.LeakyReLU(slope)).forward(X)

    assert [compare(run(0.1), run(slope)).verdict for slope in (0.1, 0.2)] == ["same", "changes"]


@pytest.mark.parametrize("is_training", [True, False])
def test_the_last_step_of_training_counts_although_the_model_is_gone(compare, is_training):
    def run(rate):
        model = nn.Linear(300, 2).train(is_training)
        model(X).sum().backward()
        model.weight.data -= rate * model.weight.grad

    report = compare(lambda: run(0.1), lambda: run(0.2))
    assert (report.verdict, report.cause, report.weights) == ("changes", "weights", ("weight",))
    assert compare(lambda: run(0.1), lambda: run(0.1)).compared["weights"] == 2


def test_a_snapshot_keeps_no_model_alive(tmp_path):
    def run():
        (model := nn.Linear(300, 2))(X)
        return weakref.ref(model)

    with rfpad.snapshot(tmp_path / "a"):
        assert run()() is None


def test_a_model_is_walked_once_however_many_of_its_layers_are_called(tmp_path):
    walks = []

    class Counted(nn.Linear):
        def named_modules(self, *args, **kwargs):
            walks.append(self)
            return super().named_modules(*args, **kwargs)

    layers = nn.ModuleList(Counted(300, 1) for _ in range(50))
    with rfpad.snapshot(tmp_path / "a"):
        for layer in layers:
            layer(X)
    assert len(walks) < 10 * len(layers)


@pytest.mark.parametrize("is_fused", [True, False])
def test_weights_that_training_moved_are_the_cause_however_they_are_updated(compare, is_fused):
    def train(rate):
        model = nn.Sequential(nn.Conv1d(4, 2, 3))
        model.eval()(X)
        model.train()(X).sum().backward()
        if is_fused:
            torch.optim.Adam(model.parameters(), rate, fused=True).step()
        else:
            model[0].weight.data -= rate * model[0].weight.grad
        model.eval()(X)

    report = compare(lambda: train(0.1), lambda: train(0.2))
    assert (report.module, report.cause, report.call) == ("0", "weights", 2)
