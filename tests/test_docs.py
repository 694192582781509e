"""Runs every example in the README, the manual and the docstrings."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.catalog import EXPORTS
from tests.helpers import FULL, rows_of

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROOT = Path(__file__).parents[1]
NAMES = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "ot": ot}
PAGES = {
    page.name: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
WITH_EXAMPLES = {name: name for name in sorted(PAGES) if "```python" in PAGES[name]}


@pytest.mark.parametrize("page", rows_of(WITH_EXAMPLES, "README.md", "index.md"))
def test_the_examples_of_a_page_run_in_order(page, request, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL):
        if "import torch" in example:
            importlib.import_module("tests.live_torch")
        exec(compile(example, page, "exec"), names)
    printed = capsys.readouterr().out
    for table in re.findall(r"```text\n(parameter .*?)```", PAGES[page], re.DOTALL):
        assert table in printed


@FULL
@pytest.mark.parametrize(
    "name", sorted(EXPORTS.keys() - {"Comparison", "Fit", "Explanation", "OptimizerState"})
)
def test_each_docstring_has_an_example_that_holds(name):
    docstring = EXPORTS[name].__doc__
    example = doctest.DocTestParser().get_doctest(docstring, dict(NAMES), name, None, 0)
    results = doctest.DocTestRunner(verbose=False).run(example)
    assert results.attempted
    assert not results.failed


def test_the_api_page_lists_every_export():
    table = "".join(re.findall(r"^\|.*", PAGES["api.md"], re.MULTILINE))
    assert sorted(re.findall(r"`(.*?)`", table)) == sorted(EXPORTS)


@pytest.mark.parametrize("name", [n for n, x in EXPORTS.items() if inspect.isfunction(x)])
def test_each_function_lists_its_arguments(name):
    _, _, from_args_on = inspect.getdoc(EXPORTS[name]).partition("Args:\n")
    section, _, _ = from_args_on.partition("\n\n")
    listed = re.findall(r"^    \*?(\w+):", section, re.MULTILINE)
    assert sorted(listed) == sorted(inspect.signature(EXPORTS[name]).parameters)
