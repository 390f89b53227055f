"""Names a program's inputs and outputs after the user's own arguments and results."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from pippin.package.names import Names
from pippin.package.signature import Branch, Fixed, Leaf, Signature, Tree

_KINDS = {tuple: "tuple", list: "list", dict: "dict"}


def describe(
    parameters: Sequence[str], arguments: dict[str, Any], result: Any, names: Names
) -> tuple[Signature, dict[str, fx.Node], dict[str, fx.Node]]:
    """The signature, inputs and outputs of a call whose tensors are given as graph nodes."""
    inputs: dict[str, fx.Node] = {}
    outputs: dict[str, fx.Node] = {}
    trees = {name: _tree(item, [name], names, inputs) for name, item in arguments.items()}
    signature = Signature(
        parameters=list(parameters), arguments=trees, result=_tree(result, [], names, outputs)
    )
    return signature, inputs, outputs


def _tree(item: Any, path: list[str | int], names: Names, features: dict[str, fx.Node]) -> Tree:
    if isinstance(item, fx.Node):
        named = path if path and isinstance(path[0], str) else ["output", *path]
        name = names.claim("_".join(map(str, named)))
        features[name] = item
        return _leaf(name, item.meta["val"])
    if item is None or pytree.tree_is_leaf(item):
        return Fixed(value=item)
    children = dict(_children(item))
    return Branch(
        kind=_KINDS.get(type(item), "record"),  # type: ignore[arg-type]
        keys=list(children),
        named_tuple=isinstance(item, tuple) and type(item) is not tuple,
        children=[_tree(child, [*path, key], names, features) for key, child in children.items()],
    )


def _children(container: Any) -> Iterator[tuple[str | int, Any]]:
    children, _ = pytree.tree_flatten_with_path(container, lambda item: item is not container)
    for (key,), child in children:
        (label,) = dataclasses.astuple(key)
        yield label, child


def _leaf(feature: str, example: Any) -> Leaf:
    if isinstance(example, torch.Tensor):
        return Leaf(
            feature=feature, dtype=str(example.dtype).removeprefix("torch."), rank=example.ndim
        )
    dtypes = {torch.SymBool: "bool", torch.SymFloat: "float64"}
    return Leaf(kind="number", feature=feature, dtype=dtypes.get(type(example), "int64"), rank=0)
