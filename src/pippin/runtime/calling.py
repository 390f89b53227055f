"""Calls a package as its source module was called, following the stored signature."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from pippin.errors import PippinError
from pippin.package.interface import Interface
from pippin.package.signature import Branch, Fixed, Leaf, Pixels, Signature, Tree, leaves
from pippin.runtime.caches import cache_fields, is_cache
from pippin.runtime.features import closest, numbers


class Record(dict[str | int, Any]):
    """Stands for a dataclass or model output. Fields are reached by key, attribute or position."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and key not in self):
            return self.to_tuple()[key]
        return super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no field {name!r}. The fields are {list(self)}.")
        return self[name]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


class TupleRecord(tuple[Any, ...]):
    """Stands for a named tuple: it unpacks to its values, and is otherwise like a `Record`."""

    _record: Record

    @classmethod
    def of(cls, record: Record) -> "TupleRecord":
        made = cls(record.values())
        made._record = record
        return made

    def __getitem__(self, key: Any) -> Any:
        return self._record[key]

    def __getattribute__(self, name: str) -> Any:
        # A field may be named `count` or `index`, as a tuple's methods are.
        record = super().__getattribute__("__dict__").get("_record", {})
        return record[name] if name in record else super().__getattribute__(name)

    def _asdict(self) -> dict[str | int, Any]:
        return dict(self._record)


