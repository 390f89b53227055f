"""Makes up an example call from the shapes of its inputs."""

import inspect
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from pippin.capture.entries import Entry
from pippin.capture.trace_input import signature_of
from pippin.conversion.images import Image
from pippin.conversion.options import Options
from pippin.errors import PippinError
from pippin.package.names import legal
from pippin.verification.samples import picture, resized

_SIZE = r"[1-9]\d*(?:\.\.[1-9]\d*)?"
_SHAPE = re.compile(rf"(?:(\w+)=)?({_SIZE}(?:[,x]{_SIZE})*)(?::(\w+))?")
_MOST_ELEMENTS = 1 << 28

Key = int | str
"""An argument's position or name."""


class _Shape(NamedTuple):
    name: str
    ranges: tuple[tuple[int, int], ...]
    dtype: torch.dtype | None


def made_up_picture(shape: Sequence[int], image: Image) -> Tensor:
    """The model's tensor for a picture with patches at several scales."""
    pixels = picture((1, image.channels, *shape[-2:]), torch.Generator().manual_seed(0))
    scale, bias = (torch.from_numpy(each) for each in image.scale_and_bias())
    return resized((pixels * scale + bias)[(0,) * (4 - len(shape))], shape)


def picture_for(model: nn.Module, size: Sequence[int], image: Image) -> Tensor:
    """A batch of one, of the type and on the device of the model's weights."""
    return made_up_picture((1, 3, *size), image).to(next(model.parameters()))


def with_shapes(
    entry: Entry, options: Options, image: Image | None = None
) -> tuple[Entry, Options]:
    """The entry with an example of `options.shapes`, and the sizes that those list.

    An example that it has is resized. `image` says that its input is that, whatever its name.
    """
    if not options.shapes:
        return entry, options
    if isinstance(entry.model, ExportedProgram):
        raise PippinError("Leave out shapes: an exported program has its own.")
    args, kwargs = entry.example()
    given: dict[Key, Any] = dict([*enumerate(args), *kwargs.items()])
    parameters = _parameters(entry.model)
    places = {name: at for at, name in enumerate(parameters) if at < len(args)}
    required = [name for name, each in parameters.items() if each.default is each.empty]
    shapes = _by_input(options.shapes, list(given) or required or list(parameters)[:1], places)
    dims: dict[Any, tuple[Dim, list[int]]] = {}
    flexible = ShapesCollection()
    for key, listed in shapes.items():
        name = next((name for name, at in places.items() if at == key), str(key))
        if isinstance(key, str) and key not in (*given, *parameters):
            raise PippinError(f"The model takes {list(parameters or given)}, and not {key!r}.")
        images, renamed = options.images or {}, (options.inputs or {}).get(name, name)
        given[key] = _example(
            given.get(key), listed[0], image or images.get(renamed, images.get(name))
        )
        if axes := _flexible_axes(name, listed, dims):
            flexible[given[key]] = axes
    sizes = {dim.__name__: values for dim, values in dims.values() if len(values) > 1}
    if len(set(map(len, sizes.values()))) > 1:
        raise PippinError(
            "Inputs that list shapes must list as many each. They go together in order."
        )
    rows = [dict(zip(sizes, row, strict=True)) for row in zip(*sizes.values(), strict=True)]
    args = tuple(given.pop(at) for at in range(len(given)) if at in given)
    if dims:
        options.forbid(("dynamic_shapes", "sizes"), "shapes gives the ranges and lists")
    kwargs = {str(key): value for key, value in given.items()}
    entry = Entry(entry.model, args, kwargs, flexible if dims else entry.dynamic_shapes)
    return entry, replace(options, shapes=None, sizes=rows or options.sizes)


def _parameters(model: Any) -> dict[str, inspect.Parameter]:
    """Those that can be given by name."""
    forward = model.forward if isinstance(model, nn.Module) else model
    found = signature_of(forward).parameters.values() if callable(forward) else ()
    return {x.name: x for x in found if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}


def _by_input(
    texts: Sequence[str], inputs: Sequence[Key], places: Mapping[str, int]
) -> dict[Key, list[_Shape]]:
    """Shapes with no name go to the inputs in order, or all to the only one."""
    shapes = [_parsed(text) for text in ([texts] if isinstance(texts, str) else texts)]
    named = {places.get(each.name, each.name) for each in shapes}
    free = itertools.count() if not inputs else (key for key in inputs if key not in named)
    keys = itertools.repeat(inputs[0]) if len(inputs) == 1 else free
    found: dict[Key, list[_Shape]] = {}
    for shape in shapes:
        key = places.get(shape.name, shape.name) if shape.name else next(keys, None)
        if key is None:
            raise PippinError(f"There are more shapes than inputs. Name each, among {inputs}.")
        found.setdefault(key, []).append(shape)
    return found


def _parsed(text: str) -> _Shape:
    match = _SHAPE.fullmatch(str(text).replace(" ", ""))
    dtype = vars(torch).get(match[3]) if match and match[3] else None
    if not match or (match[3] and not isinstance(dtype, torch.dtype)):
        raise PippinError(f"A shape is like 1,3,224,224 or ids=1,1..512:int64, and not {text!r}.")
    ends = ([*map(int, size.split(".."))] for size in re.split("[,x]", match[2]))
    return _Shape(match[1] or "", tuple((min(each), max(each)) for each in ends), dtype)


def _example(old: Any, shape: _Shape, image: Image | None) -> Tensor:
    sizes = [max(low, min(high, 2)) for low, high in shape.ranges]
    if math.prod(sizes) > _MOST_ELEMENTS:
        raise PippinError(f"An input of shape {sizes} is too large to convert with.")
    dtype = shape.dtype or getattr(old, "dtype", torch.float32)
    if image and 2 <= len(sizes) <= 4:
        return made_up_picture(sizes, image.of(dtype)).to(getattr(old, "device", "cpu"), dtype)
    if isinstance(old, Tensor) and old.ndim == len(sizes):
        return resized(old, sizes).to(dtype, copy=True)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.rand(sizes, generator=torch.Generator().manual_seed(0)).to(dtype)
    # One is a fair token, position, length or mask.
    return torch.ones(sizes, dtype=dtype)


def _flexible_axes(
    name: str, listed: list[_Shape], dims: dict[Any, tuple[Dim, list[int]]]
) -> dict[int, Dim]:
    """Adds to `dims`. Inputs that vary alike on an axis, as ids and their mask do, share one."""
    has_range = any(low < high for shape in listed for low, high in shape.ranges)
    if len(listed) > 1 and (has_range or len({len(each.ranges) for each in listed}) > 1):
        raise PippinError(f"The shapes listed for {name} must have one rank, and no range.")
    axes = {}
    for axis, ranges in enumerate(zip(*(each.ranges for each in listed), strict=True)):
        lows, highs = zip(*ranges, strict=True)
        if min(lows) < max(highs):
            dim = Dim(legal(f"{name}_{axis}"), min=min(lows), max=max(highs))
            axes[axis], _ = dims.setdefault((axis, ranges), (dim, list(lows)))
    return axes
