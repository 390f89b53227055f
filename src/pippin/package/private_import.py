"""Imports single parts of coremltools, without the seconds that `import coremltools` takes.

Its packages import all their contents, and through them every installed framework. Here a second
copy is loaded under a private name, in which those packages start empty. `sys.modules` gains
nothing under coremltools' own name, so the user's import is whole, before or after.
"""

import ast
import builtins
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

_PUBLIC, _PRIVATE = "coremltools", "_pippin_coremltools"
_EMPTIED = {
    f"{_PRIVATE}.{name}"
    for name in ("converters", "converters.mil", "optimize", "optimize.coreml", "proto")
}


def coremltools_part(name: str) -> Any:
    """The private copy of the module `coremltools.<name>`."""
    return import_module(f"{_PRIVATE}.{name}")


def _import_privately(
    name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
) -> ModuleType:
    if not level and name.partition(".")[0] == _PUBLIC:
        name = _PRIVATE + name.removeprefix(_PUBLIC)
    return builtins.__import__(name, globals, locals, fromlist, level)


def _imports_contents(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module is None


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_privately}
        if self.name == _PRIVATE:
            # Its constants come first, then `from . import converters, ...`.
            tree = ast.parse(Path(self.path).read_bytes())
            tree.body = list(takewhile(lambda each: not _imports_contents(each), tree.body))
            exec(compile(tree, self.path, "exec"), vars(module))
        elif self.name not in _EMPTIED:
            super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != _PRIVATE:
            return None
        found = find_spec(_PUBLIC) if name == _PRIVATE else PathFinder.find_spec(name, path)
        if found is None or found.origin is None:
            return None
        return spec_from_file_location(name, found.origin, loader=_Loader(name, found.origin))


sys.meta_path.insert(0, _Finder)
