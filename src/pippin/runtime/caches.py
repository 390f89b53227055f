"""What a transformers cache holds, read without importing transformers."""

from typing import Any

from torch import Tensor


def is_cache(item: Any) -> bool:
    """Whether it is a cache, or one layer of one."""
    kinds = (kind for kind in type(item).__mro__ if kind.__module__.startswith("transformers."))
    return any(kind.__name__.endswith(("Cache", "CacheLayerMixin")) for kind in kinds)


def cache_fields(cache: Any) -> dict[str, Any]:
    """The attributes that change from step to step: tensors, layers and counts of tokens."""
    return {
        name: item
        for name, item in vars(cache).items()
        if not name.startswith("_") and (name.startswith("cumulative_length") or _has_data(item))
    }


def _has_data(item: Any) -> bool:
    if isinstance(item, dict | list | tuple):
        return any(map(_has_data, item.values() if isinstance(item, dict) else item))
    return isinstance(item, Tensor) or is_cache(item)
