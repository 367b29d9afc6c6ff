"""The import graph has layers and no cycles. Imports inside functions and under TYPE_CHECKING count too."""

import ast
from graphlib import TopologicalSorter

import pytest

from tests.conftest import ROOT

# A package may import only those before it. docs/architectures.md describes each.
LAYERS = [
    "errors",
    "config",
    "runtime",
    "transport",
    "neighbors",
    "masks",
    "systems",
    "constructor",
    "inverse",
    "data",
    "latent",
    "training",
    "architectures",
    "sampling",
    "evaluation",
    "report",
    "modalities",
    "api",
    "cli",
]


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def import_graph():
    """Return the ifsgen modules that each one imports. The top-level package only re-exports, and is left out."""
    paths = {get_module_name(path): path for path in ROOT.glob("ifsgen/**/*.py")}
    del paths["ifsgen"]
    graph = {}
    for module, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                imported.update(name if name in paths else node.module for name in submodules)
        graph[module] = imported & paths.keys()
    return graph


def test_packages_import_only_lower_layers(import_graph):
    def get_layer_index(module):
        return LAYERS.index(module.split(".")[1])

    upward_imports = [
        (module, imported)
        for module, imports in import_graph.items()
        for imported in imports
        if get_layer_index(imported) > get_layer_index(module)
    ]
    assert upward_imports == []


def test_modules_have_no_import_cycle(import_graph):
    import_order = list(TopologicalSorter(import_graph).static_order())  # raises CycleError, which names the cycle
    assert sorted(import_order) == sorted(import_graph)
