"""Names a program's inputs and outputs after the user's own arguments and results."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pippin.capture import nesting
from pippin.errors import PippinError
from pippin.package.names import Names
from pippin.package.signature import Branch, Fixed, Leaf, Tree

_NUMBER_DTYPES = {torch.SymBool: "bool", torch.SymFloat: "float64", torch.SymInt: "int64"}
COMPUTED = (Tensor, *_NUMBER_DTYPES)
"""What a feature carries. All else is built into the program."""


def argument_tree(name: str, argument: Any, names: Names) -> Tree:
    return _tree(argument, [name], names)


def result_tree(result: Any, names: Names) -> Tree:
    for leaf in nesting.leaves(result):
        if not isinstance(leaf, (*COMPUTED, bool, int, float, str, type(None))):
            raise PippinError(
                f"The model returns a {type(leaf).__name__}, which a package cannot. Return tensors"
                " and numbers, alone or in tuples, lists, dicts or dataclasses."
            )
    return _tree(result, [], names)


def _tree(item: Any, path: list[str | int], names: Names) -> Tree:
    if isinstance(item, COMPUTED):
        named = path if path and isinstance(path[0], str) else ["output", *path]
        return _leaf(names.claim("_".join(map(str, named))), item)
    held = nesting.children(item)
    if held is None:
        is_plain = isinstance(item, bool | int | float | str | None)
        return Fixed(value=item if is_plain else str(item))
    if not all(isinstance(key, str | int) for key in held):
        raise PippinError(f"The keys {list(held)} cannot name features. Use strings or integers.")
    is_named_tuple = isinstance(item, tuple) and hasattr(item, "__match_args__")
    return Branch(
        kind="record" if is_named_tuple else _kind(item),
        keys=list(held),
        named_tuple=is_named_tuple,
        children=[_tree(child, [*path, key], names) for key, child in held.items()],
    )


def _kind(container: Any) -> Any:
    if isinstance(container, tuple | list):
        return "tuple" if isinstance(container, tuple) else "list"
    is_plain = isinstance(container, Mapping) and type(container) is dict
    return "dict" if is_plain else "record"


def _leaf(feature: str, example: Any) -> Leaf:
    if isinstance(example, Tensor):
        return Leaf(feature=feature, dtype=dtype_name(example.dtype), rank=example.ndim)
    return Leaf(kind="number", feature=feature, dtype=_NUMBER_DTYPES[type(example)], rank=0)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
