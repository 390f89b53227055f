"""The places where Python keeps things between calls. Each can tell what changed, and undo it."""

import dis
import functools
import itertools
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from numbers import Number
from types import CodeType, FunctionType, GeneratorType
from typing import Any, NamedTuple

import numpy as np
import torch

from pippin.capture import nesting
from pippin.capture.origins import Provenance, provenance_of
from pippin.capture.trace.internals import script_module_parts

_MISSING: Any = object()
_LARGEST_ARRAY = 1 << 20


class Change(NamedTuple):
    path: str
    old: Any
    new: Any
    place: "Place"
    key: Any

    def is_addition(self) -> bool:
        return self.old is _MISSING

    def outline(self) -> Any:
        return outline(self.new)

    def undo(self) -> None:
        self.place.put(self.key, self.old)


class Place:
    """A dict, and what it held when it was found."""

    def __init__(self, container: Any, path: str) -> None:
        self.container = container
        self.path = path
        self.before = self.read()

    def read(self) -> dict[Any, Any]:
        return dict(_built_in(self.container).items(self.container))

    def put(self, key: Any, item: Any) -> None:
        if item is _MISSING:
            _built_in(self.container).__delitem__(self.container, key)
        else:
            _built_in(self.container).__setitem__(self.container, key, item)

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


class Items(Place):
    """A list or a deque."""

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(_built_in(self.container).__iter__(self.container)))

    def restore(self) -> None:
        if any(self.changes()):
            _built_in(self.container).clear(self.container)
            _built_in(self.container).extend(self.container, self.before.values())


class _Attributes(Place):
    """Attributes that are in no plain dict: a class's own, or an object's slots."""

    def read(self) -> dict[Any, Any]:
        owner = self.container
        if isinstance(owner, type):
            # Python and `copy` fill in some of their own special names when first asked.
            found = vars(owner).items()
            return {name: item for name, item in found if name[:2] != "__" or callable(item)}
        return {name: getattr(owner, name) for name in owner.__slots__ if hasattr(owner, name)}

    def put(self, key: Any, item: Any) -> None:
        if item is _MISSING:
            delattr(self.container, key)
        else:
            setattr(self.container, key, item)


class ScriptAttributes(Place):
    """Those of a TorchScript module, which gives out a new object for a value at each read."""

    def read(self) -> dict[Any, Any]:
        before = getattr(self, "before", {})
        now = dict(script_module_parts(self.container)["named_attributes"])
        return {
            name: before[name] if name in before and _is_same(before[name], item) else item
            for name, item in now.items()
            if not isinstance(item, torch.ScriptObject)
        }

    def put(self, key: Any, item: Any) -> None:
        self.container.setattr(key, item)


def _is_same(old: Any, new: Any) -> bool:
    tensors = ([id(x) for x in nesting.leaves(item) if torch.is_tensor(x)] for item in (old, new))
    return next(tensors) == next(tensors) and outline(old) == outline(new)


class _Variables(Place):
    """The globals and enclosing variables that a function names."""

    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._names = _global_names(code)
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


class ByValue(Place):
    """Something whose contents are compared by value, all at once."""

    def __init__(
        self, path: str, value: Callable[[], Any], reset: Callable[[Any], Any] = lambda _: None
    ) -> None:
        super().__init__({}, path)
        self._value, self._reset, self._first = value, reset, value()

    def changes(self) -> Iterator[Change]:
        if (now := self._value()) != self._first:
            yield Change(self.path, self._first, now, self, None)

    def put(self, key: Any, item: Any) -> None:
        self._reset(item)


def outline(item: Any) -> Any:
    """A form of an object that can be compared between calls, with no tensor or size tested."""
    if isinstance(item, torch.Tensor):
        return torch.Tensor, str(tuple(item.shape))
    if isinstance(item, set | frozenset | deque):
        item = list(item)
    if (held := nesting.children(item)) is not None:
        return [outline(child) for child in held.values()]
    is_plain = isinstance(item, Number | str | bytes | Enum | np.generic | torch.SymInt)
    return repr(item) if is_plain else type(item)


class Memo(ByValue):
    """A function under `functools.cache`. It must forget a trace's tensors, which have no data."""

    def __init__(self, function: Any, path: str) -> None:
        super().__init__(
            path, lambda: function.cache_info().misses, lambda _: function.cache_clear()
        )


def _built_in(container: Any) -> Any:
    """The type whose methods reach what is stored. A subclass may make up items as it is read."""
    return next(kind for kind in (OrderedDict, dict, list, deque) if isinstance(container, kind))


def place_for(item: Any, path: str) -> Place | None:
    if isinstance(item, dict):
        return Place(item, path)
    if isinstance(item, list | deque):
        return Items(item, path)
    if isinstance(item, set):
        return ByValue(path, item.copy, lambda old: item.symmetric_difference_update(item ^ old))
    if isinstance(item, np.ndarray):
        return _array_place(item, path)
    if isinstance(item, itertools.count):
        return ByValue(path, item.__repr__)
    if isinstance(item, GeneratorType):
        return ByValue(path, lambda: _progress(item))
    if isinstance(item, Iterator) and hasattr(item, "__length_hint__"):
        return ByValue(path, item.__length_hint__)
    if isinstance(item, functools._lru_cache_wrapper):
        return Memo(item, path)
    if isinstance(item, FunctionType):
        return (
            _Variables(item)
            if provenance_of(item.__code__.co_filename) is Provenance.USER
            else None
        )
    if isinstance(item, type):
        return _Attributes(item, item.__name__) if _is_users(item) else None
    if type(item).__module__.partition(".")[0] in ("torch", "threading"):
        return None
    if isinstance(attributes := getattr(item, "__dict__", None), dict):
        return Place(attributes, path)
    has_slots = hasattr(item, "__slots__") and _is_users(type(item))
    return _Attributes(item, path) if has_slots else None


def _progress(generator: GeneratorType) -> Any:
    frame = generator.gi_frame
    return frame and (frame.f_lasti, list(map(id, frame.f_locals.values())))


def _array_place(array: np.ndarray, path: str) -> Place | None:
    def reset(old: bytes) -> None:
        array[...] = np.frombuffer(old, array.dtype).reshape(array.shape)

    may_be_state = array.flags.writeable and array.nbytes <= _LARGEST_ARRAY
    return (
        ByValue(path, array.tobytes, reset) if may_be_state and not array.dtype.hasobject else None
    )


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return (
        provenance_of(file) is Provenance.USER
        if file
        else kind.__module__ not in sys.stdlib_module_names
    )


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return (*own, *itertools.chain(*map(_global_names, inner)))
