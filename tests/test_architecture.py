"""Imports point one way, and importing is quiet."""

import ast
import graphlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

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
    ["generation", "charts"],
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


def test_importing_prints_nothing_and_leaves_out_the_slow_libraries():
    code = (
        "import pippin, sys; [getattr(pippin, name) for name in dir(pippin)];"
        " assert not {'coremltools', 'scipy', 'transformers'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.mark.sweep
def test_converting_leaves_coremltools_for_the_user_to_import_whole(tmp_path):
    code = """
import sys, torch, pippin
pippin.convert(torch.nn.Linear(4, 4).eval(), (torch.ones(1, 4),), path="a.mlpackage")
assert not {"coremltools", "scipy", "sklearn", "transformers"} & set(sys.modules)
import coremltools
from coremltools.converters.mil import Builder
assert coremltools._deps._HAS_TORCH and coremltools.optimize.torch
coremltools.models.MLModel("a.mlpackage", skip_model_load=True)
program = Builder.program([Builder.TensorSpec((2,))])(lambda x: Builder.relu(x=x))
pippin.convert(program, path="b.mlpackage")
"""
    environment = os.environ | {"PIPPIN_BACKEND": "portable"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


def test_op_definitions_load_without_coremltools_or_any_framework():
    code = "import sys, pippin.package.inference; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"coremltools", "scipy", "torch"} & set(done.stdout.split())
