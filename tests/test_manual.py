"""The notebooks and every Python example of the manual run, and the manual's links lead somewhere."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def find_python_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_plots(path, tmp_path, monkeypatch):
    monkeypatch.setenv("IFSGEN_SMALL", "1")
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=None, startup_timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.usefixtures("registries")
@pytest.mark.parametrize("page", [page for page in PAGES if find_python_examples(page)], ids=lambda page: page.stem)
def test_python_examples_run(page, tmp_path, monkeypatch):
    """The examples of a page share one namespace, and assert their own results."""
    monkeypatch.chdir(tmp_path)
    examples = find_python_examples(page)
    assert any("assert " in example for example in examples)
    namespace = {"__name__": "__main__"}
    for example in examples:
        exec(compile(example, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")):
        target_path = page.parent / target if target else page
        assert target_path.exists()
        if anchor:
            assert anchor in find_anchors(target_path), f"{target}#{anchor}"
