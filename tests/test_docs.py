"""Every example in the README and the manual runs, and the generated pages are current."""

import doctest
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest

from docs.generate import GENERATED
from tests.support.shared import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def page_id(page):
    return str(page.relative_to(ROOT))


def run_console(block):
    for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
        program, *arguments = shlex.split(command)
        start = {"rfpad": [sys.executable, "-m", "rfpad"], "python": [sys.executable]}[program]
        done = subprocess.run(
            [*start, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        is_expected = doctest.OutputChecker().check_output(expected, done.stdout, doctest.ELLIPSIS)
        assert is_expected, f"$ {command}\n{done.stdout}"


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "rfpad.histories.base.HISTORIES", dict(sys.modules["rfpad.histories"].HISTORIES)
    )
    monkeypatch.setattr("rfpad.histories.HISTORIES", sys.modules["rfpad.histories.base"].HISTORIES)
    namespace = {"__name__": "__main__"}
    for language, info, code in FENCE.findall(page.read_text()):
        if title := re.search(r'title="(.*)"', info):
            (tmp_path / title[1]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / title[1]).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "console":
            run_console(code)
        elif language == "toml":
            tomllib.loads(code)


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_the_links_of_a_page_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", FENCE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_sites_navigation_lists_every_page_once():
    sections = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
    listed = [f"docs/{page}" for each in sections for pages in each.values() for page in pages]
    assert sorted(listed) == sorted(map(page_id, PAGES[1:]))


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_current(name):
    assert (ROOT / "docs" / name).read_text() == GENERATED[name](), "run python -m docs.generate"
