"""Lowers a whole capture to a function in fp32: its inputs, calls, states and outputs."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import cast

import sympy
import torch
from torch import fx

from pippin.capture.program import Capture, Update
from pippin.errors import PippinError, Refused
from pippin.graph.passes.norms import fuse_rms_norms
from pippin.lowering.assertions import spoiled_unless
from pippin.lowering.high_rank import too_many_axes
from pippin.lowering.interpreter import Interpreter
from pippin.lowering.lowered import Lowered
from pippin.lowering.shapes import reshape
from pippin.lowering.state import read_buffers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Value, is_static, plain
from pippin.package.interface import Feature, Interface
from pippin.package.names import Names
from pippin.package.program import Function, Variable
from pippin.package.types import MAX_RANK, DType, Target


def lower(
    capture: Capture,
    target: Target,
    sizes: Mapping[sympy.Symbol, int] | None = None,
    *,
    precise: bool = False,
    half_inputs: Container[str] = (),
) -> Lowered:
    """Raises `Refused` with every call that cannot be lowered.

    `sizes` fixes flexible sizes. With `precise`, state keeps 32 bits wherever it can. The
    inputs in `half_inputs` are fp16 features at any precision.
    """
    fuse_rms_norms(capture.graph)
    b = Interpreter(target)
    b.sizes.ranges.update(capture.ranges)
    b.sizes.fixed.update({symbol: sympy.Integer(size) for symbol, size in (sizes or {}).items()})

    inputs = [
        _declare_input(b, name, node, capture.example_sizes(), name in half_inputs)
        for name, node in capture.inputs.items()
    ]
    _declare_weights(b, capture)
    names = Names([*capture.inputs, *capture.outputs, *(state.name for state in capture.states)])
    buffers = read_buffers(b, capture.states, names, precise)
    results = [*capture.outputs.values(), *(state.after for state in capture.states)]
    asserted = [node for each in capture.assertions for node in each.sources.values()]
    b.run([*results, *asserted])
    for node in (*capture.inputs.values(), *capture.outputs.values()):
        _require_feature_shape(b, node)
    if refusals := [*capture.unmet(sizes or {}), *b.refusals.values()]:
        raise Refused(refusals)

    for buffer in buffers:
        buffer.write()
    values = [_as_feature(b, b.values[node]) for node in capture.outputs.values()]
    outputs = dict(zip(capture.outputs, spoiled_unless(b, capture.assertions, values), strict=True))
    # Core ML wants an output even of a function that only writes state.
    outputs = outputs or {names.claim("done"): b.full((1,), 1.0, DType.FP32)}
    b.block.outputs = [value.operand for value in outputs.values()]
    features = [feature for feature, _ in inputs]
    interface = Interface(
        inputs=_all_ranged_or_none(features) if b.states else features,
        outputs=[_fixed_feature(name, value) for name, value in outputs.items()],
        states=[_fixed_feature(name, value) for name, value in b.states.items()],
    )
    arguments = [*(value for _, value in inputs), *b.states.values()]
    variables = [cast(Variable, value.operand) for value in arguments]
    accumulators = [
        state.name
        for state in capture.states
        if state.update is Update.ACCUMULATED or state.initial.dtype in (torch.int32, torch.int64)
    ]
    function = Function(target.opset, variables, b.block, interface)
    return Lowered(function, b.exact_operations, accumulators)


def _all_ranged_or_none(features: list[Feature]) -> list[Feature]:
    """With state, a fixed input beside a ranged one aborts the load (apple/coremltools#2548)."""
    if not any(feature.ranges for feature in features):
        return features
    return [
        replace(feature, ranges=feature.ranges or tuple((size, size) for size in feature.shape))
        for feature in features
    ]


def _declare_input(
    b: Interpreter, name: str, node: fx.Node, usual: Mapping[sympy.Symbol, int], is_half: bool
) -> tuple[Feature, Value]:
    """Features have rank 1 or more, and are never bool."""
    example = node.meta["val"]
    if isinstance(example, torch.SymInt):
        return _declare_number(b, name, node)
    expected = b.expected(example)
    carried = DType.FP32 if expected.dtype is DType.BOOL else expected.dtype
    carried = DType.FP16 if is_half else carried
    argument = b.variable(name, carried, expected.shape or (1,))
    b.sizes.learn(argument)
    with b.exact():
        b.values[node] = (
            b.empty(expected.dtype, expected.shape)
            if 0 in expected.shape
            else reshape(b.cast(argument, expected.dtype), expected.shape)
        )
    if is_static(*argument.shape):
        return Feature(name, carried, argument.shape), argument

    ranges = []
    for axis, size in enumerate(argument.shape):
        lower, upper = b.sizes.bounds(size)
        if upper == math.inf:
            raise PippinError(
                f"Axis {axis} of {name} has no upper bound, and Core ML needs one. Give its Dim a"
                ' maximum, as in Dim("batch", max=64).'
            )
        ranges.append((max(1, int(lower)), int(upper)))
    # A size that depends on the data has no example, and an example may lie outside listed sizes.
    sizes = (size if isinstance(size, int) else size.subs(usual) for size in argument.shape)
    default = tuple(
        min(max(lower, int(size) if is_static(plain(size)) else lower), upper)
        for size, (lower, upper) in zip(sizes, ranges, strict=True)
    )
    return Feature(name, carried, default, ranges=tuple(ranges)), argument


def _declare_number(b: Interpreter, name: str, node: fx.Node) -> tuple[Feature, Value]:
    argument = b.variable(name, DType.INT32, (1,))
    number = b.values[node] = b.sizes.resolve(node.meta["val"])
    if not b.sizes.knows(number):
        (symbol,) = number.free_symbols
        offset, factor = (int(number.coeff(symbol, power)) for power in (0, 1))
        shifted = reshape(argument, ()) - offset
        b.sizes.bind(symbol, shifted if factor == 1 else shifted // factor)
    return Feature(name, DType.INT32, (1,)), argument


def _declare_weights(b: Interpreter, capture: Capture) -> None:
    """Tied weights become one constant."""
    by_storage: dict[object, Value] = {}
    for node, (name, tensor) in capture.weights.items():
        if node.users:
            key = (tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride())
            if key not in by_storage:
                by_storage[key] = b.constant(tensor, name)
            b.values[node] = by_storage[key]


def _require_feature_shape(b: Interpreter, node: fx.Node) -> None:
    example = node.meta.get("val")
    if not isinstance(example, torch.Tensor) or node in b.refusals:
        return
    shape = b.expected(example).shape
    if len(shape) > MAX_RANK:
        b.refuse(node, too_many_axes(shape, "an input or output"))
    elif 0 in shape and not is_static(*shape):
        reason = "an input or output is always empty, and has a flexible size too"
        b.refuse(node, Unsupported(reason, "Leave it out."))


def _as_feature(b: Interpreter, result: Value | sympy.Basic) -> Value:
    value = b.value(result)
    value = reshape(value, value.shape or (1,))
    return b.cast(value, DType.FP32) if value.dtype is DType.BOOL else value


def _fixed_feature(name: str, value: Value) -> Feature:
    return Feature(name, value.dtype, value.shape if is_static(*value.shape) else ())
