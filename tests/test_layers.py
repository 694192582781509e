"""Imports point down the table of layers, and form no circle."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import optim_transforms

TOP = "optim_transforms"
# From the lowest to the highest. "public" is the top of the package.
LAYERS = [
    "_xla",
    "_core",
    "_numerics",
    "_schedules",
    "_routing",
    "_engine",
    "_blocks",
    "_optimizers",
    "_inspect",
    "_wrappers",
    "_transfer",
    "_compare",
    "_scale_up",
    "pytorch",
    "public",
    "demo",
    "__main__",
]
PACKAGE = Path(optim_transforms.__file__).parent


def module_at(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


FILES = {module_at(path): path for path in PACKAGE.rglob("*.py")}


def height(module):
    layer = "public" if module == TOP else module.split(".")[1]
    return LAYERS.index(layer)


def imported_names(source, package):
    """The full name of all that `source` imports, also inside functions and only for types."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            as_written = "." * node.level + (node.module or "")
            module = importlib.util.resolve_name(as_written, package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield ast.literal_eval(node.args[0])


def imported_modules(source, package):
    """Those of our modules that `source` imports, or imports a name from."""
    modules = set()
    for name in imported_names(source, package):
        parent, _, _ = name.rpartition(".")
        if name in FILES:
            modules.add(name)
        elif parent in FILES:
            modules.add(parent)
    return modules


@pytest.fixture(scope="module")
def imports():
    """For each of our modules, those that it imports."""
    graph = {}
    for module, path in FILES.items():
        package = module_at(path.with_name("__init__.py"))
        graph[module] = imported_modules(path.read_text(encoding="utf-8"), package)
    return graph


@pytest.mark.parametrize(
    ("source", "module"),
    [
        ("from optim_transforms._core.states import Role", "optim_transforms._core.states"),
        ("from optim_transforms._core import states", "optim_transforms._core.states"),
        ("import optim_transforms._core.states as s", "optim_transforms._core.states"),
        ("from .._core import states", "optim_transforms._core.states"),
        ("def f():\n    from .. import _xla", "optim_transforms._xla"),
        ("importlib.import_module('optim_transforms._xla')", "optim_transforms._xla"),
        ("import optim_transforms as ot", "optim_transforms"),
        ("from optim_transforms import adam", "optim_transforms"),
    ],
)
def test_every_form_of_import_is_seen(source, module):
    assert imported_modules(source, "optim_transforms._engine") == {module}


def test_imports_point_down(imports):
    for module, imported in imports.items():
        higher = [other for other in imported if height(other) > height(module)]
        assert not higher, f"{module} imports {higher}"


def test_there_is_no_circle_of_imports(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        _, circle = error.args
        pytest.fail(" imports ".join(reversed(circle)), pytrace=False)
