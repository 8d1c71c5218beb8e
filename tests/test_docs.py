"""The manual's code runs, and its lists are complete."""

import ast
import doctest
import re
from pathlib import Path
from unittest import mock

import pytest

import netket_otf_sr as otf
from netket_otf_sr._jacobian.rules import RULES
from tests.checks import mark_slow_except

ROOT = Path(__file__).parents[1]
PAGES = {p.name: p.read_text("utf-8") for p in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


def find_code_blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


TUTORIAL = "tutorial.md"
CODE_PAGES = sorted(
    name for name, page in PAGES.items() if find_code_blocks("python", page) and name != TUTORIAL
)
QUICK_PAGES = "architecture.md", "natural_gradient.md", "sr_drivers.md", "training.md", "usage.md"


@pytest.mark.parametrize("name", mark_slow_except(CODE_PAGES, *QUICK_PAGES))
def test_page_runs(name, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(RULES):
        exec("\n".join(find_code_blocks("python", PAGES[name])), {})
    printed = capsys.readouterr().out
    for output in find_code_blocks("text", PAGES[name]):
        assert output.partition("solve:")[0] in printed


@pytest.mark.slow
def test_tutorial_trains_and_resumes(monkeypatch, tmp_path):
    """The first code block sets the sizes. The page itself asserts that resuming is exact."""
    monkeypatch.chdir(tmp_path)
    namespace = {"SAMPLE_COUNT": 64, "WIDTH": 4, "LAYER_COUNT": 1}
    namespace |= {"PRETRAINING_STEPS": 30, "PROJECTED_STEPS": 8}
    sizes, *blocks = find_code_blocks("python", PAGES[TUTORIAL])
    assert re.findall(r"(\w+) =", sizes) == list(namespace)
    exec("\n".join(blocks), namespace)

    initial_energy = namespace["pretraining_log"]["Energy"]["Mean"][0].real
    assert namespace["energy"] < (initial_energy + namespace["exact_energy"]) / 2
    assert namespace["resumed_log"]["Energy"].iters.tolist() == [4, 5, 6, 7]
    assert all(log["SR"]["converged"].values.all() for log, _ in namespace["stages"].values())
    expected_plots = re.findall(r"\((\w+\.png)\)", PAGES[TUTORIAL])
    assert sorted(path.name for path in tmp_path.glob("*.png")) == sorted(expected_plots)


def test_readme_links_resolve():
    """Sphinx checks the links of the other pages."""
    links = re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", PAGES["README.md"])
    assert links
    for path, anchor in links:
        headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text("utf-8"), re.MULTILINE)
        assert anchor in ["", *(x.lower().replace(" ", "-") for x in headings)], path


@pytest.mark.parametrize("name", otf.__all__)
def test_docstring_examples_run(name):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(getattr(otf, name), globs={}):
        assert runner.run(test).failed == 0


def find_error_messages():
    """Yield the message of every `raise` in the package, with … for each interpolated value."""
    for path in (ROOT / "netket_otf_sr").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
                (text,) = node.exc.args or [ast.Constant(node.exc.func.attr)]
                parts = text.values if isinstance(text, ast.JoinedStr) else [text]
                yield "".join(x.value if isinstance(x, ast.Constant) else "…" for x in parts)


def test_every_error_has_a_remedy():
    first_column = re.findall(r"^\| (.*?) \|", PAGES["errors.md"], re.MULTILINE)
    quotes = [x.strip("… ") for x in re.findall("`(.*?)`", " ".join(first_column))]
    raised = list(find_error_messages())
    assert len(raised) > 40
    assert [text for text in raised if not any(quote in text for quote in quotes)] == []


def test_every_public_name_is_in_the_reference():
    assert set(re.findall(r":: netket_otf_sr\.(\w+)$", PAGES["api.md"], re.M)) == set(otf.__all__)
