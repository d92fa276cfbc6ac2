"""Releases of small packages: as wheels in a local index, or traced in this process."""

import ast
import builtins
import contextlib
import json
import shutil
import sys
import textwrap
import types
import zipfile

import pytest

from rfpad.measure.upgrades.explanation import Explanation
from rfpad.measure.upgrades.findings import describe
from rfpad.measure.upgrades.installers import Uv
from rfpad.measure.upgrades.pins import pinned_sources
from rfpad.measure.upgrades.tracing.rewriting import TRACER, instrument
from rfpad.measure.upgrades.tracing.tracer import Tracer


def build_wheel(folder, name, version, code="", requires=(), files=()):
    info = f"{name}-{version}.dist-info"
    metadata = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    contents = {
        f"{name}/__init__.py": f"__version__ = {version!r}\n{textwrap.dedent(code)}",
        **dict(files),
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *metadata, ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    contents = {path: text for path, text in contents.items() if text is not None}
    contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*contents, f"{info}/RECORD"])
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in contents.items():
            wheel.writestr(member, text)
    return path


def uv():
    return Uv(shutil.which("uv") or pytest.importorskip("uv").find_uv_bin())


def use_index(monkeypatch, wheels, cache):
    """Make pip and uv see only the wheels in a folder."""
    for tool in ("PIP", "UV"):
        monkeypatch.setenv(f"{tool}_FIND_LINKS", str(wheels))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    (config := cache / "uv.toml").write_text("no-index = true\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(config))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))


class TrialsHere:
    """Runs a script with a release of `lib` in this process. A side is the file of its code."""

    packages = frozenset(["lib"])

    def __init__(self, script):
        self.script, self.stdout = script, script.with_name("stdout")

    def run(self, side, code):
        lib = sys.modules["lib"] = types.ModuleType("lib")
        failure = None
        try:
            exec(compile(side.read_text(), str(side), "exec"), vars(lib))
            with self.stdout.open("w", buffering=1) as file, contextlib.redirect_stdout(file):
                exec(compile(code, str(self.script), "exec"), {"__name__": "__main__"})
        except Exception as error:
            failure = f"raised {error!r}"
        finally:
            del sys.modules["lib"]
        written = [path.read_bytes() for path in self.script.parent.glob("*.out")]
        return types.SimpleNamespace(failure=failure, results=[self.stdout.read_text(), written])

    def trace(self, side, label, pins=(), inside=()):
        tracer = vars(builtins)[TRACER] = Tracer(
            self.packages, inside, (), str(self.stdout), is_worker=False
        )
        keywords = {}
        for pin in pins:
            keywords.setdefault(pin.site.node, {})[pin.keyword] = pin.value
        tree = ast.parse(self.script.read_text())
        run = self.run(side, instrument(tree, str(self.script), tracer.register, keywords))
        del vars(builtins)[TRACER]
        return run, json.loads(json.dumps(tracer.finish()))


def explain(folder, old, new, script):
    """Explain how two texts of `lib` change what a script prints."""
    files = [folder / name for name in ("old.py", "new.py", "script.py")]
    for file, text in zip(files, (old, new, script), strict=True):
        file.write_text(textwrap.dedent(text).lstrip("\n"))
    old, new, script = files
    trials = TrialsHere(script)
    before, after = (trials.run(side, script.read_text()) for side in (old, new))
    assert before.failure is None
    assert before != after

    def keeps_results(pins):
        return trials.run(new, pinned_sources(pins)[str(script)]) == before

    search = Explanation(trials, (old, new), keeps_results, is_failure=bool(after.failure))
    search.complete()
    findings = [describe(change) for change in search.changes]
    return types.SimpleNamespace(
        findings=findings,
        functions=[finding.function for finding in findings],
        text=" ".join(line for f in findings for _, lines in f.sentences for line in lines),
        pins=[(pin.site.line, pin.keyword, pin.value) for pin in search.verified],
    )
