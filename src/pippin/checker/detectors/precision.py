"""Arithmetic that runs, and gives other numbers than its author expects."""

import math
from collections.abc import Iterator

import numpy as np

from pippin.checker.declarations import declaration
from pippin.checker.detectors.registry import in_function
from pippin.checker.graph import (
    ATTENTION,
    Graph,
    inline,
    numbers,
    operand_type,
    result_type,
    tensor,
)
from pippin.checker.rules import Hit, Hits
from pippin.package.flow import GATHERS, MOVES, VIEWS, Flow
from pippin.package.program import Operand, Operation
from pippin.package.signature import Signatures, leaves
from pippin.package.types import DType

_COMPARISONS = ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")
_EXACT_FP16_INTEGERS = 2048
_FURTHEST_BACK = 10
_BOUNDED_BY = {
    **dict.fromkeys(("concat", "stack"), ("values",)),
    "clip": ("alpha", "beta"),
    "mod": ("y",),
    "range_1d": ("start", "end"),
    "select": ("a", "b"),
}
_SMALL_STEP, _FAILED_STEP = 0.01, np.float32(1e-6)


def _in_fp16(graph: Graph, *types: str) -> Iterator[Operation]:
    return (op for op in graph.of(*types) if operand_type(op).dtype is DType.FP16)


def _is_all(op: Operation, parameter: str, value: float) -> bool:
    values = numbers(op, parameter)
    return values is not None and values.size > 0 and bool((values == value).all())


@in_function("W-EPS")
def default_epsilons(graph: Graph) -> Hits:
    for op in graph.of("inverse", "log", "rsqrt"):
        default = (declaration(op.type, graph.target) or {})["epsilon"].default
        epsilon = numbers(op, "epsilon")
        stored = default if epsilon is None else np.array(default).astype(epsilon.dtype)
        if stored and (epsilon is None or (epsilon == stored).all()):
            yield Hit(f"it adds the default epsilon {default:.0e} to its input", op)


@in_function("W-EPS-NORM")
def norm_epsilons(graph: Graph) -> Hits:
    for op in graph.of("batch_norm", "instance_norm", "l2_norm", "layer_norm"):
        if "epsilon" not in op.inputs:
            yield Hit("its epsilon is left to the default", op, certain=False)
        elif operand_type(op, "epsilon").dtype is DType.FP16 and _is_all(op, "epsilon", 0):
            yield Hit("its fp16 epsilon is 0", op, certain=op.type != "batch_norm")


@in_function("W-RMS")
def mean_squares(graph: Graph) -> Hits:
    for op in _in_fp16(graph, "reduce_mean"):
        if squared(graph, op.operand("x")):
            yield Hit("it averages fp16 squares", op)


def squared(flow: Flow, operand: Operand) -> Operand | None:
    """What it is the square of."""
    op = flow.producer(operand, "square", "pow", "mul")
    is_square = op and (
        op.type == "square"
        or (op.type == "pow" and _is_all(op, "y", 2))
        or (op.type == "mul" and op.operand("x") is op.operand("y"))
    )
    return op.operand("x") if op and is_square else None


@in_function("W-SOFTPLUS")
def softplus(graph: Graph) -> Hits:
    for op in _in_fp16(graph, "softplus"):
        yield Hit(f"it is in fp16, and `{graph.units}` allows the Neural Engine", op)


@in_function("W-LSE")
def log_sum_exp(graph: Graph) -> Hits:
    for op in _in_fp16(graph, "reduce_log_sum_exp"):
        if not _is_shifted(graph, op.operand("x")):
            yield Hit("its fp16 input is not shifted by its maximum", op)


@in_function("W-LOGSOFTMAX")
def unshifted_exponentials(graph: Graph) -> Hits:
    for op in _in_fp16(graph, "log"):
        if graph.producer(graph.behind(op.operand("x"), VIEWS), "softmax"):
            yield Hit("it takes the log of an fp16 `softmax`", op)
    for op in _in_fp16(graph, "cumsum"):
        exponential = graph.producer(op.operand("x"), "exp")
        if exponential and not _is_shifted(graph, exponential.operand("x")):
            yield Hit("it sums fp16 exponentials that are not shifted", op)


def _is_shifted(graph: Graph, operand: Operand) -> bool:
    difference = graph.producer(operand, "sub")
    return bool(difference and graph.producer(graph.behind(difference.operand("y")), "reduce_max"))


@in_function("W-POW2")
def powers_of_two(graph: Graph) -> Hits:
    for op in graph.of("pow"):
        if operand_type(op, "y").dtype.is_float and _is_all(op, "x", 2):
            yield Hit("its base is the constant 2", op)


@in_function("W-INT-FP16")
def integers_in_fp16(graph: Graph) -> Hits:
    for op in graph.of("cast"):
        dtypes = operand_type(op).dtype, result_type(op).dtype
        if dtypes == (DType.INT32, DType.FP16):
            if not _is_small(graph, op.operand("x")) and not _is_distance_bias(graph, op):
                yield Hit("it casts int32 values to fp16", op)
        elif dtypes == (DType.FP16, DType.INT32):
            if read := graph.producer(graph.behind(op.operand("x")), "read_state"):
                users = graph.users[read.operand("input")]
                written = [each.operand("data") for each in users if "data" in each.inputs]
                is_lossy = not written or not all(_is_small(graph, each) for each in written)
            else:
                is_lossy = any(reader.type in GATHERS for reader in graph.after(op))
            if is_lossy:
                yield Hit("it takes integers from fp16 values", op)


