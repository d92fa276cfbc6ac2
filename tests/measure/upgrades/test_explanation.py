"""Where a change starts and what pins it, for packages whose one change is known."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.upgrades import explain


@pytest.fixture
def upgrade(tmp_path, monkeypatch):
    """`lib` is the package's code, with `OLD` and `NEW` filled in for each `{}`."""
    monkeypatch.chdir(tmp_path)

    def run(lib, old, new, script):
        old, new = ([side] if isinstance(side, str) else side for side in (old, new))
        return explain(tmp_path, lib.format(*old), lib.format(*new), script)

    return run


def test_a_changed_default_is_named_and_pinned_behind_a_decorator(upgrade):
    lib = """
        def checked(function):
            def wrapper(*args, **kwargs):
                return function(*args, **kwargs)
            return wrapper

        @checked
        def scale(x, mode={}):
            return x * (2.0 if mode == "double" else 3.0)
    """
    found = upgrade(lib, "'double'", "'triple'", "import lib\nprint(lib.scale(1.5) + 1)")
    assert found.functions == ["lib.scale"]
    assert found.findings[0].user_call.place == "script.py:2"
    assert 'The default of mode was "double", and is "triple".' in found.text
    assert found.pins == [(2, "mode", "'double'")]


def test_the_innermost_function_is_blamed_with_its_diff(upgrade):
    lib = """
        import numpy as np
        def _window(n):
            return np.hanning(n + {})[:n]
        def _frame(x):
            return x * _window(len(x))
        def energy(x):
            return float((_frame(x) ** 2).sum())
    """
    found = upgrade(lib, "0", "1", "import lib, numpy as np\nprint(lib.energy(np.ones(8)))")
    assert (found.findings[0].user_call.name, found.functions) == ("lib.energy", ["lib._window"])
    assert "+    return np.hanning(n + 1)[:n]" in found.findings[0].diff
    assert found.pins == []


def test_a_difference_that_never_reaches_the_result_is_passed_over(upgrade):
    lib = """
        def workers(): return {0}
        def _budget(): return {0} * 1.5
        def _core(x): return x + {1}
        def run(x):
            y = _core(x)
            _budget()
            return y
    """
    script = "import lib\nlib.workers()\ny = lib.run(0.25)\nn = lib.workers()\nprint(f'{y:.2f}')"
    assert upgrade(lib, ["4", "1.0"], ["8", "2.0"], script).functions == ["lib._core"]


def test_a_time_inside_the_package_is_no_cause(upgrade):
    lib = """
        import random
        def _now(): return random.random()
        def run(x):
            y = x + {}
            _now()
            return y
    """
    assert upgrade(lib, "1.0", "2.0", "import lib\nprint(lib.run(0.5))").functions == ["lib.run"]


def test_a_call_that_only_changes_its_object_is_the_cause(upgrade):
    lib = """
        class Scheduler:
            def __init__(self): self.release = {0}
            def set_steps(self, n): self.steps = [{1} * i / n for i in range(n)]
            def step(self, x, i): return x + self.steps[i]
    """
    script = """
        import lib
        scheduler, x = lib.Scheduler(), 0.0
        scheduler.set_steps(4)
        for i in range(4):
            x = scheduler.step(x, i)
        print(x)
    """
    (finding,) = upgrade(lib, ["1", "1.0"], ["2", "0.7"], script).findings
    assert finding.user_call == ("lib.Scheduler.step", "script.py:5")
    assert finding.made_at == ("lib.Scheduler.set_steps", "script.py:3")
    assert finding.function == "lib.Scheduler.set_steps"


def test_an_option_is_pinned_where_the_object_was_made(upgrade):
    lib = """
        class Base:
            def __init__(self, *files, **options):
                self.clean = options.pop("clean", {0})
                self.fast = {0}
            def decode(self, words):
                return ("" if self.clean else " ").join(words)
        class Tokenizer(Base):
            def __init__(self, **options):
                super().__init__({1}, **options)
        def load(name, **options):
            return Tokenizer(**options)
    """
    script = "import lib\ntok = lib.load('a')\nprint(tok.decode(['do', 'nt']))"
    found = upgrade(lib, ["True", "'vocab'"], ["False", "file='vocab'"], script)
    assert found.findings[0].made_at == ("lib.load", "script.py:2")
    assert found.functions == ["lib.Base.__init__"]
    assert "Its clean was True, and is False." in found.text
    assert found.pins == [(2, "clean", "True")]


