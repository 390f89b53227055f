"""Folds a constant scale or shift into the layer before: (W x + b) s + t = (W s) x + (b s + t)."""

import math
from typing import NamedTuple

import torch

from pippin.lowering.constants import TorchConstant
from pippin.lowering.passes.lean.graph import Graph, shape_of, small_floats, stand_for
from pippin.lowering.passes.plan import SMALLEST_HALF
from pippin.package.flow import RESHAPES
from pippin.package.program import Operand, Operation
from pippin.sources.mapping import release

# The parameters that scale and shift each layer's channels.
_LAYERS = {
    **dict.fromkeys(("linear", "conv", "conv_transpose"), ("weight", "bias")),
    **dict.fromkeys(("layer_norm", "instance_norm"), ("gamma", "beta")),
}
# A scale that is the same everywhere commutes with these too.
_LINEAR_IN_X = ("slice_by_index", "matmul", "avg_pool")
_LONGEST_PATH = 8
# Beyond this either way, a folded constant could leave the range of fp16.
_LARGEST_FACTOR = 1024
# A scaled weight is computed whole, so a larger one would show in peak memory.
_LARGEST_WEIGHT = 1 << 24
_PROBED_ELEMENTS, _LARGEST_PALETTE = 1024, 256
# Exact in fp16, as is its difference from 1.
_EPSILON = 2**-10


class _Step(NamedTuple):
    x: Operand
    is_scale: bool
    values: torch.Tensor
    """One number, or one for each entry of `axis`."""
    axis: int | None


def fold(graph: Graph, operation: Operation) -> bool:
    step = _as_step(graph, operation)
    if step is None:
        return False
    x, axis = step.x, step.axis
    path: list[Operation] = []
    passable = (*RESHAPES, "transpose", *(_LINEAR_IN_X if step.is_scale and axis is None else ()))
    while len(path) < _LONGEST_PATH and (passed := graph.private(x, *passable)):
        if axis is not None and (axis := _axis_before(passed, axis)) is None:
            return False
        path.append(passed)
        x = passed.operand("x")
    layer = graph.private(x, *_LAYERS)
    channel_axis = _channel_axis(layer) if layer else None
    if layer is None or channel_axis is None or axis not in (None, channel_axis):
        return False
    values = step.values.expand(shape_of(x)[channel_axis] or 1)
    if not (_scale if step.is_scale else _shift)(graph, layer, values):
        return False
    for earlier in (layer, *path):
        stand_for(earlier, operation)
    return graph.bypass(operation, step.x)


def as_batch_norm(graph: Graph, operation: Operation) -> bool:
    """x s + t, with an s and a t for each channel, is one op."""
    shift = _as_step(graph, operation)
    if shift is None or shift.is_scale or shift.axis != 1 or len(shape_of(shift.x)) < 3:
        return False
    product = graph.private(shift.x, "mul")
    scale = product and _as_step(graph, product)
    if not scale or scale.axis != 1:
        return False
    return graph.become(
        operation,
        "batch_norm",
        x=scale.x,
        mean=torch.zeros_like(scale.values),
        variance=torch.full_like(scale.values, 1 - _EPSILON),
        gamma=scale.values,
        beta=shift.values,
        epsilon=_EPSILON,
    )


def _as_step(graph: Graph, operation: Operation) -> _Step | None:
    if operation.type not in ("mul", "real_div", "add", "sub") or operation in graph.exact:
        return None
    x, data = operation.operand("x"), small_floats(operation.operand("y"))
    shape = shape_of(x)
    if data is None or shape != shape_of(operation.outputs[0]):
        return None
    varying = [axis for axis, size in enumerate(data.shape, len(shape) - data.dim()) if size != 1]
    is_scale = operation.type in ("mul", "real_div")
    values = {"real_div": 1 / data, "sub": -data}.get(operation.type, data).flatten()
    # A tiny shift is an epsilon, which a bias in fp16 would lose.
    least = 1 / _LARGEST_FACTOR if is_scale else SMALLEST_HALF * bool(values.any())
    if len(varying) > 1 or not least <= values.abs().max() <= _LARGEST_FACTOR:
        return None
    return _Step(x, is_scale, values, varying[0] if varying else None)


def _axis_before(move: Operation, axis: int) -> int | None:
    """The axis of its input that a transpose or reshape turns into `axis`, if there is one."""
    if move.type == "transpose":
        return move.literal("perm")[axis]
    before, kept = shape_of(move.operand("x")), shape_of(move.outputs[0])[axis:]
    return len(before) - len(kept) if before[-len(kept) :] == kept and all(kept) else None


def _channel_axis(layer: Operation) -> int | None:
    shape = shape_of(layer.outputs[0])
    if layer.type == "layer_norm":
        first, *others = layer.literal("axes")
        return None if others or shape[first] is None else first % len(shape)
    return len(shape) - 1 if layer.type == "linear" else 1


def _scale(graph: Graph, layer: Operation, scale: torch.Tensor) -> bool:
    gain, offset = _LAYERS[layer.type]
    weight = layer.operand(gain) if gain in layer.inputs else None
    if weight is None:
        scaled: object = scale.clone()
    elif isinstance(weight, TorchConstant) and graph.uses(weight) == 1:
        if weight.is_tied or weight.size > _LARGEST_WEIGHT or _is_palettized(weight):
            return False
        scaled = _scaled(weight, scale, layer)
    else:
        return False
    graph.update(layer, **{gain: scaled})
    if offset in layer.inputs:
        graph.update(layer, **{offset: _vector(layer, offset) * scale})
    return True


def _is_palettized(weight: TorchConstant) -> bool:
    """Whether its first channels share a few values, which scaling each would set apart."""
    if weight.size < _PROBED_ELEMENTS:
        return False
    rows = math.ceil(_PROBED_ELEMENTS * weight.shape[0] / weight.size)
    values = weight.compute()[:rows].unique(sorted=True)
    # Evenly spaced values stay so in each channel.
    steps = values.float().diff()
    is_even = len(values) < 3 or ((steps / steps.min()).add(0.01).frac() < 0.02).all()
    return len(values) <= _LARGEST_PALETTE and not is_even


def _shift(graph: Graph, layer: Operation, shift: torch.Tensor) -> bool:
    gain, offset = _LAYERS[layer.type]
    if gain not in layer.inputs:
        # Apple's definition of `layer_norm` fails on a shift without a scale.
        graph.update(layer, **{gain: torch.ones_like(shift)})
    graph.update(
        layer, **{offset: shift + (_vector(layer, offset) if offset in layer.inputs else 0)}
    )
    return True


def _vector(layer: Operation, parameter: str) -> torch.Tensor:
    return torch.tensor(layer.operand(parameter).array())  # type: ignore[union-attr]


def _scaled(weight: TorchConstant, scale: torch.Tensor, layer: Operation) -> TorchConstant:
    # A transposed convolution's weight is (groups * inputs, outputs, ...).
    is_transposed = layer.type == "conv_transpose"
    outer = (layer.literal("groups"), -1) if is_transposed else (1, 1)
    channels = len(scale) // outer[0]
    taps = torch.Size(weight.shape[2 if is_transposed else 1 :]).numel()

    def compute() -> torch.Tensor:
        data = weight.compute()
        product = data.reshape(*outer, channels, taps) * scale.reshape(-1, 1, channels, 1)
        release(data)
        return product.reshape(weight.shape)

    scaled = TorchConstant(compute, weight.dtype, weight.shape, weight.name)
    return weight.scaled.setdefault((is_transposed, outer, scale.numpy().tobytes()), scaled)
