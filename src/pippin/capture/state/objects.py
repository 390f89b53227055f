"""All that a model keeps between calls: its names for things, and what a call has changed."""

import functools
import itertools
import logging
import pickle
import random
from collections import Counter
from collections.abc import Callable, Mapping
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from pippin.capture.state.places import ByValue, Change, Place, ScriptAttributes, place_for
from pippin.capture.trace.internals import is_traceable_wrapper_subclass, script_module_parts

# Beyond these limits lie data sets and trainers, and not a model's state.
_DEEPEST = 5
_LONGEST = 4096
_INERT = (str, bytes, int, float, type(None), ModuleType, logging.Logger, fx.Graph)
_REGISTERS = ("_parameters", "_buffers")
_BOOKKEEPING = vars(nn.Module()).keys()
GENERATORS: dict[str, Callable[[], Any]] = {
    "random": random.getstate,
    "numpy.random": lambda: pickle.dumps(np.random.get_state(legacy=False)),
}


class ObjectSnapshot:
    """The Python objects and tensors that a model can reach, as they were before a call."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        """`roots` are modules or functions, each by the prefix of its names."""
        self.roots = roots
        self.modules: dict[nn.Module, str] = {}
        self.tensors: dict[Tensor, str] = {}
        self.counts: Counter[Tensor] = Counter()
        """In how many places each tensor is kept."""
        self._places: list[Place] = list(itertools.starmap(ByValue, GENERATORS.items()))
        self._seen: set[int] = set()
        self._scripts: set[int] = set()
        for prefix, root in roots.items():
            self._visit(root, prefix, 0)

    def changes(self) -> list[Change]:
        return [change for place in self._places for change in place.changes()]

    def restore(self) -> None:
        for place in self._places:
            place.restore()

    def _visit(self, item: Any, path: str, depth: int) -> None:
        if isinstance(item, _INERT) or id(item) in self._seen or depth > _DEEPEST:
            return
        if isinstance(item, Tensor):
            self.tensors.setdefault(item, path)
            self.counts[item] += 1
            if is_traceable_wrapper_subclass(item):
                for part in item.__tensor_flatten__()[0]:
                    self._visit(getattr(item, part), path, depth)
        elif isinstance(item, nn.Module):
            self._visit_module(item, path)
        elif isinstance(item, torch.ScriptMethod):
            self._visit_script(item.owner, path)
        elif isinstance(item, MethodType | staticmethod | classmethod):
            self._visit((getattr(item, "__self__", None), item.__func__), path, depth)
        elif isinstance(item, functools.partial):
            self._visit((item.func, *item.args, *item.keywords.values()), path, depth)
        elif isinstance(item, tuple):
            for index, child in enumerate(item[:_LONGEST]):
                is_named = path and isinstance(child, Tensor | tuple)
                self._visit(child, f"{path}.{index}" if is_named else path, depth)
        elif place := place_for(item, path):
            self._seen.add(id(item))
            self._places.append(place)
            self._visit_all(place, place.before, depth + 1)
            self._visit(type(item), "", depth)

    def _visit_module(self, root: nn.Module, prefix: str) -> None:
        """Records a module tree. Registered names win over any others for the same tensors."""
        found = [(p, m) for p, m in root.named_modules(prefix=prefix) if id(m) not in self._seen]
        self._seen.update(id(module) for _, module in found)
        for path, module in found:
            self.modules[module] = path
            if isinstance(module, torch.jit.ScriptModule):
                self._visit_script(module._c, path)
            for register in _REGISTERS:
                if isinstance(held := getattr(module, register), dict):
                    self._places.append(place := Place(held, path))
                    self._visit_all(place, place.before, 0)
        for path, module in found:
            if isinstance(module, torch.jit.ScriptModule):
                continue
            self._places.append(place := Place(vars(module), path))
            own = {key: item for key, item in vars(module).items() if key not in _BOOKKEEPING}
            self._visit_all(place, own, 1)
            for parts in (module._modules, module._forward_hooks, module._forward_pre_hooks):
                if isinstance(parts, dict):
                    self._places.append(place := Place(parts, path))
                    self._visit_all(place, place.before, 1)
        for kind in dict.fromkeys(kind for _, module in found for kind in type(module).__mro__):
            self._visit(kind, "", 0)

    def _visit_script(self, module: Any, path: str) -> None:
        if hash(module) not in self._scripts:
            self._scripts.add(hash(module))
            self._places.append(place := ScriptAttributes(module, path))
            self._visit_all(place, place.before, 0)
            for name, child in script_module_parts(module)["named_children"]:
                self._visit_script(child, place.path_of(name))

    def _visit_all(self, place: Place, items: Mapping[Any, Any], depth: int) -> None:
        if len(items) <= _LONGEST:
            for key, item in items.items():
                if not isinstance(item, _INERT):
                    self._visit(item, place.path_of(key), depth)
