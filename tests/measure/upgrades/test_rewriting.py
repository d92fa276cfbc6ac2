"""Neither the tracer nor a pin may change what the rest of a script means."""

import ast

import pytest

from rfpad.measure.upgrades.pins import Pin, pinned_sources
from rfpad.measure.upgrades.tracing.rewriting import Site
from tests.support.upgrades import TrialsHere

SCRIPT = """
import asyncio, collections, dataclasses, typing
import numpy as np

@dataclasses.dataclass
class Base:
    items: list[int] = dataclasses.field(default_factory=list)
    __hidden: typing.ClassVar[int] = 3
    def size(self): return len(self.items) + self.__hidden

class Child(Base):
    def size(self): return super().size() * 2

async def later(x): return abs(await asyncio.sleep(0, x))

def names(a, *, site=1, callee=2):
    return sorted(locals())

def caught():
    try:
        int("x")
    except ValueError:
        return max(1, 2)

match complex(1, 2):
    case 1 + 2j: print("matched")
print(Child([1]).size(), asyncio.run(later(-1)), names(1, site=2), caught(), eval("caught()"))
print(collections.namedtuple("Point", "x").__module__, np.eye(3)[1:, ::2].T, f"{2**3:>{1 + 3}}")
print([y for x in zip("ab", "cd") for y in x], 1 < 2 < 3, dict(**{"self": 1}), (n := 2) * n)
"""


def test_a_traced_script_prints_what_it_prints_without_the_tracer(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (lib := tmp_path / "lib.py").touch()
    trials = TrialsHere(script)
    plain, (traced, trace) = trials.run(lib, SCRIPT), trials.trace(lib, "")
    assert plain.failure is None
    assert traced == plain
    assert "numpy.eye" in {call["name"] for call in trace["calls"]}


@pytest.mark.parametrize(
    ("source", "pinned"),
    [
        ("f()", 'f(mode="a")'),
        ("y = f(x)  # (note)", 'y = f(x, mode="a")  # (note)'),
        ("f((x), **options)", 'f((x), **options, mode="a")'),
        ("é = 'ü'; f('ß')", "é = 'ü'; f('ß', mode=\"a\")"),
        ("f(\n    x,  # why)\n)", 'f(\n    x, mode="a",  # why)\n)'),
        ("f(x,\n  y  # why\n  )", 'f(x,\n  y, mode="a"  # why\n  )'),
        ("f(x for x in y)", 'f((x for x in y), mode="a")'),
        ("f((x for x in y))", 'f((x for x in y), mode="a")'),
        ("\ufefff(x)\r\n", 'f(x, mode="a")\n'),
        ('print(f"{f(x)}")', "print(f\"{f(x, mode='a')}\")"),
    ],
)
def test_a_pin_follows_the_last_argument(tmp_path, source, pinned):
    (file := tmp_path / "script.py").write_bytes(source.encode())
    nodes = list(ast.walk(ast.parse(source.encode())))
    call = next(n for n in nodes if isinstance(n, ast.Call) and n.func.id == "f")
    site = Site(str(file), nodes.index(call), call.lineno, True, False)
    assert pinned_sources([Pin(site, "mode", "'a'")]) == {str(file): pinned}
    assert file.read_bytes() == source.encode()