def test_an_attribute_that_the_call_does_not_read_is_no_cause(upgrade):
    lib = """
        class Model:
            def __init__(self): self.threads = {0}
            def predict(self, x): return x * {0}.5
    """
    (finding,) = upgrade(lib, "1", "2", "import lib\nprint(lib.Model().predict(2.0))").findings
    assert (finding.function, finding.made_at) == ("lib.Model.predict", None)


def test_the_search_goes_on_to_the_next_change_and_keeps_no_spare_pin(upgrade):
    lib = """
        def shift(x, by={0}, verbose={1}): return x + by
        def scale(x, by={0}): return x * by
    """
    script = "import lib\nx = lib.shift(1.0)\ny = lib.scale(x)\nprint(y, lib.scale(7.0))"
    found = upgrade(lib, ["2.5", "False"], ["3.5", "True"], script)
    assert sorted(found.pins) == [(2, "by", "2.5"), (3, "by", "2.5"), (4, "by", "2.5")]
    assert sorted(found.functions) == ["lib.scale", "lib.shift"]


def test_no_pin_is_reported_while_another_change_remains(upgrade):
    lib = """
        def shift(x, by={0}): return x + by
        def scale(x): return x * {0}
    """
    found = upgrade(lib, "2.5", "3.5", "import lib\nprint(lib.scale(lib.shift(1.0)))")
    assert (found.functions, found.pins) == (["lib.shift", "lib.scale"], [])


def test_an_old_default_that_does_not_bring_the_results_back_is_no_pin(upgrade):
    lib = "def scale(x, mode={}): return x * {}"
    assert upgrade(lib, ["'a'", "2"], ["'b'", "3"], "import lib\nprint(lib.scale(1))").pins == []


def test_a_dtype_is_pinned_with_the_scripts_own_name_for_numpy(upgrade):
    lib = """
        import numpy
        def load(dtype=None): return numpy.full(3, 0.1, dtype or numpy.{})
    """
    script = "import lib, numpy as np\nprint(lib.load().tolist())"
    assert upgrade(lib, "float64", "float16", script).pins == [(2, "dtype", "np.float64")]


@pytest.mark.parametrize(
    ("old", "new", "pin"),
    [
        ("(x): return x", "(x, legacy=False): return x if legacy else -x", ("legacy", "True")),
        (
            "(x, keep=None): return [x]",
            "(x, keep=False): return [x] if keep else x",
            ("keep", "True"),
        ),
        ("(x, link='a'): return {link: x}", "(x, edge='b'): return {edge: x}", ("edge", "'a'")),
    ],
)
def test_a_new_switch_and_a_renamed_option_are_tried(tmp_path, old, new, pin):
    script = "import json, lib\nprint(json.dumps(lib.f(2)))"
    found = explain(tmp_path, f"def f{old}", f"def f{new}", script)
    assert (found.functions, found.pins) == (["lib.f"], [(2, *pin)])


def test_an_old_default_that_is_gone_is_pinned_by_what_it_stood_for(upgrade):
    lib = """
        class Means:
            def __init__(self, tries={0}): self.tries = tries
            def fit(self):
                self._tries = {1} if self.tries == {0} else int(self.tries)
                self.loss = 1 / self._tries
    """
    script = "import lib\nmodel = lib.Means()\nmodel.fit()\nprint(model.loss)"
    assert upgrade(lib, ["'warn'", "10"], ["'auto'", "1"], script).pins == [(2, "tries", "10")]


def test_a_default_that_makes_the_script_fail_is_pinned(upgrade):
    lib = "def load(strict={}): return 1 / (not strict)"
    found = upgrade(lib, "False", "True", "import lib\nlib.load()")
    assert "lib.load raises an error" in found.text
    assert found.pins == [(2, "strict", "False")]


def test_a_constant_of_the_package_is_named(upgrade):
    lib = "FLOOR = {}\ndef clip(x): return max(x, FLOOR)"
    found = upgrade(lib, "1e-05", "1e-10", "import lib\nprint(lib.clip(0.0))")
    assert "The constant FLOOR was 1e-05, and is 1e-10." in found.text


