"""The docstrings' examples, the manual's snippets and the example script all run."""

import doctest
import importlib
import inspect
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from helpers import run_python
from matplotlib import pyplot

import torchgd

ROOT = Path(__file__).parent.parent
DOCUMENTED = [name for name in torchgd.__all__ if ">>>" in getattr(torchgd, name).__doc__]
PAGES = [
    page
    for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_examples(name):
    cls = getattr(torchgd, name)
    test = doctest.DocTestParser().get_doctest(
        inspect.getdoc(cls), {"torch": torch, name: cls}, name, None, 0
    )
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    script = tmp_path / "snippets.py"  # a kernel's cache needs its rule's file
    script.write_text("".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "snippets", raising=False)
    assert importlib.import_module("snippets").torchgd is torchgd


def test_the_api_page_lists_every_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in torchgd.__all__ if f"`{name}`" not in page] == []


def test_the_example_trains_as_torch_does():
    output = run_python(ROOT / "examples" / "train.py")
    rows = [line.split() for line in output.splitlines() if line.endswith("×")]
    assert len(rows) == 12
    for _, loss, torch_loss, *_ in rows:
        assert float(loss) < 0.26  # from 0.5 and 2.3
        assert float(loss) == pytest.approx(float(torch_loss), abs=1e-3)


PICTURES = sorted(set(ROOT.glob("examples/pictures/*.py")) - set(ROOT.glob("*/*/saving.py")))


@pytest.mark.parametrize("script", PICTURES, ids=lambda script: script.stem)
def test_each_example_draws_its_picture(script, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [script.name, str(tmp_path)])
    runpy.run_path(script)
    pyplot.close("all")
    assert pyplot.imread(tmp_path / f"{script.stem}.png").std() > 0.05
