"""Lowers a whole capture to a function in fp32: its inputs, calls, states and outputs."""

import math
from collections.abc import Mapping
from itertools import zip_longest
from typing import NamedTuple, cast

import sympy
from torch import fx

from pippin.capture.program import Capture
from pippin.errors import PippinError, Refused
from pippin.lowering.high_rank import too_many_axes
from pippin.lowering.interpreter import Interpreter
from pippin.lowering.shapes import reshape
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Value, is_static
from pippin.package.interface import Feature, Interface
from pippin.package.program import Function, Operation, Variable
from pippin.package.types import MAX_RANK, DType, Target


class Lowered(NamedTuple):
    """A function that still needs `finish`."""

    function: Function
    exact: set[Operation]
    """The ops that must stay in fp32."""


def lower(
    capture: Capture, target: Target, sizes: Mapping[sympy.Symbol, int] | None = None
) -> Lowered:
    """Raises `Refused` with every call that cannot be lowered. `sizes` fixes flexible sizes."""
    b = Interpreter(target)
    b.sizes.ranges.update(capture.ranges)
    b.sizes.fixed.update({symbol: sympy.Integer(size) for symbol, size in (sizes or {}).items()})

    inputs = [_declare_input(b, name, node) for name, node in capture.inputs.items()]
    declare_weights(b, capture)
    for state in capture.states:
        try:
            held = b.state(state.name, tuple(state.initial.shape) or (1,))
            b.values[state.before] = reshape(b.read_state(held), state.initial.shape)
        except Unsupported as problem:
            b.refuse(state.before, problem)
    b.run(capture.graph, [*capture.outputs.values(), *(state.after for state in capture.states)])
    for node in (*capture.inputs.values(), *capture.outputs.values()):
        _require_feature_shape(b, node)
    if b.refusals:
        raise Refused(b.refusals.values())

    for state in capture.states:
        held = b.states[state.name]
        b.write_state(held, reshape(b.values[state.after], held.shape))
    outputs = {name: _as_feature(b, b.values[node]) for name, node in capture.outputs.items()}
    b.block.outputs = [value.operand for value in outputs.values()]
    interface = Interface(
        inputs=[feature for feature, _ in inputs],
        outputs=[fixed_feature(name, value) for name, value in outputs.items()],
        states=[fixed_feature(name, value) for name, value in b.states.items()],
    )
    arguments = [*(value for _, value in inputs), *b.states.values()]
    variables = [cast(Variable, value.operand) for value in arguments]
    return Lowered(Function(target.opset, variables, b.block, interface), b.exact_operations)


def _declare_input(b: Interpreter, name: str, node: fx.Node) -> tuple[Feature, Value]:
    """Features have rank 1 or more, and are never bool."""
    example = node.meta["val"]
    expected = b.expected(example)
    carried = DType.FP32 if expected.dtype is DType.BOOL else expected.dtype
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
    default = tuple(
        size if isinstance(size, int) else traced.node.hint
        for size, traced in zip_longest(argument.shape, example.shape)
    )
    return Feature(name, carried, default, ranges=tuple(ranges)), argument


def declare_weights(b: Interpreter, capture: Capture) -> None:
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
    if not hasattr(example, "shape") or node in b.refusals:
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


def fixed_feature(name: str, value: Value) -> Feature:
    return Feature(name, value.dtype, value.shape if is_static(*value.shape) else ())
