"""Every example in the README and the manual runs, and the generated page is current."""

import importlib
import re
import tomllib
from unittest.mock import patch

import pytest

from docs.generate import FLAGS_PAGE, flags_page
from tests.support.manual import FENCE, examples_of, matches_in_any_order, run_page
from tests.support.shared import ROOT, unavailable

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
ARCHITECTURE = ROOT / "docs" / "architecture.md"
RELEASED = ROOT / "tests" / "fixtures" / "manual"


def page_id(page):
    return str(page.relative_to(ROOT))


def with_survey_mark(page):
    """A page that runs transformers or RETURNN is left to the surveys."""
    is_slow = re.search(r"(?m)^(import|from) (transformers|returnn)", page.read_text())
    return pytest.param(page, marks=[pytest.mark.survey] if is_slow else [])


@pytest.mark.parametrize(
    "page", [with_survey_mark(page) for page in PAGES if page != ARCHITECTURE], ids=page_id
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    for model in set(re.findall(r'"((?:facebook|google-t5)/[\w-]+)"', page.read_text())):
        try:
            importlib.import_module("transformers").AutoModel.from_pretrained(model)
        except OSError as error:
            unavailable(f"{model} cannot be downloaded: {error}")
    run_page(page, ROOT / "examples", tmp_path, monkeypatch)


def test_the_rules_that_the_architecture_page_adds_are_right(tmp_path, monkeypatch):
    import torch

    from rfpad.torch.export.rules import registry as traced
    from rfpad.torch.ragged.dispatch.registry import RULES
    from tests.support import engines
    from tests.support.alone import compare_with_alone

    rows = [torch.linspace(1, 2, 2 * n, dtype=torch.float64).view(1, 2, n) for n in (5, 3)]
    with patch.dict(RULES), patch.dict(traced.rule), patch.dict(traced.rewrite):
        run_page(ARCHITECTURE, ROOT / "examples", tmp_path, monkeypatch)
        assert RULES[torch.Tensor.cumsum].compute.__name__ == "running_sum"
        assert not compare_with_alone(lambda x: x.cumsum(2), rows, [2], extra=1)
        for function in lambda x: x.cumsum(2), lambda x: x * torch.dist(x, x.tanh()):
            compare_with_alone(function, rows, [2], extra=1, engine=engines.traced)


def changed_released_pages():
    """The released pages whose examples are not those of a later page, which runs anyway."""
    seen = {examples_of(page) for page in PAGES}
    for page in sorted(RELEASED.glob("*/*.txt"), reverse=True):
        if examples_of(page) not in seen:
            seen.add(examples_of(page))
            yield page


@pytest.mark.parametrize(
    "page",
    [*map(with_survey_mark, changed_released_pages())],
    ids=lambda page: str(page.relative_to(RELEASED)),
)
def test_the_examples_of_a_released_manual_still_run(page, tmp_path, monkeypatch):
    """Each file holds the code blocks of one page, exactly as they were released."""
    run_page(page, page.parent / "examples", tmp_path, monkeypatch, matches_in_any_order)


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES[1:]], ids=page_id)
def test_the_links_of_a_page_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", FENCE.sub("", page.read_text()))
    paths = [(page.parent / target).resolve() for target in targets]
    root = ROOT if page.parent == ROOT else ROOT / "docs"  # the site holds nothing else
    assert [path for path in paths if not (path.exists() and path.is_relative_to(root))] == []


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES[1:]], ids=page_id)
def test_the_links_to_a_section_find_it(page):
    links = re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", FENCE.sub("", page.read_text()))
    targets = [(page.parent / (name or page.name), anchor) for name, anchor in links]
    written = [(path, anchor) for path, anchor in targets if path.name != "reference.md"]
    assert [(path, anchor) for path, anchor in written if anchor not in anchors_of(path)] == []


def test_the_sites_navigation_lists_every_page_once():
    sections = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
    listed = [f"docs/{page}" for each in sections for pages in each.values() for page in pages]
    assert sorted(listed) == sorted(map(page_id, PAGES[1:]))


def test_the_page_of_flags_is_current():
    assert FLAGS_PAGE.read_text() == flags_page(), "run python -m docs.generate"
