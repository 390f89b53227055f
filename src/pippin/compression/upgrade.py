"""Move a model to a newer opset, for a format that its own lacks, and keep its meaning."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from pippin.compression.rewriting import Inputs, Inserter, rewritten
from pippin.compression.storage import DerivedConstant
from pippin.errors import PippinError
from pippin.package import bits
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.program import Model, Operand, Operation, tensor_type
from pippin.package.types import DType, Target

_INDEXED = (
    *("gather", "gather_along_axis", "gather_nd"),
    *("scatter", "scatter_along_axis", "scatter_nd"),
)
# Devices require these "optional" parameters. Each value is what the older op did.
_ADDED: dict[Target, dict[str, dict[str, object]]] = {
    Target.IOS16: {
        "gather": {"batch_dims": np.int32(0)},
        "gather_nd": {"batch_dims": np.int32(0)},
        "topk": {"sort": True, "return_indices": True},
    },
    Target.IOS17: {
        **{op: {"validate_indices": False} for op in _INDEXED},
        "reduce_argmax": {"output_dtype": "int32"},
        "reduce_argmin": {"output_dtype": "int32"},
        "topk": {"output_indices_dtype": "int32"},
    },
    Target.IOS18: {"gru": {"reset_after": False}},
}
_REDEFINED = {
    Target.IOS16: ("crop_resize",),
    Target.IOS17: ("crop_resize", "non_maximum_suppression"),
    Target.IOS18: (),
}


def upgraded(model: Model, target: Target) -> Model:
    if model.stages:
        stages = [upgraded(stage, target) for stage in model.stages]
        return replace(model, target=max(model.target, target), stages=stages)
    while model.target < target:
        step = Target(model.target + 1)
        model = rewritten(model, partial(_inputs_in, step))
        model.target = step
        for function in model.functions.values():
            function.opset = step.opset
    return model


def unpacked(op_type: str, inputs: dict[str, Constant]) -> dict[str, Constant]:
    """A palette's or a sparse weight's inputs as iOS 18 takes them: with shapes, not as bytes."""
    if "shape" not in inputs:
        return inputs
    inputs = dict(inputs)
    shape = tuple(inputs.pop("shape").array().tolist())
    name, dtype = "mask", DType.UINT1
    if op_type == "constexpr_lut_to_dense":
        lut = inputs["lut"]
        name, dtype = "indices", DType(f"uint{(lut.size - 1).bit_length()}")
        inputs["lut"] = ArrayConstant(lut.array().reshape(*[1] * len(shape), -1, 1))
    packed = inputs[name]

    def elements() -> list[np.ndarray]:
        data = packed.array()
        return [
            (bits.unpack(data, dtype, math.prod(shape)) if dtype.bits < 8 else data).reshape(shape)
        ]

    return inputs | {name: DerivedConstant(dtype, shape, elements)}


def constants_of(operation: Operation) -> dict[str, Constant]:
    return {name: x for name, (x, *_) in operation.inputs.items() if isinstance(x, Constant)}


def _inputs_in(target: Target, operation: Operation, inserter: Inserter) -> Inputs:
    kind = operation.type
    if kind in _REDEFINED[target]:
        raise _changes(operation, target)
    if target is Target.IOS18 and kind in ("constexpr_lut_to_dense", "constexpr_sparse_to_dense"):
        return {name: (x,) for name, x in unpacked(kind, constants_of(operation)).items()}
    added = dict(_ADDED[target].get(kind, {}))
    if target is Target.IOS16 and kind == "upsample_bilinear":
        added["half_pixel_centers"] = not operation.literal("align_corners", True)
    inputs: Inputs = {name: (ArrayConstant(np.array(value)),) for name, value in added.items()}
    inputs |= operation.inputs
    if target is Target.IOS17 and kind in _INDEXED:
        inputs["indices"] = (_from_zero(operation, inserter),)
    # A size of 0 copies the input's, which iOS 17 counts from the other end.
    if target is Target.IOS17 and kind == "reshape" and 0 in operation.literal("shape", ()):
        ranks = len(tensor_type(operation.operand("x")).shape), len(operation.literal("shape"))
        if ranks[0] != ranks[1]:
            raise _changes(operation, target)
    return inputs


def _from_zero(operation: Operation, inserter: Inserter) -> Operand:
    """From iOS 17, an index cannot count from the end."""
    indices = operation.operand("indices")
    if isinstance(indices, Constant) and (indices.array() >= 0).all():
        return indices
    data = operation.operand("x" if "x" in operation.inputs else "data")
    size = tensor_type(data).shape[operation.literal("axis", 0)]
    if size is None or operation.type.endswith("_nd"):
        raise _changes(operation, Target.IOS17)
    kind, name = tensor_type(indices), f"{operation.name}_indices"
    length, zero = ArrayConstant(size, kind.dtype), ArrayConstant(0, kind.dtype)
    negative = inserter.insert("less", name, replace(kind, dtype=DType.BOOL), x=indices, y=zero)
    wrapped = inserter.insert("add", name, kind, x=indices, y=length)
    return inserter.insert("select", name, kind, cond=negative, a=wrapped, b=indices)


def _changes(operation: Operation, target: Target) -> PippinError:
    return PippinError(
        f"This format needs {target}, where the {operation.type} op {operation.name!r} would mean"
        f" something else. Convert the model again for {target}, or use int8 or a palette."
    )
