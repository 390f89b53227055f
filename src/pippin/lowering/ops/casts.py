"""Changes of dtype. A cast that loses digits in PyTorch loses them here too."""

import math
from typing import Any

import torch
from torch import fx, ops

from pippin.lowering import formulas, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.emitter import EAGER_SIZE
from pippin.lowering.registry import lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Value
from pippin.package.types import DType

aten, prims = ops.aten, ops.prims


@lowers(aten.to, aten._to_copy, aten.type_as, prims.convert_element_type, fold=False)
def to(b: Builder, x: Value, *_: Any) -> Value:
    source, wanted = b.source_dtype, b.result.torch_dtype
    if wanted == torch.bfloat16 and _holds_bfloat16(b.node.graph):
        # In such a model bfloat16 is a way to store weights, and all is computed in fp32.
        wanted = torch.float32
    if source == wanted:
        return x
    if x.unexpanded is not None:
        return shapes.expand(to(b, x.unexpanded), x.shape)
    is_rounded = wanted.is_floating_point and wanted.itemsize < 4
    if x.is_constant:
        # A weight that only widens stays the same constant, and so is stored once.
        is_weight = x.dtype is DType.FP32 and shapes.volume(x.shape) > EAGER_SIZE
        if is_weight and wanted == torch.float32:
            return x
        if wanted not in (torch.int32, torch.int64) or x.dtype is DType.INT32:
            return b.fold(lambda data: data.to(wanted), x, shape=x.shape, dtype=b.result.dtype)
    if b.result.dtype is DType.INT32 and _is_logarithm(x):
        # Position buckets cast log(0), whose result is undefined, and then discard it.
        x = b.where(formulas.isinf(x), 0, x)
    if not is_rounded or x.dtype is DType.BOOL:
        return b.cast(x, b.result.dtype)
    if wanted == torch.float16:
        return b.emit("cast", x=b.emit("cast", x=x, dtype="fp16"), dtype="fp32")
    if wanted != torch.bfloat16:
        raise Unsupported(f"Core ML has no {wanted}", "Use float16, or pass compress=.")
    return _round_to_bfloat16(b.cast(x, DType.FP32))


def _is_logarithm(x: Value) -> bool:
    """Whether a value is a logarithm, or one that is scaled and shifted."""
    while inputs := x.made_by("mul", "real_div", "add", "sub"):
        x = inputs["x"]
    return x.made_by("log") is not None


def _holds_bfloat16(graph: fx.Graph) -> bool:
    examples = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    return any(getattr(example, "dtype", None) == torch.bfloat16 for example in examples)


def _round_to_bfloat16(x: Value) -> Value:
    """Rounds to a multiple of the last place. An exponent off by one there changes nothing."""
    b = x.builder
    with b.exact():
        exponent = b.unary("floor", b.unary("log", abs(x)) / math.log(2))
        step = b.unary("exp2", formulas.clamp(exponent - 7, -126, 120))
        return formulas.round_to_even(x / step) * step


@lowers(aten.view.dtype, aten.view_copy.dtype, prims.view_of_dtype)
def reinterpret(b: Builder, x: Value, _: Any) -> Value:
    source, wanted = b.source_dtype, b.result.torch_dtype
    are_integers = b.result.dtype is DType.INT32 and x.dtype is not DType.FP32
    if source == wanted or (are_integers and source.itemsize == wanted.itemsize):
        return x
    raise Unsupported(
        f"Core ML cannot read the bits of {source} as {wanted}", "Convert values with .to()."
    )
