"""Removes forms on which devices are reported to fail. Each rewrite names the checker's rule."""

import math
from collections import defaultdict

import numpy as np

from pippin.checker.detectors.layers import is_grouped
from pippin.checker.detectors.precision import squared
from pippin.checker.detectors.reductions import FAILED_LENGTH, is_long_extreme
from pippin.lowering.passes.rewriting import Rewrite, Rewriter, rewrite
from pippin.package.constant import ArrayConstant
from pippin.package.program import Function, Operand, Operation, Variable, tensor_type
from pippin.package.types import DType

_BLOCK = 128
_DEFAULT_EPSILON = float(np.float32(1e-12))


def avoid_device_faults(function: Function) -> None:
    """For a function whose precision is settled."""
    rewrite(function, _REWRITES)


def _extreme_in_blocks(r: Rewriter, op: Operation) -> Operand | None:
    """W-EXTREME-CPU. Only fp16 was tried in the report, so no other dtype is trusted either."""
    if not is_long_extreme(r.flow, op):
        return None
    x, shape = op.operand("x"), tensor_type(op.operand("x")).shape
    axes = sorted(axis % len(shape) for axis in op.literal("axes", range(len(shape))))
    for axis in axes:
        x = _extreme_along(r, op.type, x, axis)
    return x if op.literal("keep_dims") else r.emit("squeeze", x=x, axes=axes)


def _extreme_along(r: Rewriter, op_type: str, x: Operand, axis: int) -> Operand:
    of = tensor_type(x)
    length = of.shape[axis]
    if length is not None and length < FAILED_LENGTH:
        return r.emit(op_type, x=x, axes=[axis], keep_dims=True)
    if length is None or of.size is None:
        if op_type == "reduce_max" or not of.dtype.is_float:
            return r.emit("topk", x=x, k=1, axis=axis, ascending=op_type == "reduce_min")
        # NaN sorts above all else, and has to come out of a minimum too.
        minus = ArrayConstant(-1, of.dtype)
        largest = r.emit("topk", x=r.emit("mul", x=x, y=minus), k=1, axis=axis)
        return r.emit("mul", x=largest, y=minus)
    block = next((n for n in range(FAILED_LENGTH - 1, 7, -1) if length % n == 0), _BLOCK)
    if spare := -length % block:
        x = r.emit("concat", values=(x, r.narrow(x, axis, range(spare))), axis=axis)
    sizes = [size or 1 for size in of.shape]
    before, after = sizes[:axis], sizes[axis + 1 :]
    blocks = (length + spare) // block
    x = r.reshape(x, [math.prod(before), blocks, block, math.prod(after)][: 4 if after else 3])
    x = r.emit(op_type, x=x, axes=[2], keep_dims=True)
    return _extreme_along(r, op_type, r.reshape(x, [*before, blocks, *after]), axis)


def _scalar_by_reshape(r: Rewriter, op: Operation) -> Operand | None:
    """W-RANK0-EXPAND. A reshape is right whichever rank the backend gives the scalar."""
    x = op.operand("x")
    return None if tensor_type(x).shape else r.reshape(x, op.outputs[0].tensor.shape)


def _with_output_shape(r: Rewriter, op: Operation) -> Operand | None:
    """H-CONVT-SHAPE."""
    result = op.outputs[0].tensor
    if "output_shape" not in op.inputs and result.size is not None:
        op.inputs["output_shape"] = (ArrayConstant(np.array(result.shape), DType.INT32),)
    return None


def _unfused_from_groups(r: Rewriter, op: Operation) -> Operand | None:
    """W-GROUPCONV. The fault is in the kernel that fuses an activation, and these are none."""
    x = op.operand("x")
    if not ((conv := r.flow.producer(x, "conv")) and is_grouped(conv)):
        return None
    limits = {"relu": (0,), "relu6": (0, 6), "clip": (op.literal("alpha"), op.literal("beta"))}
    for op_type, limit in zip(("maximum", "minimum"), limits[op.type], strict=False):
        x = r.emit(op_type, x=x, y=ArrayConstant(limit, tensor_type(x).dtype))
    return x


