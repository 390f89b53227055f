"""Ops on tensors above Core ML's greatest rank, as the same ops on fewer, merged axes.

Such a tensor exists only as a reshape of a legal one. Merging its axes looks through that reshape,
so the reshape itself is never used.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from pippin.lowering import shapes
from pippin.lowering.shapes import replaced, reshape, volume
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Ops, Shape, Size, Value, tensors_in
from pippin.package.types import MAX_RANK

Inputs = dict[str, Any]
Groups = list[list[int]]

ELEMENTWISE = (
    *("abs", "acos", "asin", "atan", "atanh", "cast", "ceil", "clip", "cos", "cosh", "erf", "exp"),
    *("exp2", "floor", "identity", "inverse", "log", "logical_not", "round", "rsqrt", "sign"),
    *("sin", "sinh", "sqrt", "square", "tan", "tanh", "threshold", "clamped_relu", "elu", "gelu"),
    *("leaky_relu", "linear_activation", "relu", "relu6", "scaled_tanh", "sigmoid", "silu"),
    *("sigmoid_hard", "softplus", "softsign", "thresholded_relu", "select", "add", "sub", "mul"),
    *("real_div", "floor_div", "mod", "pow", "maximum", "minimum", "equal", "not_equal", "less"),
    *("less_equal", "greater", "greater_equal", "logical_and", "logical_or", "logical_xor"),
)
_ALONG_ONE_AXIS = (
    *("softmax", "cumsum", "argsort", "topk", "split", "concat", "gather_along_axis"),
    "scatter_along_axis",
)
# How many trailing axes each op works on. It is repeated over the others, which broadcast.
_CORE_RANKS = {"matmul": 2, "band_part": 2, "linear": 1} | dict.fromkeys(ELEMENTWISE, 0)
_PARAMETERS = ("weight", "bias")


def is_needed(op_type: str, inputs: Inputs, sized: Sequence[Size] | None) -> bool:
    """Whether an operand or the result has too many axes."""
    if op_type in ("reshape", "shape"):
        # Their operand has too many only if it is an input or a refused call's, which is reported.
        return len(sized or ()) > MAX_RANK
    ranks = [value.rank for item in inputs.values() for value in tensors_in(item)]
    if op_type == "stack":
        ranks.append(ranks[0] + 1)
    elif op_type == "gather" and isinstance(inputs["indices"], Value):
        ranks.append(inputs["x"].rank + inputs["indices"].rank - 1)
    elif op_type == "expand_dims":
        ranks.append(inputs["x"].rank + len(inputs["axes"]))
    return max(len(sized or ()), *ranks, 0) > MAX_RANK


def emit(b: Ops, op_type: str, inputs: Inputs, sized: Sequence[Size] | None) -> list[Value]:
    if op_type in _ALONG_ONE_AXIS:
        return _along_axis(b, op_type, inputs)
    if op_type in _CORE_RANKS:
        return [_batched(b, op_type, inputs)]
    if op_type.startswith("reduce_"):
        return [_reduce(b, op_type, inputs)]
    if op_type in _REWRITES:
        return [_REWRITES[op_type](b, **inputs)]
    if sized is not None and (op_type == "fill" or op_type.startswith("random_")):
        flat = [volume(sized)]
        return [shapes.seen_as(b.emit(op_type, **inputs | {"shape": flat}, sized=flat), sized)]
    found = [value.shape for item in inputs.values() for value in tensors_in(item)]
    raise too_many_axes(max(tuple(sized or ()), *found, key=len))


def too_many_axes(shape: Shape, subject: str = "a tensor") -> Unsupported:
    return Unsupported(
        f"{subject} has rank {len(shape)}, shape {shape}; Core ML allows {MAX_RANK}",
        "Merge two axes.",
    )


def _groups(shape: Sequence[Size], kind: Callable[[int], object]) -> Groups:
    """Runs of neighbouring axes of one kind. Axes of size 1 are left out."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    return [list(run) for _, run in itertools.groupby(axes, kind)]


def _merged(shape: Sequence[Size], groups: Groups) -> Shape:
    return tuple(volume([shape[axis] for axis in group]) for group in groups) or (1,)


def _batched(b: Ops, op_type: str, inputs: Inputs) -> Value:
    core = _CORE_RANKS[op_type]
    names = [name for name, item in inputs.items() if tensors_in(item) and name not in _PARAMETERS]
    rank = max(inputs[name].rank for name in names)
    operands = {name: shapes.with_rank(inputs[name], rank) for name in names if inputs[name].rank}
    split = rank - core
    batch = shapes.broadcast_shapes(*(x.shape[:split] for x in operands.values()))

    def grouped() -> Groups:
        return _groups(batch, lambda axis: [x.shape[axis] == 1 for x in operands.values()])

    # Broadcasts that alternate cannot be merged, so they are carried out, from the front.
    for axis in range(split):
        if len(grouped()) + core > MAX_RANK:
            operands = {
                name: shapes.expand(x, replaced(x.shape, axis, batch[axis]))
                for name, x in operands.items()
            }
    merged: Inputs = {
        name: reshape(x, _merged(x.shape, grouped()) + x.shape[split:])
        for name, x in operands.items()
    }
    result = b.emit(op_type, **inputs | merged)
    return reshape(result, batch + result.shape[result.rank - core :])