def bind(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        raise PippinError(f"{len(args)} arguments were given, and the package takes {list(names)}.")
    positional = dict(zip(names, args, strict=False))
    if twice := positional.keys() & kwargs.keys():
        raise PippinError(f"Argument {min(twice)!r} was given both by position and by name.")
    return {**positional, **kwargs}


def flatten(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each input feature."""
    inputs: dict[str, Any] = {}
    _flatten_fields(signature.arguments, bind(signature.parameters, args, kwargs), "", inputs)
    return inputs


def unflatten(tree: Tree, outputs: Mapping[str, Any]) -> Any:
    if isinstance(tree, Fixed):
        return tree.value
    if isinstance(tree, Leaf):
        return _result(tree, outputs)
    children = [unflatten(child, outputs) for child in tree.children]
    if tree.kind in ("tuple", "list"):
        return tuple(children) if tree.kind == "tuple" else children
    fields = dict(zip(tree.keys, children, strict=False))
    if tree.kind == "dict":
        return fields
    return TupleRecord.of(Record(fields)) if tree.named_tuple else Record(fields)


def plain_result(interface: Interface, outputs: Mapping[str, Any]) -> Any:
    """The result of a package with no signature: its one output, or a record of several."""
    return outputs[interface.outputs[0].name] if len(outputs) == 1 else Record(outputs.items())


def _flatten_fields(
    trees: Mapping[Any, Tree], given: Mapping[Any, Any], path: str, inputs: dict[str, Any]
) -> None:
    def place(key: Any) -> str:
        return f"{path}[{key!r}]" if path else str(key)

    for key, value in given.items():
        if key in trees:
            _flatten(trees[key], value, place(key), inputs)
        elif value is not None:
            raise PippinError(
                f"The package was converted without argument {place(key)}. It takes"
                f" {list(trees)}.{closest(key, map(str, trees))}"
            )
    for key, tree in trees.items():
        if key not in given and any(leaves(tree)):
            raise PippinError(f"Argument {place(key)} is missing. The package takes {list(trees)}.")


def _flatten(tree: Tree, value: Any, path: str, inputs: dict[str, Any]) -> None:
    if isinstance(tree, Branch):
        keys = range(len(tree.children)) if tree.kind in ("tuple", "list") else tree.keys
        trees = dict(zip(keys, tree.children, strict=False))
        _flatten_fields(trees, _fields(tree, value, path), path, inputs)
    elif isinstance(tree, Leaf):
        inputs[tree.feature] = _argument(tree, value, path)
    elif not tree.is_dropped and not _same(value, tree.value):
        shown = "a tensor" if hasattr(value, "shape") else repr(value)
        raise PippinError(
            f"Argument {path} is {shown}, but the package was converted with {tree.value!r} built"
            " in. Convert again with the value that you need."
        )


def _same(value: Any, fixed: Any) -> bool:
    if not isinstance(value, bool | int | float | str | None):
        # A dtype, an enum or the like is stored as its text.
        return not hasattr(value, "shape") and str(value) == fixed
    return value == fixed or (value != value and fixed != fixed)


def _fields(tree: Branch, value: Any, path: str) -> Mapping[Any, Any]:
    if tree.kind in ("tuple", "list"):
        if isinstance(value, tuple | list):
            return dict(enumerate(value))
    elif isinstance(value, Mapping):
        return value
    elif dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, SimpleNamespace):
        return vars(value)
    elif is_cache(value):
        return cache_fields(value)
    elif isinstance(value, tuple):
        keys = getattr(value, "_fields", tree.keys)
        if len(keys) == len(value):
            return dict(zip(keys, value, strict=True))
    raise PippinError(
        f"Argument {path} is a {type(value).__name__}, and the package takes a {tree.kind} of"
        f" {tree.keys or len(tree.children)}."
    )


def _argument(leaf: Leaf, value: Any, path: str) -> Any:
    if leaf.pixels and isinstance(value, Image):
        return value
    try:
        tensor = numbers(value)
    except ValueError as error:
        raise PippinError(f"Argument {path} takes {leaf.dtype} values: {error}.") from None
    if tensor.ndim != leaf.rank:
        raise PippinError(
            f"Argument {path} has shape {tuple(tensor.shape)}, and the package takes rank"
            f" {leaf.rank}."
        )
    dtype = _dtype(leaf)
    if leaf.pixels:
        tensor = tensor[(None,) * (4 - tensor.ndim)]
        scale, bias = _by_channel(leaf.pixels, tensor)
        pixels = (tensor.float() - bias) / scale
        return pixels.clamp(0, 255) if leaf.pixels.is_clipped else pixels
    if dtype.is_complex:
        return torch.view_as_real(tensor.to(dtype).resolve_conj())
    if not dtype.is_floating_point and tensor.dtype is not dtype:
        lost = tensor.to(dtype).to(tensor.dtype) != tensor
        if lost.any():
            raise PippinError(
                f"Argument {path} takes {leaf.dtype} values, and holds {tensor[lost][0].item()}."
            )
    return torch.atleast_1d(tensor)


def _result(leaf: Leaf, outputs: Mapping[str, Any]) -> Any:
    tensor, dtype = outputs.get(leaf.feature), _dtype(leaf)
    if not isinstance(tensor, Tensor):
        raise PippinError(f"The package's signature names no output: {leaf.feature!r}.")
    if dtype.is_complex:
        tensor = torch.view_as_complex(tensor.float())
    if leaf.pixels:
        scale, bias = _by_channel(leaf.pixels, tensor)
        tensor = (tensor * scale + bias)[(0,) * (4 - leaf.rank)]
        tensor = tensor if dtype.is_floating_point else tensor.round()
    tensor = tensor.to(dtype)
    if leaf.rank == 0:
        tensor = tensor.squeeze()
    return tensor.item() if leaf.kind == "number" else tensor


def _by_channel(pixels: Pixels, image: Tensor) -> tuple[Tensor, Tensor]:
    if image.ndim != 4 or {len(pixels.scale), len(pixels.bias)} != {image.shape[1]}:
        raise PippinError(
            f"This image has shape (1, {len(pixels.scale)}, H, W), not {tuple(image.shape)}."
        )
    scale, bias = torch.tensor([pixels.scale, pixels.bias], device=image.device)[..., None, None]
    return scale, bias


def _dtype(leaf: Leaf) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(leaf.dtype), torch.dtype):
        raise PippinError(f"The package's signature names no dtype: {leaf.dtype!r}.")
    return dtype
