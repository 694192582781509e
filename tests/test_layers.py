"""Imports point down the table of layers."""

import ast
import importlib.util
from pathlib import Path

import pytest

import optim_transforms

LAYERS = ["_core", "_numerics", "_routing", "_engine", "_blocks", "_optimizers"]
HEIGHT = {layer: height for height, layer in enumerate(LAYERS)}
HEIGHT |= {"_wrappers": 6, "_tools": 6, "pytorch": 7, "public": 8, "demo": 9}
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
        ("from optim_transforms._tools.explain import explain", "_tools"),
        ("from optim_transforms import _tools", "_tools"),
        ("import optim_transforms._tools.explain as e", "_tools"),
        ("from .._tools import explain", "_tools"),
        ("def f():\n    from .. import _tools", "_tools"),
        ("importlib.import_module('optim_transforms._tools')", "_tools"),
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
    for layer in HEIGHT.keys() - {"public"}:
        assert list(Path(__file__).parent.glob(f"{layer.lstrip('_')}/test_*.py")), layer
