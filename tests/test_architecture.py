"""Imports point one way, and importing is quiet."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pippin

SOURCE = Path(pippin.__file__).parent
# A folder may import those in later rows. The runtime and the checker come after the compiler,
# so that they judge it independently.
LAYERS = [
    ["__main__"],
    ["cli", "exporter"],
    ["conversion"],
    ["executorch"],
    ["layouts", "partition", "compression"],
    ["verification"],
    ["lowering"],
    ["recipes"],
    ["graph"],
    ["capture"],
    ["sources"],
    ["generation"],
    ["runtime", "checker"],
    ["package"],
    ["apple", "isolation", "options"],
    ["errors", "garbage", "progress", "quiet"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imported_folders(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == "pippin":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("pippin."):
            yield node.module.split(".")[1]


def test_imports_point_one_way():
    wrong = []
    for file in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}:
        own = file.relative_to(SOURCE).parts[0].removesuffix(".py")
        others = set(imported_folders(file)) - {own}
        wrong += [f"{file}: {other}" for other in others if DEPTH[other] <= DEPTH[own]]
    assert wrong == []


def imported_names(file):
    """Dotted, whether at the top, in a function or only for type checking."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_no_modules_import_each_other_in_a_circle():
    modules = {
        ".".join(file.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): file
        for file in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}
    }
    imports = {
        module: {
            name if name in modules else name.rpartition(".")[0] for name in imported_names(file)
        }
        for module, file in modules.items()
    }
    assert set(graphlib.TopologicalSorter(imports).static_order()) >= modules.keys()


def test_private_names_of_pytorch_are_imported_in_one_place():
    """Those that come before `capture` keep their few, so that they load without the tracer."""
    private = re.compile(r"torch(\.\w+)*\.(_[a-zA-Z]|experimental)")
    wrong = [
        f"{file}: {name}"
        for file in set(SOURCE.rglob("*.py")) - {SOURCE / "capture" / "trace" / "internals.py"}
        if DEPTH.get(file.relative_to(SOURCE).parts[0], 0) <= DEPTH["capture"]
        for name in imported_names(file)
        if private.match(name)
    ]
    assert wrong == []


def test_importing_prints_nothing():
    code = "import pippin; [getattr(pippin, name) for name in dir(pippin)]"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