def _along_axis(b: Ops, op_type: str, inputs: Inputs) -> list[Value]:
    x = tensors_in(next(inputs[name] for name in ("x", "data", "values") if name in inputs))[0]
    axis = x.axis(inputs["axis"])
    merged: Inputs = {"axis": 1}
    for name, item in inputs.items():
        if parts := [shapes.around(part, axis) for part in tensors_in(item) if part.rank == x.rank]:
            merged[name] = parts[0] if isinstance(item, Value) else parts
    results = b.emit_several(op_type, **inputs | merged)
    return [reshape(result, replaced(x.shape, axis, result.shape[1])) for result in results]


def _reduce(b: Ops, op_type: str, inputs: Inputs) -> Value:
    x = inputs["x"]
    given = [inputs["axis"]] if "axis" in inputs else inputs.get("axes") or range(x.rank)
    axes = sorted(map(x.axis, given))
    if inputs.get("keep_dims"):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    else:
        shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    first, last = axes[0], axes[0] + len(axes) - 1
    rows = shapes.around(shapes.flatten(shapes.move_axes(x, axes, first), first, last), first)
    merged: Inputs = {"axis": 1} if "axis" in inputs else {"axes": [1]}
    merged |= {"x": rows, "keep_dims": True}
    return reshape(b.emit(op_type, **inputs | merged), shape)


def _transpose(b: Ops, x: Value, perm: Sequence[int]) -> Value:
    order = [x.axis(axis) for axis in perm]
    shape = [x.shape[axis] for axis in order]
    moved = [axis for axis in order if x.shape[axis] != 1]
    # Axes that are neighbours both before and after move as one.
    groups = _groups(x.shape, lambda axis: moved.index(axis) - sorted(moved).index(axis))
    order = sorted(range(len(groups)), key=lambda index: moved.index(groups[index][0]))
    x = reshape(x, _merged(x.shape, groups))
    if x.rank > MAX_RANK:
        # Moving one axis to its place is a transpose of rank 4 at most.
        place = next(place for place, axis in enumerate(order) if axis != place)
        axis = order[place]
        x = shapes.move_axes(x, [axis], place)
        order = [place if old == axis else old + (place <= old < axis) for old in order]
    return reshape(shapes.permute(x, order or [0]), shape)


def _tile(b: Ops, x: Value, reps: Sequence[Size]) -> Value:
    repeated = [axis for axis, count in enumerate(reps) if count != 1]
    while repeated:
        # An axis can be merged with those after it that are not repeated.
        axes, repeated = repeated[:4], repeated[4:]
        bounds = itertools.pairwise([0, *axes, x.rank])
        blocks = reshape(x, [volume(x.shape[start:stop]) for start, stop in bounds])
        shape = [size * reps[axis] if axis in axes else size for axis, size in enumerate(x.shape)]
        x = reshape(shapes.tile(blocks, [1, *(reps[axis] for axis in axes)]), shape)
    return x


def _reverse(b: Ops, x: Value, axes: Sequence[int]) -> Value:
    for axis in map(x.axis, axes):
        x = reshape(b.emit("reverse", x=shapes.around(x, axis), axes=[1]), x.shape)
    return x


def _stack(b: Ops, values: Sequence[Value], axis: int) -> Value:
    axis %= values[0].rank + 1
    return shapes.concat([shapes.unsqueeze(value, axis) for value in values], axis)


def _gather(b: Ops, x: Value, indices: Value, axis: int, **options: Any) -> Value:
    axis, indices = x.axis(axis), b.value(indices)
    rows = shapes.around(x, axis) if x.rank > 3 else x
    found = b.emit(
        "gather", x=rows, indices=shapes.flatten(indices), axis=1 if x.rank > 3 else axis, **options
    )
    return reshape(found, replaced(x.shape, axis, *indices.shape))


def _scatter(
    b: Ops, data: Value, indices: Value, updates: Value, axis: int, **options: Any
) -> Value:
    rows, places = shapes.around(data, data.axis(axis)), shapes.flatten(indices)
    updates = reshape(updates, replaced(rows.shape, 1, *places.shape))
    written = b.emit("scatter", data=rows, indices=places, updates=updates, axis=1, **options)
    return reshape(written, data.shape)


def _pad(b: Ops, x: Value, pad: Sequence[int], **options: Any) -> Value:
    for axis, start in enumerate(range(0, len(pad), 2), x.rank - len(pad) // 2):
        if any(amounts := pad[start : start + 2]):
            padded = b.emit("pad", x=shapes.around(x, axis), pad=[*amounts, 0, 0], **options)
            x = reshape(padded, replaced(x.shape, axis, x.shape[axis] + sum(amounts)))
    return x


def _layer_norm(b: Ops, x: Value, axes: Sequence[int], **options: Any) -> Value:
    first = min(map(x.axis, axes))
    if len(axes) != x.rank - first:
        raise too_many_axes(x.shape)
    rows = reshape(x, (volume(x.shape[:first]), volume(x.shape[first:])))
    for name in ("gamma", "beta"):
        if options.get(name) is not None:
            options[name] = shapes.flatten(options[name])
    return reshape(b.emit("layer_norm", x=rows, axes=[1], **options), x.shape)


def _expand_dims(b: Ops, x: Value, axes: Sequence[int]) -> Value:
    for axis in sorted(axis % (x.rank + len(axes)) for axis in axes):
        x = shapes.unsqueeze(x, axis)
    return x


_REWRITES: dict[str, Callable[..., Value]] = {
    "transpose": _transpose,
    "tile": _tile,
    "reverse": _reverse,
    "stack": _stack,
    "gather": _gather,
    "scatter": _scatter,
    "pad": _pad,
    "layer_norm": _layer_norm,
    "expand_dims": _expand_dims,
}