@pytest.mark.parametrize(
    ("use", "function"),
    [
        ("print(lib.Box().size)", "lib.Box.size"),
        ("print(lib.Box()[0])", "lib.Box.__getitem__"),
        ("print(lib.Box() + 1)", "lib.Box.__add__"),
        ("print([item for item in lib.items()])", "lib.items"),
        ("if lib.Box().size > 2:\n    print('large')", "lib.Box.size"),
    ],
)
def test_a_property_an_operator_and_a_loop_are_calls_too(upgrade, use, function):
    lib = """
        class Box:
            @property
            def size(self): return {0}
            def __getitem__(self, index): return {0}
            def __add__(self, other): return {0}
        def items():
            yield {0}
    """
    assert upgrade(lib, "1.5", "2.5", f"import lib\n{use}").functions == [function]


def test_flipped_signs_and_a_change_in_the_last_cell_are_seen(upgrade):
    lib = """
        import numpy as np
        def wave():
            y = np.ones(100_000)
            y[-2:] = {}
            return y
    """
    script = "import lib\nprint(lib.wave()[-1])"
    assert upgrade(lib, "1, -1", "-1, 1", script).functions == ["lib.wave"]


@settings(max_examples=25)
@given(data=st.data(), count=st.integers(2, 7))
def test_the_one_changed_function_of_a_random_call_tree_is_found(tmp_path_factory, data, count):
    parents = {child: data.draw(st.integers(0, child - 1)) for child in range(1, count)}
    changed = data.draw(st.integers(0, count - 1))

    def lib(step):
        lines = []
        for index in range(count):
            calls = [f"    x = f{child}(x * 1.25)" for child in parents if parents[child] == index]
            added = index + 0.5 + step * (index == changed)
            lines += [f"def f{index}(x):", *calls, f"    return x + {added}"]
        return "\n".join(lines)

    folder = tmp_path_factory.mktemp("tree")
    found = explain(folder, lib(0), lib(1), "import lib\nprint(lib.f0(1.0))")
    assert found.functions == [f"lib.f{changed}"]


PRINTS = "import lib\nprint(lib.f(1.0))"
ENUM = "import enum\nMode = enum.Enum('Mode', 'A B')\n"


@pytest.mark.parametrize(
    ("lib", "old", "new", "pin"),
    [
        ("LOG_EPS = {}\ndef f(x, eps=None): return x + (eps or LOG_EPS)", "0.1", "0.2", "0.1"),
        (ENUM + "def f(x, m=Mode.{}): return m.value", "A", "B", "lib.Mode.A"),
        ("def f(x, pick={}): return pick(x, 2)", "min", "max", "min"),
        ("def f(x, w=dict(a={})): return x * w['a']", "2", "3", "{'a': 2}"),
        ("def f(x, size={}): return sum(size)", "(1, 2)", "(1, 3)", "(1, 2)"),
    ],
)
def test_an_old_value_need_not_be_a_plain_default(upgrade, lib, old, new, pin):
    assert [value for _, _, value in upgrade(lib, old, new, PRINTS).pins] == [pin]


def test_a_pin_is_spelt_with_the_names_that_the_script_imports(upgrade):
    lib, script = ENUM + "def f(m=Mode.{}): return m.value", "from lib import f, Mode\nprint(f())"
    assert upgrade(lib, "A", "B", script).pins == [(2, "m", "Mode.A")]


def test_a_new_choice_is_tried_with_the_texts_of_its_function(tmp_path):
    new = "def f(x, method='fast'): return 2 if method in ('exact', 'legacy') else 3"
    assert explain(tmp_path, "def f(x): return 2", new, PRINTS).pins == [(2, "method", "'exact'")]


def test_a_new_switch_that_may_do_harm_is_not_tried(tmp_path):
    new = "def f(x, delete_source=False): return 2 if delete_source else 3"
    assert explain(tmp_path, "def f(x): return 2", new, PRINTS).pins == []


