"""Each folder imports only from those before it, and `import nonlin` stays light."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "nonlin"

LAYERS = [
    "internals",
    "extras",
    "display",
    "measure",
    "formula",
    "kernels",
    "ops",
    "activations",
    "nn",
    "workloads",
    "models",
    "loading",
    "trial",
    "health",
    "atlas",
    "studies",
    "bench",
    "cli",
]
# The package's own __init__ gathers the public names of everything up to here.
LAST_PUBLIC_LAYER = "studies"


def imported_names(source, package):
    """The dotted names that any statement imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def rank(name):
    layer = [*name.split("."), None][1]
    return LAYERS.index(layer) if layer in LAYERS else LAYERS.index(LAST_PUBLIC_LAYER) + 0.5


def upward_imports(source, package):
    ours = [name for name in imported_names(source, package) if name.split(".")[0] == "nonlin"]
    return [name for name in ours if rank(name) > rank(package)]


def test_every_folder_is_a_layer():
    folders = {file.relative_to(PACKAGE).parts[0] for file in PACKAGE.glob("*/**/*.py")}
    assert folders <= set(LAYERS)


def test_no_file_imports_from_a_later_layer():
    faults = {}
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__main__.py"}:
        package = ".".join(file.relative_to(PACKAGE.parent).parent.parts)
        if names := upward_imports(file.read_text(encoding="utf-8"), package):
            faults[str(file.relative_to(PACKAGE))] = names
    assert not faults


def test_no_files_import_each_other_in_a_cycle():
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file
        for file in PACKAGE.rglob("*.py")
    }
    graph = {}
    for module, file in files.items():
        names = imported_names(file.read_text(encoding="utf-8"), module.rpartition(".")[0])
        graph[module] = {each for name in names for each in (name, name.rpartition(".")[0])}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) > len(files)


@pytest.mark.parametrize(
    "source",
    [
        "import nonlin.ops",
        "from nonlin import nn",
        "from nonlin import gelu",
        "import nonlin",
        "from ..ops import pointwise",
        "def late():\n    from nonlin.models.accelerate import accelerate",
    ],
)
def test_the_check_sees_every_kind_of_import(source):
    assert upward_imports(source, "nonlin.kernels")


def test_importing_nonlin_loads_nothing_heavy():
    script = (
        "import sys, torch; before = set(sys.modules); "
        "import nonlin; print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {"llvmlite", "rich", "scipy", "sympy", "torch._dynamo", "transformers", "typer"}
    assert "nonlin" in loaded
    assert not heavy & set(loaded)
