"""Reads `dynamic_shapes`: which sizes of an example are flexible, and over what ranges."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.export import Dim

from pippin.capture import nesting
from pippin.capture.trace.internals import DimHint, ValueRanges, int_oo
from pippin.errors import PippinError
from pippin.package.names import legal


@dataclass(frozen=True)
class Flexible:
    """One size that may vary, or an integer argument that may."""

    lower: float
    upper: float
    example: int
    is_declared: bool = True
    """Whether the user chose the range. If not, it is whatever the model allows of it."""
    may_be_fixed: bool = False
    is_number: bool = False
    moved_to: int | None = None
    """A value to trace with, in place of the example's."""

    @property
    def traced(self) -> int:
        """The value to trace with: 2 for a size of 0 or 1, which PyTorch would build in."""
        size = self.moved_to or self.example
        return 2 if size in (0, 1) and (self.upper > 1 or not self.is_number) else size

    def next_to(self, size: int) -> int:
        return size + 1 if size < self.upper else size - 1


class Multiple(NamedTuple):
    """`factor * name + offset`."""

    name: str
    factor: int = 1
    offset: int = 0

    def at(self, sizes: Mapping[str, Any]) -> Any:
        return sizes[self.name] * self.factor + self.offset


Form = tuple[int | Multiple, ...] | Multiple | None
"""The shape of a tensor, or a flexible integer; None for any other leaf."""


@dataclass
class Dims:
    flexible: dict[str, Flexible] = field(default_factory=dict)
    forms: list[Form] = field(default_factory=list)
    """One for each leaf of the arguments."""


def between(lower: float, upper: float) -> ValueRanges:
    return ValueRanges(
        -int_oo if lower == -math.inf else lower, int_oo if upper == math.inf else upper
    )


def read_dims(arguments: Mapping[str, Any], dynamic_shapes: Any) -> Dims:
    """Pairs `dynamic_shapes` with the arguments, as `inspect.Signature.bind` gives them."""
    dims = Dims()
    for path, leaf, spec in _paired(dict(arguments), dynamic_shapes, ""):
        if isinstance(leaf, Tensor):
            axes = enumerate(zip(leaf.shape, _by_axis(path, leaf, spec), strict=True))
            sizes = (_size(dims, f"{path}_{i}", f"axis {i} of {path}", *pair) for i, pair in axes)
            dims.forms.append(tuple(sizes))
        elif type(leaf) is int:
            size = _size(dims, path, path, leaf, spec, is_number=True)
            dims.forms.append(size if isinstance(size, Multiple) else None)
        elif spec is None:
            dims.forms.append(None)
        else:
            raise PippinError(
                f"dynamic_shapes makes {path} flexible, but it is a {type(leaf).__name__}. Only"
                " tensors and integers can vary: pass it as a tensor."
            )
    return dims


def _paired(item: Any, spec: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Each leaf with its part of `dynamic_shapes`. What that leaves out is fixed."""
    held = nesting.children(item)
    if held is None:
        yield path, item, spec
        return
    specs = {} if spec is None else nesting.children(spec)
    if isinstance(spec, tuple | list):
        # As in torch.export, a dataclass's fields that are None take no place in a list.
        keys = [key for key, child in held.items() if child is not None or len(spec) == len(held)]
        specs = dict(zip(keys, spec, strict=True)) if len(spec) == len(keys) else None
    elif specs and not path:
        specs = _with_keywords_nested(held, specs)
    if specs is None or not specs.keys() <= held.keys():
        raise PippinError(
            f"dynamic_shapes does not match {path or 'the arguments'}: it has {spec!r} for"
            f" {list(held)}. Give an entry for each in order, or a dict with those keys."
        )
    for key, child in held.items():
        yield from _paired(child, specs.get(key), f"{path}_{key}" if path else key)


def _with_keywords_nested(arguments: dict[str, Any], specs: dict[Any, Any]) -> dict[Any, Any]:
    """Moves the specs of what `**kwargs` collects under that parameter's name."""
    name, last = next(reversed(arguments.items()), ("", None))
    if not isinstance(last, dict) or name in specs:
        return specs
    inner = {key: specs.pop(key) for key in last if key in specs and key not in arguments}
    return specs | {name: inner}


def _by_axis(path: str, tensor: Tensor, spec: Any) -> list[Any]:
    rank = tensor.ndim
    if isinstance(spec, tuple | list) and len(spec) == rank:
        return list(spec)
    spec = {} if spec is None else spec
    if isinstance(spec, dict) and all(type(axis) is int and -rank <= axis < rank for axis in spec):
        return [spec.get(axis, spec.get(axis - rank)) for axis in range(rank)]
    raise PippinError(
        f"dynamic_shapes has {spec!r} for {path}, whose shape is {tuple(tensor.shape)}. Give Dims"
        ' by axis, as in {0: Dim("batch", max=8)}.'
    )


def _size(
    dims: Dims, name: str, place: str, size: int, spec: Any, is_number: bool = False
) -> int | Multiple:
    if isinstance(spec, DimHint):
        is_auto = spec.type == Dim.AUTO.type
        if spec.type == Dim.STATIC.type or (is_auto and size < 2 and spec.max is None):
            return size
        least = -math.inf if is_number else 1
        lower = least if spec.min is None else spec.min
        flexible = Flexible(lower, spec.max or math.inf, size, False, is_auto, is_number)
        return _declare(dims, Multiple(legal(name)), flexible, place)
    if isinstance(spec, Dim):
        root = getattr(spec, "root", spec)
        derive = getattr(spec, "fn", lambda value: value)
        multiple = Multiple(root.__name__, derive(1) - derive(0), derive(0))
        example, left_over = divmod(size - multiple.offset, multiple.factor)
        if left_over:
            raise PippinError(f"The example has {size} for {place}, which {spec} cannot be.")
        lower = root.min if is_number or multiple.offset > 0 else max(root.min, 1)
        upper = root.max if isinstance(root.max, int) else math.inf
        return _declare(dims, multiple, Flexible(lower, upper, example, is_number=is_number), place)
    if spec is None or (type(spec) is int and spec == size):
        return size
    raise PippinError(
        f"dynamic_shapes has {spec!r} for {place}, where the example has {size}. Give a"
        " torch.export.Dim, or None for a fixed size."
    )


def _declare(dims: Dims, multiple: Multiple, flexible: Flexible, place: str) -> Multiple:
    name = multiple.name
    if not flexible.lower <= flexible.example <= flexible.upper:
        raise PippinError(
            f"The example has {name}={flexible.example} ({place}), outside its Dim, which goes from"
            f" {flexible.lower} to {flexible.upper}. Widen the Dim, or pass another example."
        )
    known = dims.flexible.setdefault(name, flexible)
    if known.example != flexible.example:
        raise PippinError(
            f"The example has both {name}={known.example} and {name}={flexible.example} ({place})."
            " Sizes that share a Dim must be equal."
        )
    if (known.lower or 1, known.upper) != (flexible.lower or 1, flexible.upper):
        raise PippinError(f"Two Dims named {name} have different ranges. Rename one.")
    is_number = known.is_number and flexible.is_number
    dims.flexible[name] = replace(
        known, lower=max(known.lower, flexible.lower), is_number=is_number
    )
    return multiple
