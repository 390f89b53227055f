"""Gives ops that would take a function off the Neural Engine forms that stay on it."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from pippin.checker.eligibility import LONGEST_AXIS
from pippin.lowering.lowered import Lowered
from pippin.lowering.passes.lean.graph import number, small_floats
from pippin.lowering.passes.plan import PRODUCTS, weights_of
from pippin.lowering.passes.rewriting import Rewriter, rewrite
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.flow import MOVES, Flow
from pippin.package.program import Operand, Operation, tensor_type
from pippin.package.types import DType

_MOST_SLICES = 16
_LARGEST_GAIN = 1024
_STEADY = (*MOVES, "layer_norm", "instance_norm", "batch_norm", "relu", "gelu", "silu")
_LARGEST_ONE_HOT = 1 << 22


def for_neural_engine(lowered: Lowered) -> Lowered:
    """Rewrites the function in place."""
    flow = Flow(lowered.function.block)
    inside = _between_layers(flow)

    def lookup(r: Rewriter, op: Operation) -> Operand | None:
        # Indices that a layer chose have left the Neural Engine already.
        stays = op in inside and flow.producer(op.operand("indices")) not in inside
        return _without_gather(r, op) if stays and op not in lowered.exact else None

    rewrites = {"mul": _rms_norm, "matmul": _at_rank_4, "softmax": _at_rank_4}
    rewrite(lowered.function, rewrites | {"gather": lookup, "gather_nd": lookup})
    return lowered._replace(is_for_neural_engine=True)


def with_fewer_exits(
    lowered: Lowered, flow: Flow, hazards: list[set[Operation]]
) -> list[set[Operation]]:
    """Between layers, only the ops that are certain to go wrong stay in fp32.

    Past the last weights, what follows such an op stays with it rather than going back.
    """
    (certain, *others), inside = hazards, _between_layers(flow)
    optional = (certain & inside) - lowered.exact
    certain = certain - {op for op in optional if _is_of_stream(flow, op, inside)}
    before_weights = flow.ancestors(filter(weights_of, inside))
    last = flow.descendants((certain & inside) - before_weights)
    return [certain | last, *(ops - inside for ops in others)]


def _is_of_stream(flow: Flow, op: Operation, inside: set[Operation]) -> bool:
    """Whether it only carries a residual stream, all of which feeds any hazard at its end."""
    if op.type == "add":
        is_fed = any(flow.producer(x) in inside for x in op.operands())
        return is_fed and not any(isinstance(x, Constant) for x in op.operands())
    if op.type == "mul":
        gain = small_floats(op.operand("y"))
        return gain is not None and 1 / _LARGEST_GAIN <= gain.abs().max().item() <= _LARGEST_GAIN
    return op.type in _STEADY


def _between_layers(flow: Flow) -> set[Operation]:
    layers = [op for op in flow.ops if op.type in PRODUCTS]
    return flow.descendants(layers) & flow.ancestors(layers)


def _shape(x: Operand) -> list[int]:
    """Empty if a size is not fixed."""
    of = tensor_type(x)
    return [size or 0 for size in of.shape] if of.size else []


def _rms_norm(r: Rewriter, op: Operation) -> Operand | None:
    """x / sqrt(sum(x x) + e) * gain. Beside -x, x has mean 0, so `layer_norm` is its RMS norm."""
    unit = r.flow.producer(op.operand("x"), "mul")
    root = unit and r.flow.producer(unit.operand("y"), "rsqrt")
    total = root and r.flow.producer(root.operand("x"), "reduce_sum_square")
    if not (unit and root and total) or (x := total.operand("x")) is not unit.operand("x"):
        return None
    shape = _shape(x)
    if not shape or total.literal("axes") != [-1] or 2 * shape[-1] > LONGEST_AXIS:
        return None
    width, gain = shape[-1], op.operand("y")
    both = r.emit("concat", values=(x, r.emit("mul", x=x, y=np.float32(-1))), axis=-1)
    epsilon = np.float32(root.literal("epsilon") / width)
    normed = r.narrow(r.emit("layer_norm", x=both, axes=[-1], epsilon=epsilon), -1, range(width))
    if isinstance(gain, Constant):
        return r.emit("mul", x=normed, y=ArrayConstant(gain.array() / width**0.5, name=gain.name))
    scaled = r.flow.producer(gain, "mul")
    if scaled and number(scaled.operand("y")) == np.float32(width**0.5):
        return r.emit("mul", x=normed, y=scaled.operand("x"))
    return None


def _at_rank_4(r: Rewriter, op: Operation) -> Operand | None:
    """Merges two leading axes of attention at rank 5."""
    result = _shape(op.outputs[0])
    names = [name for name in ("x", "y") if name in op.inputs]
    given = [_shape(op.operand(name)) for name in names]
    if len(result) != 5 or not all(given):
        return None
    given = [[1] * (5 - len(shape)) + shape for shape in given]
    axis = op.literal("axis", -1) % 5
    for first in range(2 if op.type == "matmul" else 4):
        pair = slice(first, first + 2)
        if axis in (first, first + 1) or any(s[pair] not in (result[pair], [1, 1]) for s in given):
            continue
        merged = {
            name: r.reshape(op.operand(name), [*s[:first], math.prod(s[pair]), *s[first + 2 :]])
            for name, s in zip(names, given, strict=True)
        }
        moved = {"axis": axis - (axis > first)} if op.type == "softmax" else {}
        return r.reshape(r.emit(op.type, **op.inputs | merged | moved), result)
    return None


def _without_gather(r: Rewriter, op: Operation) -> Operand | None:
    """A few slices if the indices allow, and otherwise a product with their one-hot rows."""
    x, indices, result = op.operand("x"), op.operand("indices"), _shape(op.outputs[0])
    shape = _shape(x)
    if not (shape and result) or tensor_type(x).dtype is not DType.FP32 or op.literal("batch_dims"):
        return None
    first = op.literal("axis", 0) % len(shape)
    axes = _shape(indices)[-1] if op.type == "gather_nd" else 1
    sizes, count = shape[first : first + axes], (tensor_type(indices).size or 0) // axes
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(axes)]
    flat = [math.prod(shape[:first]), math.prod(sizes), math.prod(shape[first + axes :])]
    places = indices.array().reshape(-1, axes) @ strides if isinstance(indices, Constant) else None
    if places is not None and (runs := _runs(places.tolist())):
        source, axis = (x, first) if axes == 1 else (r.reshape(x, flat), 1)
        pieces = tuple(r.narrow(source, axis, run) for run in runs)
        joined = r.emit("concat", values=pieces, axis=axis) if len(runs) > 1 else pieces[0]
        return joined if _shape(joined) == result else r.reshape(joined, result)
    if max(*flat, count) > LONGEST_AXIS or count * flat[1] > _LARGEST_ONE_HOT:
        return None
    every = np.arange(flat[1])
    if places is not None:
        hot: Operand = ArrayConstant(places[:, None] == every, DType.FP32)
    else:
        column = r.reshape(indices, [count, axes])
        if axes > 1:
            column = r.emit("mul", x=column, y=strides)
            column = r.emit("reduce_sum", x=column, axes=[1], keep_dims=True)
        hot = r.emit("cast", x=r.emit("equal", x=column, y=every), dtype="fp32")
    if flat[2] == 1:
        rows = r.reshape(x, flat[:2])
        return r.reshape(r.emit("matmul", x=rows, y=hot, transpose_y=True), result)
    return r.reshape(r.emit("matmul", x=hot, y=r.reshape(x, flat)), result)


def _runs(places: Sequence[int]) -> list[range]:
    """The places as ascending ranges. Empty if that takes too many."""
    runs = [range(places[0], places[0] + 1)]
    for last, place in itertools.pairwise(places):
        if place > last and (len(runs[-1]) == 1 or place - last == runs[-1].step):
            runs[-1] = range(runs[-1].start, place + 1, place - last)
        elif len(runs) == _MOST_SLICES:
            return []
        else:
            runs.append(range(place, place + 1))
    return runs
