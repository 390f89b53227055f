"""Interval analysis: the range of values that each tensor can hold, whatever the inputs."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from pippin.package.constant import Constant
from pippin.package.flow import MOVES, Flow
from pippin.package.program import Function, Operand, Operation, tensor_type
from pippin.package.types import DType, TensorType

# Reading a larger constant takes time, and it is a weight.
_LARGEST_READ = 1 << 16


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    is_whole: bool = False
    """Whether every value is an integer."""

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    @property
    def smallest(self) -> float:
        """The least magnitude."""
        return max(self.low, -self.high, 0)


SELECTING = frozenset({
    *MOVES, "select", "pad", "fill", "fill_like", "max_pool", "reduce_max", "reduce_min", "topk",
    "maximum", "minimum", "upsample_nearest_neighbor", "resize_nearest_neighbor", "band_part",
    "pixel_shuffle", "pixel_unshuffle", "depth_to_space", "space_to_depth", "sliding_windows",
})  # fmt: skip
"""Each element of the result is one of an operand's, or zero."""
AVERAGING = frozenset({"reduce_mean", "avg_pool", "upsample_bilinear", "resize_bilinear", "resize"})
_DATA = ("x", "y", "values", "a", "b", "update", "value", "constant_val")
_ADDS_ZEROS = ("pad", "band_part", "avg_pool")
_FIXED = {
    **dict.fromkeys(("sigmoid", "sigmoid_hard", "softmax"), Interval(0, 1)),
    **dict.fromkeys(("tanh", "sin", "cos", "erf", "softsign", "l2_norm"), Interval(-1, 1)),
    **dict.fromkeys(("silu", "gelu"), Interval(-0.3)),
    **dict.fromkeys(("softplus", "reduce_sum_square", "reduce_l1_norm"), Interval(0)),
    **dict.fromkeys(("reduce_l2_norm", "rsqrt", "shape"), Interval(0)),
    "atan": Interval(-2, 2),
    "sign": Interval(-1, 1, True),
    "one_hot": Interval(0, 1, True),
}
_INCREASING: dict[str, Callable[[float], float]] = {
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: min(max(x, 0), 6),
    "exp": lambda x: math.exp(x) if x < 700 else math.inf,
    "exp2": lambda x: 2**x if x < 1000 else math.inf,
    "log": lambda x: math.log(x) if x > 0 else -math.inf,
    "sqrt": lambda x: math.sqrt(max(x, 0)),
    "floor": lambda x: float(np.floor(x)),
    "ceil": lambda x: float(np.ceil(x)),
    "round": lambda x: float(np.round(x)),
}
_PICKS_INDICES = ("reduce_argmax", "reduce_argmin", "argsort", "topk")


class Bounds:
    """Maps each operand of a function to its `Interval`."""

    def __init__(self, function: Function, flow: Flow, inputs: Mapping[str, Interval]) -> None:
        self._known: dict[Operand, Interval] = {
            each: inputs[each.name] for each in function.inputs if each.name in inputs
        }
        for op in flow.ops:
            for output in op.outputs:
                if isinstance(output.type, TensorType) and output.type.dtype is not DType.BOOL:
                    found = self._of_result(op, output.type.dtype)
                    is_whole = found.is_whole or output.type.dtype.is_integer
                    self._known[output] = found._replace(is_whole=is_whole)

    def __getitem__(self, operand: Operand) -> Interval:
        if operand not in self._known:
            self._known[operand] = _of_source(operand)
        return self._known[operand]

    def _of_result(self, op: Operation, dtype: DType) -> Interval:
        if op.type in _FIXED:
            return _FIXED[op.type]
        if op.type in _PICKS_INDICES and dtype.is_integer:
            count = tensor_type(op.operand("x")).shape[op.literal("axis", -1)]
            if op.type != "topk" or op.outputs[0].tensor.dtype.is_float:
                return Interval(0, count - 1 if count else math.inf)
            return Interval()
        data = [self[operand] for name in _DATA for operand in op.inputs.get(name, ())]
        if not data:
            return Interval()
        x, y = data[0], data[-1]
        is_whole = x.is_whole and y.is_whole
        match op.type:
            case "maximum":
                return Interval(max(x.low, y.low), max(x.high, y.high), is_whole)
            case "minimum":
                return Interval(min(x.low, y.low), min(x.high, y.high), is_whole)
            case kind if kind in SELECTING or kind in AVERAGING:
                hull = _hull(*data, *[Interval(0, 0, True)] * (kind in _ADDS_ZEROS))
                return hull._replace(is_whole=False) if kind in AVERAGING else hull
            case kind if kind in _INCREASING:
                keeps_whole = x.is_whole and kind in ("relu", "relu6", "floor", "ceil", "round")
                return Interval(_INCREASING[kind](x.low), _INCREASING[kind](x.high), keeps_whole)
            case "cast":
                return _hull(x, Interval(0, 0, True)) if dtype.is_integer else x
            case "clip":
                ends = self[op.operand("alpha")], self[op.operand("beta")]
                low, high = (min(max(end, ends[0].low), ends[1].high) for end in x[:2])
                return Interval(low, high, _hull(x, *ends).is_whole)
            case "abs":
                return Interval(x.smallest, x.largest, is_whole)
            case "add":
                return _sum(x, y)
            case "sub":
                return _sum(x, Interval(-y.high, -y.low, y.is_whole))
            case "square" | "mul" if len(set(op.operands())) == 1:
                return Interval(x.smallest * x.smallest, x.largest * x.largest, is_whole)
            case "mul":
                return _product(x, y)
            case "real_div" if y.smallest:
                return _product(x, Interval(1 / y.high, 1 / y.low))
            case "floor_div" if y.low > 0:
                quotient = _product(x, Interval(1 / y.high, 1 / y.low))
                return Interval(quotient.low - 1, quotient.high, is_whole)
            case "reduce_sum" | "cumsum":
                return _product(x, Interval(0, terms(op), True))
        return Interval()


def terms(reduction: Operation) -> float:
    """How many elements go into each result. Infinite where a size is flexible."""
    shape = tensor_type(reduction.operand("x")).shape
    is_scan = reduction.type == "cumsum"
    axes = [reduction.literal("axis", 0)] if is_scan else reduction.literal("axes")
    sizes = shape if axes is None else (shape[axis] for axis in axes)
    return math.prod(size or math.inf for size in sizes)


def _of_source(operand: Operand) -> Interval:
    dtype = operand.type.dtype if isinstance(operand.type, TensorType) else DType.STRING
    if dtype is DType.BOOL:
        return Interval(0, 1, True)
    is_number = dtype.is_float or dtype.is_integer
    if not (isinstance(operand, Constant) and is_number and 0 < operand.size <= _LARGEST_READ):
        return Interval(is_whole=dtype.is_integer)
    values = operand.array()
    low, high = float(values.min()), float(values.max())
    if math.isnan(low):
        return Interval()
    return Interval(low, high, bool((values == np.floor(values)).all()))


def _hull(*intervals: Interval) -> Interval:
    lows, highs, wholes = zip(*intervals, strict=True)
    return Interval(min(lows), max(highs), all(wholes))


def _sum(x: Interval, y: Interval) -> Interval:
    low, high = x.low + y.low, x.high + y.high
    return Interval() if math.isnan(low - high) else Interval(low, high, x.is_whole and y.is_whole)


def _product(x: Interval, y: Interval) -> Interval:
    corners = [a * b if a and b else 0 for a in x[:2] for b in y[:2]]
    return Interval(min(corners), max(corners), x.is_whole and y.is_whole)
