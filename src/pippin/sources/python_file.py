"""Builds a model by calling a function of the user's, named as `net.py:build`."""

import sys
import traceback
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from torch import nn

from pippin.errors import PippinError, summary


def python_source(source: str) -> tuple[Path, str] | None:
    """The file and the name in it, if the source is of that form. The name may be empty."""
    file, _, name = source.rpartition(":") if ".py:" in source else (source, "", "")
    path = Path(file).expanduser()
    return (path, name) if path.suffix == ".py" and not path.is_dir() else None


def build_from(path: Path, name: str) -> Any:
    """What the function or class gives when called with nothing, or the module of that name."""
    if not path.is_file():
        raise PippinError(f"{path} does not exist.")
    if not name:
        raise PippinError(f"Name the function of {path} that builds the model, as in {path}:build.")
    folder = top = path.resolve().parent
    while top != top.parent and (top.parent / "__init__.py").is_file():
        top = top.parent
    # The file can import its neighbours, its package and what is here. It sees none of our flags.
    before = sys.path, sys.argv
    sys.path, sys.argv = [str(folder), *sys.path, str(Path.cwd()), str(top.parent)], [str(path)]
    try:
        names = vars(_imported(path, ".".join(folder.relative_to(top.parent).parts)))
        if name not in names:
            own = [
                key for key, x in names.items() if getattr(x, "__module__", "") == names["__name__"]
            ]
            raise PippinError(f"{path} has no {name!r}. It defines {own}.")
        found = names[name]
        return found() if callable(found) and not isinstance(found, nn.Module) else found
    except PippinError:
        raise
    except (Exception, SystemExit) as error:  # The user's code may fail in any way.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [each.lineno for each in frames if Path(each.filename) == path.resolve()]
        where = f" at line {lines[-1]}" if lines else ""
        raise PippinError(f"{path}:{name} fails{where} ({summary(error)}).") from error
    finally:
        sys.path, sys.argv = before


def _imported(path: Path, package: str) -> Any:
    """Runs it afresh each time, under a name that hides no other module."""
    spec: Any = spec_from_file_location(f"{package}._pippin_{path.stem}", path.resolve())
    module = sys.modules[spec.name] = module_from_spec(spec)
    exec(compile(path.read_bytes(), spec.origin, "exec"), vars(module))
    return module
