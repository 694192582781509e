"""Imports point down the table of layers."""

import ast
import importlib.util
from pathlib import Path

import pytest

import optim_transforms

LAYERS = ["_xla", "_core", "_numerics", "_schedules", "_routing", "_engine", "_blocks"]
LAYERS += [
    "_optimizers",
    "_inspect",
    "_wrappers",
    "_transfer",
    "_compare",
    "_scale_up",
    "pytorch",
    "public",
    "demo",
]
HEIGHT = {layer: height for height, layer in enumerate(LAYERS)}
PACKAGE = Path(optim_transforms.__file__).parent


def imported_layers(source, package):
    """The layer of every import in `source`. A name from the top of the package is "public"."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            names = [str(arg.value) for arg in node.args[:1] if isinstance(arg, ast.Constant)]
        for top, layer, *_ in ([*name.split("."), ""] for name in names):
            if top == "optim_transforms":
                yield layer if layer in HEIGHT else "public"


@pytest.mark.parametrize(
    ("source", "layer"),
    [
        ("from optim_transforms._inspect.explain import explain", "_inspect"),
        ("from optim_transforms import _inspect", "_inspect"),
        ("import optim_transforms._inspect.explain as e", "_inspect"),
        ("from .._inspect import explain", "_inspect"),
        ("def f():\n    from .. import _inspect", "_inspect"),
        ("importlib.import_module('optim_transforms._inspect')", "_inspect"),
        ("import optim_transforms as ot", "public"),
        ("from optim_transforms import adam", "public"),
    ],
)
def test_every_form_of_import_is_seen(source, layer):
    assert list(imported_layers(source, "optim_transforms._core")) == [layer]


def test_imports_point_down():
    for path in PACKAGE.glob("*/**/*.py"):
        parts = path.relative_to(PACKAGE.parent).parts
        for layer in imported_layers(path.read_text(encoding="utf-8"), ".".join(parts[:-1])):
            assert HEIGHT[layer] <= HEIGHT[parts[1]], f"{path} imports {layer}"


def test_numerics_know_no_trees_and_no_meshes():
    for path in PACKAGE.glob("_numerics/*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        assert used.isdisjoint({"tree", "tree_util", "sharding", "shard_map"}), path


def test_the_tests_mirror_the_layers():
    for folder in (path.parent.relative_to(PACKAGE) for path in PACKAGE.glob("*/**/__init__.py")):
        assert list(Path(__file__).parent.glob(f"{folder.as_posix().lstrip('_')}/test_*.py")), (
            folder
        )