def _is_distance_bias(graph: Graph, cast: Operation) -> bool:
    """Whether it gives differences of positions to attention alone, as ALiBi does."""
    steps = (*VIEWS, "minimum", "maximum", "clip", "abs")
    if not graph.producer(graph.behind(cast.operand("x"), steps), "sub"):
        return False
    passing = (*MOVES, "mul", "add", "select", "cast")
    reached = graph.descendants([cast], lambda op: op.type in passing)
    ends = {op.type for op in reached}.difference(passing)
    return bool(ends) and ends <= {"softmax", ATTENTION}


def _is_small(graph: Graph, operand: Operand) -> bool:
    """Whether it is known to hold only integers that fp16 has."""
    return _magnitude(graph, operand, _FURTHEST_BACK) <= _EXACT_FP16_INTEGERS


def _magnitude(graph: Graph, operand: Operand, steps: int) -> float:
    """A bound on a tensor's values, from the few ops before it."""
    dtype, values, op = tensor(operand).dtype, inline(operand), graph.producer(operand)
    if values is not None and values.dtype.kind != "U":
        return float(np.abs(values.astype(float)).max(initial=0))
    if op is None and operand.name in _byte_inputs(graph):
        return 255
    if op is None and "mask" in operand.name.lower():
        return 1
    most = math.inf if dtype.is_float else 2.0**dtype.bits
    if op is None or not steps:
        return most

    def of(*names: str) -> float:
        given = (each for name in names for each in op.inputs[name])
        return max((_magnitude(graph, each, steps - 1) for each in given), default=math.inf)

    if op.type in (*VIEWS, *GATHERS, "cast", "round", "floor", "reduce_max", "reduce_min"):
        return min(most, of("x"))
    if names := _BOUNDED_BY.get(op.type):
        return min(most, of(*names))
    if op.type == "mul":
        return min(most, max(of("x"), 1) * max(of("y"), 1))
    if op.type == "cumsum" and (axis := numbers(op, "axis")) is not None:
        length = tensor(operand).shape[int(axis.item())]
        return min(most, of("x") * length) if length else most
    if op.type == "floor_div" and (divisor := numbers(op, "y")) is not None and divisor.all():
        return of("x") / np.abs(divisor.astype(float)).min(initial=math.inf) + 1
    if op.type == "sub" and (whole := graph.producer(op.operand("y"), "mul")):
        # A remainder: x - (x - least) // period * period.
        quotient = graph.producer(whole.operand("x"), "floor_div")
        if quotient and quotient.operand("y") is whole.operand("y"):
            period, shifted = _magnitude(graph, whole.operand("y"), 0), quotient.operand("x")
            if shifted is op.operand("x"):
                return period
            if (shift := graph.producer(shifted, "sub")) and shift.operand("x") is op.operand("x"):
                return period + _magnitude(graph, shift.operand("y"), 0)
    return min(most, of("x") + of("y")) if op.type in ("add", "sub") else most


def _byte_inputs(graph: Graph) -> set[str]:
    """The inputs that are 8-bit integers in PyTorch, and travel as int32."""
    stored = Signatures.read(graph.model)
    signatures = stored.functions.values() if stored else ()
    trees = (tree for each in signatures for tree in each.arguments.values())
    given = (leaf for tree in trees for leaf in leaves(tree))
    return {leaf.feature for leaf in given if leaf.dtype in ("int8", "uint8")}


@in_function("W-THRESH")
def narrowed_comparisons(graph: Graph) -> Hits:
    for op in _in_fp16(graph, *_COMPARISONS):
        casts = (graph.producer(graph.behind(each, VIEWS), "cast") for each in op.operands())
        if any(cast and operand_type(cast).dtype is DType.FP32 for cast in casts):
            yield Hit("it compares a value that was just cast from fp32 to fp16", op)


@in_function("W-RANGE")
def small_steps(graph: Graph) -> Hits:
    for op in graph.of("range_1d"):
        step = numbers(op, "step")
        if step is not None and step.size == 1 and 0 < (size := abs(step.item())) < _SMALL_STEP:
            yield Hit(f"its step is {step.item():.2g}", op, certain=bool(size <= _FAILED_STEP))


@in_function("W-NAN-ANE")
def nan_markers(graph: Graph) -> Hits:
    for op in _in_fp16(graph, "equal", "not_equal"):
        if op.operand("x") is op.operand("y"):
            yield Hit("it tests for NaN", op)
    for op in graph.of("select", "fill", "fill_like"):
        values = (numbers(op, name) for name in ("a", "b", "value"))
        is_marked = any(each is not None and np.isnan(each).any() for each in values)
        if is_marked and result_type(op).dtype is DType.FP16:
            yield Hit("it writes NaN", op)


@in_function("W-QUANT0")
def zero_scales(graph: Graph) -> Hits:
    for op in graph.of(
        "constexpr_affine_dequantize", "constexpr_blockwise_shift_scale", "quantize"
    ):
        scales = numbers(op, "scale")
        if scales is not None and not (abs(scales.astype(float)) > 0).all():
            yield Hit("it has a scale that is 0 or NaN", op)
