"""All that a model keeps between calls: its names for things, and what a call has changed."""

import functools
import inspect
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from pippin.capture.origins import Author, author_of

# Beyond these limits lie data sets and trainers, and not a model's state.
_DEEPEST = 5
_LONGEST = 4096
_INERT = (str, bytes, int, float, type(None), type, ModuleType, logging.Logger, fx.Graph)
_REGISTERS = ("_parameters", "_buffers")
_BOOKKEEPING = vars(nn.Module()).keys()
_MISSING: Any = object()


class Change(NamedTuple):
    path: str
    old: Any
    new: Any
    place: "_Place"
    key: Any

    def undo(self) -> None:
        self.place.put(self.key, self.old)


class Holdings:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        """`roots` are modules or functions, each by the prefix of its names."""
        self.modules: dict[nn.Module, str] = {}
        self.tensors: dict[Tensor, str] = {}
        self._places: list[_Place] = []
        self._seen: set[int] = set()
        for prefix, root in roots.items():
            self._visit(root, prefix, 0)

    def changes(self) -> list[Change]:
        return [change for place in self._places for change in place.changes()]

    def restore(self) -> None:
        for place in self._places:
            place.restore()

    def count(self, tensor: Tensor) -> int:
        """In how many places it is kept."""
        return sum(item is tensor for place in self._places for item in place.before.values())

    def _visit(self, item: Any, path: str, depth: int) -> None:
        if isinstance(item, _INERT) or id(item) in self._seen or depth > _DEEPEST:
            return
        if isinstance(item, Tensor):
            self.tensors.setdefault(item, path)
            if is_traceable_wrapper_subclass(item):
                for part in item.__tensor_flatten__()[0]:
                    self._visit(getattr(item, part), path, depth)
        elif isinstance(item, nn.Module):
            self._visit_module(item, path)
        elif isinstance(item, MethodType):
            self._visit((item.__self__, item.__func__), path, depth)
        elif isinstance(item, functools.partial):
            self._visit((item.func, *item.args, *item.keywords.values()), path, depth)
        elif isinstance(item, tuple):
            for child in item[:_LONGEST]:
                self._visit(child, path, depth)
        elif place := _place_for(item, path):
            self._seen.add(id(item))
            self._places.append(place)
            self._visit_all(place, place.before, depth + 1)

    def _visit_module(self, root: nn.Module, prefix: str) -> None:
        """Registered names come first, whatever else refers to the same tensors."""
        found = [(p, m) for p, m in root.named_modules(prefix=prefix) if id(m) not in self._seen]
        self._seen.update(id(module) for _, module in found)
        for path, module in found:
            self.modules[module] = path
            for register in _REGISTERS:
                if isinstance(held := getattr(module, register), dict):
                    self._places.append(place := _Place(held, path))
                    self._visit_all(place, place.before, 0)
        for path, module in found:
            self._places.append(place := _Place(vars(module), path))
            own = {key: item for key, item in vars(module).items() if key not in _BOOKKEEPING}
            self._visit_all(place, own, 1)
            self._visit(inspect.getattr_static(type(module), "forward"), "", 1)
            for hooks in (module._modules, module._forward_hooks, module._forward_pre_hooks):
                if isinstance(hooks, dict):
                    self._places.append(_Place(hooks, path))

    def _visit_all(self, place: "_Place", items: Mapping[Any, Any], depth: int) -> None:
        if len(items) <= _LONGEST:
            for key, item in items.items():
                if not isinstance(item, _INERT):
                    self._visit(item, place.path_of(key), depth)


class _Place:
    """A dict, and what it held when it was found."""

    def __init__(self, container: Any, path: str) -> None:
        self.container = container
        self.path = path
        self.before = self.read()

    def read(self) -> dict[Any, Any]:
        return dict(self.container)

    def put(self, key: Any, item: Any) -> None:
        if item is _MISSING:
            del self.container[key]
        else:
            self.container[key] = item

    def path_of(self, key: Any) -> str:
        return f"{self.path}.{key}" if self.path else str(key)

    def changes(self) -> Iterator[Change]:
        now = self.read()
        for key in self.before | now:
            old, new = self.before.get(key, _MISSING), now.get(key, _MISSING)
            if old is not new:
                yield Change(self.path_of(key), old, new, self, key)

    def restore(self) -> None:
        for change in list(self.changes()):
            change.undo()


class _Sequence(_Place):
    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.container))

    def restore(self) -> None:
        if any(self.changes()):
            self.container.clear()
            self.container.extend(self.before.values())


class _Variables(_Place):
    """The globals and enclosing variables that a function names."""

    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._names = code.co_names
        super().__init__(function.__globals__, "")

    def read(self) -> dict[Any, Any]:
        found = {name: self.container[name] for name in self._names if name in self.container}
        for name, cell in self._cells.items():
            with suppress(ValueError):  # Not assigned yet.
                found[name] = cell.cell_contents
        return found

    def put(self, key: Any, item: Any) -> None:
        if key not in self._cells:
            super().put(key, item)
        elif item is _MISSING:
            del self._cells[key].cell_contents
        else:
            self._cells[key].cell_contents = item


def _place_for(item: Any, path: str) -> _Place | None:
    if isinstance(item, dict):
        return _Place(item, path)
    if isinstance(item, list | deque):
        return _Sequence(item, path)
    if isinstance(item, FunctionType):
        return _Variables(item) if author_of(item.__code__.co_filename) is Author.USER else None
    is_framework = type(item).__module__.partition(".")[0] in ("torch", "threading")
    attributes = None if is_framework else getattr(item, "__dict__", None)
    return _Place(attributes, path) if isinstance(attributes, dict) else None