def test_two_options_of_one_object_are_pinned_together(upgrade):
    lib = """
        class Line:
            def __init__(self, **options):
                self.slope, self.bias = options.get("slope", {}), options.get("bias", {})
            def at(self, x): return x * self.slope + self.bias
    """
    found = upgrade(lib, ["2", "5"], ["3", "7"], "import lib\nline = lib.Line()\nprint(line.at(2))")
    assert found.pins == [(2, "bias", "5"), (2, "slope", "2")]


def test_a_pin_counts_although_its_call_still_differs_in_what_the_script_drops(upgrade):
    lib = "def f(text, upper={}): return (text.upper() if upper else text) + {}"
    found = upgrade(lib, ["True", "''"], ["False", "' '"], "import lib\nprint(lib.f('a').strip())")
    assert found.pins == [(2, "upper", "True")]


def test_a_dataclass_is_named_where_its_default_changed(upgrade):
    lib = "import dataclasses\n@dataclasses.dataclass\nclass Config:\n    hop: int = {}"
    found = upgrade(lib, "2", "3", "import lib\nconfig = lib.Config()\nprint(config.hop)")
    assert (found.functions, found.pins) == (["lib.Config.__init__"], [(2, "hop", "2")])


@pytest.mark.parametrize(
    ("use", "call"),
    [
        ("lib.show(1.5)", "lib.show"),
        ("lib.save('a.out', 1.5)", "lib.save"),
        ("with open('a.out', 'w') as file: lib.dump(file, 1.5)", "lib.dump"),
        ("lib.save('a.out', 1.5); print(lib.load('a.out'))", "lib.save"),
    ],
)
def test_a_package_that_prints_or_writes_the_result_itself_is_followed(upgrade, use, call):
    lib = """
        from pathlib import Path
        def _text(x): return str(x * {0})
        def show(x): print(_text(x))
        def save(path, x): Path(path).write_text(_text(x))
        def dump(file, x): file.write(_text(x))
        def load(path): return Path(path).read_text()
        def workers(): return {0}
    """
    (finding,) = upgrade(lib, "2", "3", f"import lib\n{use}\nn = lib.workers()").findings
    assert (finding.user_call, finding.function) == ((call, "script.py:2"), "lib._text")


@pytest.mark.parametrize("use", ["sum(lib.f(x) for x in range(60))", "list(map(lib.f, [59]))"])
def test_a_function_of_pythons_that_calls_the_package_is_not_blamed(upgrade, use):
    found = upgrade("def f(x): return x + {} * (x > 50)", "0", "1", f"import lib\nprint({use})")
    assert found.findings[0].user_call.name == "lib.f"


def test_a_function_that_differs_only_after_hundreds_of_calls_is_found(upgrade):
    lib = "def _g(x): return x * {}\ndef f(xs): return [_g(x) for x in xs][-1]"
    found = upgrade(lib, "2", "3", "import lib\nprint(lib.f([0] * 300 + [1]))")
    assert found.functions == ["lib._g"]


def test_the_short_diff_leaves_out_annotations_and_docstrings(tmp_path):
    new = 'def f(x: float) -> float:\n    """Scale."""\n    return x * 3'
    (finding,) = explain(tmp_path, "def f(x):\n    return x * 2", new, PRINTS).findings
    assert finding.brief_diff == ["-return x * 2", "+return x * 3"]


@pytest.mark.slow
def test_the_weights_of_a_torch_model_lead_to_the_call_that_made_them(upgrade):
    lib = """
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.act = torch.nn.PReLU(init={})
            def forward(self, x): return self.act(x)
    """
    script = "import lib, torch\nnet = lib.Net()\nprint(net(-torch.ones(1)).item())"
    assert "Its act.weight differs." in upgrade(lib, "0.25", "0.5", script).text


def test_a_methods_default_and_its_objects_are_pinned_together(tmp_path):
    lib = """
        class Tokenizer:
            def __init__(self, lower={}):
                self.lower = lower
            def encode(self, text, sep={!r}):
                return sep.join(text.lower() if self.lower else text)
    """
    script = "import lib\ntokenizer = lib.Tokenizer()\nprint(tokenizer.encode('Ab'))"
    found = explain(tmp_path, lib.format(True, "-"), lib.format(False, "_"), script)
    assert sorted(found.pins) == [(2, "lower", "True"), (3, "sep", "'-'")]
