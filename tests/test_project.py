import ast
import inspect
import re
from pathlib import Path

import nbclient
import nbformat
import pytest

import bvjax as bv

ROOT = Path(__file__).parent.parent
LAYERS = ["_host", "_base", "_kernels", "_families", "_core", "_engine", "_solvers", "_sources"]
LAYERS += ["_learners", "_results", "_verbs", "_tuning", "_plots", "_report", "_cli"]
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    for path in (ROOT / "bvjax" / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("bvjax"):
                other = node.module.split(".")[1]
                assert LAYERS.index(other) <= LAYERS.index(layer), (path, node.module)


def test_only_kernels_and_the_engine_know_the_back_end():
    knows = re.compile(r"is_cpu|\bplatform\(|default_backend")
    paths = (path for path in ROOT.glob("bvjax/**/*.py") if knows.search(path.read_text("utf-8")))
    assert {path.parent.name for path in paths} == {"_kernels", "_engine"}


def test_the_docs_use_only_public_names():
    for path in [*PAGES, *ROOT.glob("notebooks/*.ipynb")]:
        assert not re.search(r"(import|from) bvjax\._", path.read_text("utf-8")), path


@pytest.mark.thorough
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, capsys, float32, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), {})
    printed = capsys.readouterr().out
    assert printed
    assert "nan" not in printed


@pytest.mark.thorough
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_run(path, monkeypatch, tmp_path):
    def pictures():
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
        return sum("image/png" in output.get("data", {}) for output in outputs)

    monkeypatch.delenv("BVJAX_DATA", raising=False)
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, 4)
    stored = pictures()
    nbclient.execute(notebook, cwd=tmp_path)
    assert pictures() == stored > 0
    assert not any(
        o.get("name") == "stderr" and "Warning" in o.text
        for c in notebook.cells
        for o in c.get("outputs", [])
    )


def test_every_public_signature_can_be_read():
    """Annotations that name an optional package must not be evaluated."""
    public = [getattr(own, name) for own in (bv, bv.plot) for name in own.__all__]
    methods = [own for each in public for _, own in inspect.getmembers(each, inspect.isfunction)]
    assert all(inspect.signature(own) for own in filter(callable, public + methods))
