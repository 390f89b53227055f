"""The containers that arguments and results come in, whether or not PyTorch knows them."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from pippin.capture.trace.internals import pytree
from pippin.runtime.caches import cache_fields, is_cache


def children(item: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, field or position. None for anything else."""
    if isinstance(item, Tensor | nn.Module | type):
        return None
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, tuple | list):
        # PyTorch's own results, such as those of `topk`, name their fields only here.
        return dict(zip(getattr(item, "__match_args__", range(len(item))), item, strict=True))
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, SimpleNamespace):
        return dict(vars(item))
    if is_cache(item):
        return cache_fields(item)
    if type(item) in pytree.SUPPORTED_NODES:
        return dict(enumerate(_flatten_once(item)[0]))
    return None


def leaves(item: Any) -> list[Any]:
    held = children(item)
    return [item] if held is None else [leaf for child in held.values() for leaf in leaves(child)]


def map_leaves(function: Callable[[Any], Any], item: Any) -> Any:
    """A copy in containers of the same types."""
    held = children(item)
    if held is None:
        return function(item)
    return _rebuilt(item, {key: map_leaves(function, child) for key, child in held.items()})


def with_leaves(item: Any, new: Iterable[Any]) -> Any:
    remaining = iter(new)
    return map_leaves(lambda _: next(remaining), item)


def cloned(item: Any) -> Any:
    return map_leaves(lambda x: x.detach().clone() if isinstance(x, Tensor) else x, item)


def without_caches(result: Any, arguments: Any) -> Any:
    """Replaces each transformers cache with None, unless the caller has passed one in."""
    if _has_cache(arguments):
        return result
    if is_cache(result) or (held := children(result)) is None:
        return None if is_cache(result) else result
    return _rebuilt(result, {key: without_caches(child, ()) for key, child in held.items()})


def _has_cache(item: Any) -> bool:
    return is_cache(item) or any(map(_has_cache, (children(item) or {}).values()))


def _rebuilt(item: Any, held: dict[Any, Any]) -> Any:
    if isinstance(item, tuple | list):
        return type(item)(*held.values()) if hasattr(item, "_make") else type(item)(held.values())
    if isinstance(item, Mapping):
        if not isinstance(item, dict | UserDict):
            return held
        rebuilt = copy.copy(item)
        for key, child in held.items():
            rebuilt[key] = child
        return rebuilt
    if is_cache(item):
        # Its flags are in lists and dicts, which a call changes too.
        own = {name: copy.copy(x) for name, x in vars(item).items() if isinstance(x, list | dict)}
        held = own | held
    if dataclasses.is_dataclass(item) or isinstance(item, SimpleNamespace) or is_cache(item):
        # Not through the constructor, which may check or change its arguments.
        record = copy.copy(item)
        for key, child in held.items():
            object.__setattr__(record, key, child)
        return record
    return pytree.tree_unflatten(held.values(), _flatten_once(item)[1])


def _flatten_once(container: Any) -> tuple[list[Any], pytree.TreeSpec]:
    return pytree.tree_flatten(container, lambda item: item is not container)
