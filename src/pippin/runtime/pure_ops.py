"""The ops that a plan may name: those that compute on tensors and numbers, and do nothing else."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

Op = Callable[..., Any]

_WIDEST_INTEGER = 1 << 63
_ARITHMETIC = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_"),
)
NUMBER_OPS: dict[str, Op] = {
    **{f"operator.{name}": getattr(operator, name) for name in _ARITHMETIC},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{
        f"torch.{name}": getattr(torch, name)
        for name in (
            "sym_float",
            "sym_int",
            "sym_ite",
            "sym_max",
            "sym_min",
            "sym_not",
            "_sym_sqrt",
        )
    },
    "round": round,
}

_ATEN_NAME = re.compile(r"aten\.(\w+)\.(\w+)")
_PLAIN_TYPES = {
    *("Tensor", "int", "float", "bool", "complex", "number", "SymInt", "SymBool"),
    *("Optional", "List", "Device", "Generator"),
}
# Text may only choose a variant of the op. So nothing allowed can open a file or print.
_CHOICES = {
    *("UPLO", "approximate", "driver", "equation", "indexing", "interpolation", "mode", "norm"),
    *("ord", "p", "pad_mode", "padding", "padding_side", "reduce", "rounding_mode", "side"),
}
# Private and gradient kernels trust their callers' sizes, and `empty` shows what was in memory.
_UNCHECKED = re.compile(
    r"^_|backward|sparse|empty|cudnn|miopen|mkldnn|fbgemm|^native_|^resize|^set"
)
_CHECKED = re.compile(
    r"_(linalg_\w+|fft_\w+|unique2?|to_copy|unsafe_view|(log_|safe_)?softmax|[cp]dist_forward|conj"
    r"|local_scalar_dense|adaptive_avg_pool\dd|upsample_\w+_aa|upsample_nearest_exact\dd|ctc_loss"
    r"|native_batch_norm_legit_no_training|weight_norm|standard_gamma|sample_dirichlet"
    r"|is_all_true|is_any_true|logcumsumexp)"
    r"|native_(layer|group)_norm|__(and|or|xor|lshift|rshift)__"
)
_ON_NUMBERS = {"sym_size", "sym_numel", "item", "is_nonzero", "_assert_scalar"}


def is_built_in(name: str) -> bool:
    """Any other op is a user's own, which the caller has to supply."""
    return name.startswith("aten.") or name in NUMBER_OPS


def pure_op(name: str) -> Op | None:
    """The built-in op of that name, if it is allowed."""
    if name in NUMBER_OPS:
        return _on_numbers(NUMBER_OPS[name])
    op = aten_op(name)
    return op if op is not None and not op._schema.is_mutable and only_computes(op) else None


def aten_op(name: str) -> OpOverload | None:
    if not (parts := _ATEN_NAME.fullmatch(name)):
        return None
    op = getattr(getattr(torch.ops.aten, parts[1], None), parts[2], None)
    return op if isinstance(op, OpOverload) else None


def only_computes(op: OpOverload) -> bool:
    schema, name = op._schema, op._opname
    if name in _ON_NUMBERS:
        return True
    if "backward" in name or (_UNCHECKED.search(name) and not _CHECKED.fullmatch(name)):
        return False
    slots = [slot for slot in (*schema.arguments, *schema.returns) if slot.name not in _CHOICES]
    types = {word for slot in slots for word in re.findall(r"\w+", str(slot.type))}
    has_result = bool(schema.returns) or any(slot.is_out for slot in schema.arguments)
    # TorchScript's own built-ins share the namespace, and have no kernel.
    return has_result and types <= _PLAIN_TYPES and torch._C._dispatch_has_kernel(op.name())


def _on_numbers(function: Op) -> Op:
    def call(*numbers: Any) -> Any:
        if not all(isinstance(number, int | float) for number in numbers):
            raise TypeError("it takes only numbers")
        # In floats first, where a huge power overflows at once instead of filling the memory.
        if function is operator.pow:
            math.pow(*numbers)
        if function is round and len(numbers) > 1:
            return round(float(numbers[0]), numbers[1])
        result = function(*numbers)
        if isinstance(result, int) and abs(result) > _WIDEST_INTEGER:
            raise OverflowError("the result does not fit in int64")
        return result

    return call
