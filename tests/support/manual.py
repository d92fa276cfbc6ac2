"""Running the examples of a Markdown page."""

import doctest
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

FENCE = re.compile(r"^```(\w*)([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def matches(expected, output):
    """Whether the output is the expected one, in which `...` stands for any text."""
    return doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS)


def matches_in_any_order(expected, output):
    """Whether the output still has each expected line. A text report may be rearranged."""
    return all(matches(f"...{line}\n...", output) for line in expected.splitlines())


def examples_of(page):
    """The language, the title and the code of each block that is run or saved."""
    return tuple(
        (language, info, code)
        for language, info, code in FENCE.findall(page.read_text())
        if language in ("python", "console", "toml") or "title=" in info
    )


def run_console(block, is_expected):
    for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
        program, *arguments = shlex.split(command)
        start = {"rfpad": [sys.executable, "-m", "rfpad"], "python": [sys.executable]}[program]
        done = subprocess.run(
            [*start, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        # RETURNN prints this line the first time that it runs on a machine.
        output = re.sub(r"^PyExtModCompiler call: .*\n", "", done.stdout, flags=re.MULTILINE)
        assert is_expected(expected, output), f"$ {command}\n{output}"


def run_page(page, examples, tmp_path, monkeypatch, is_expected=matches):
    """Run a page's examples in order. A block with a title is saved as a file of that name."""
    shutil.copytree(examples, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "rfpad.histories.base.HISTORIES", dict(sys.modules["rfpad.histories"].HISTORIES)
    )
    monkeypatch.setattr("rfpad.histories.HISTORIES", sys.modules["rfpad.histories.base"].HISTORIES)
    namespace = {"__name__": "__main__"}
    for language, info, code in examples_of(page):
        if title := re.search(r'title="(.*)"', info):
            (tmp_path / title[1]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / title[1]).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "console":
            run_console(code, is_expected)
        elif language == "toml":
            tomllib.loads(code)