def _nan_test_in_fp32(r: Rewriter, op: Operation) -> Operand | None:
    """W-NAN-ANE."""
    x = op.operand("x")
    if x is not op.operand("y") or tensor_type(x).dtype is not DType.FP16:
        return None
    wide = r.emit("cast", x=x, dtype="fp32")
    return r.emit(op.type, x=wide, y=wide)


def _mean_square_in_fp32(r: Rewriter, op: Operation) -> Operand | None:
    """W-RMS."""
    x = squared(r.flow, op.operand("x"))
    if x is None or tensor_type(x).dtype is not DType.FP16:
        return None
    wide = r.emit("cast", x=x, dtype="fp32")
    mean = r.emit("reduce_mean", **op.inputs | {"x": (r.emit("mul", x=wide, y=wide),)})
    return r.emit("cast", x=mean, dtype="fp16")


def _weights_first(r: Rewriter, op: Operation) -> Operand | None:
    """H-GPU-ATTN. v w' is (w v')', and that is the form of all other attention."""
    values, weights = op.operand("x"), op.operand("y")
    if not (op.literal("transpose_y") and r.flow.producer(weights, "softmax")):
        return None
    if r.flow.producer(values, "softmax"):
        return None
    product = r.emit("matmul", x=weights, y=values, transpose_y=not op.literal("transpose_x"))
    *batch, rows, columns = range(len(product.tensor.shape))
    return r.emit("transpose", x=product, perm=[*batch, columns, rows])


def _own_epsilon(r: Rewriter, op: Operation) -> Operand | None:
    """W-EPS. An epsilon that happens to be Core ML's default is added in plain sight."""
    x, epsilon = op.operand("x"), op.operand("epsilon")
    if tensor_type(x).dtype is not DType.FP32 or op.literal("epsilon") != _DEFAULT_EPSILON:
        return None
    return r.emit("rsqrt", x=r.emit("add", x=x, y=epsilon), epsilon=np.float32(0))


def read_writes_back(function: Function) -> None:
    """H-STATE-ANE-SINK. A value is written as soon as it is made, and its users read the state."""
    operations = function.block.operations
    writes = [op for op in operations if op.type == "write_state"]
    touching: dict[Operand, list[Operation]] = defaultdict(list)
    for op in operations if writes else ():
        for each in {*op.operands(), *op.outputs}:
            touching[each].append(op)
    for write in writes:
        state, data = write.operand("input"), write.operand("data")
        at = operations.index(write)
        makers = (op for op in touching[data] if data in op.outputs)
        waits = map(operations.index, (*makers, *touching[state]))
        start = max((each for each in waits if each < at), default=-1) + 1
        users = [
            op
            for op in touching[data]
            if op.type != "write_state" and data in op.operands() and operations.index(op) >= start
        ]
        if users and isinstance(data, Variable):
            read = Variable("", data.type)
            back = Operation("read_state", {"input": (state,)}, [read], [], write.origin)
            del operations[at]
            operations[start:start] = write, back
            touching[state].append(back)
            for op in users:
                op.inputs = {
                    name: tuple(read if each is data else each for each in given)
                    for name, given in op.inputs.items()
                }


_REWRITES: dict[str, Rewrite] = {
    **dict.fromkeys(("reduce_max", "reduce_min"), _extreme_in_blocks),
    **dict.fromkeys(("relu", "relu6", "clip"), _unfused_from_groups),
    **dict.fromkeys(("equal", "not_equal"), _nan_test_in_fp32),
    "reduce_mean": _mean_square_in_fp32,
    "matmul": _weights_first,
    "rsqrt": _own_epsilon,
    "expand_dims": _scalar_by_reshape,
    "conv_transpose": _with_output_shape,
}
