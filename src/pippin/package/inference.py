"""Apple's op definitions, asked through coremltools' MIL builder once for each distinct form."""

import functools
import threading
from typing import Any, NamedTuple

import numpy as np

from pippin.package.constant import ArrayConstant
from pippin.package.private_import import coremltools_part
from pippin.package.program import Operand
from pippin.package.types import DType, Target

mil = coremltools_part("converters.mil.mil")
_AppleTarget = coremltools_part("converters.mil._deployment_compatibility").AvailableTarget

MOST_VALUES = 64
"""The largest result whose values are worked out."""

# The MIL builder keeps the current block in a global.
_builder_lock = threading.Lock()
# These need not be constant, yet type inference reads their values.
_ALSO_INSPECTED = {("conv", "weight"), ("conv_transpose", "bias")}


class Form(NamedTuple):
    """All that type inference may know of an operand. Run-time sizes are symbols."""

    dtype: DType
    shape: tuple[Any, ...]
    is_constant: bool = False
    values: tuple[Any, ...] | None = None
    is_state: bool = False


class Inferred(NamedTuple):
    outputs: tuple[Form, ...]
    defaults: dict[str, tuple[Operand, ...]]
    """Devices require these "optional" parameters to be written."""


def versions(op_type: str) -> dict[int, Any]:
    """An op's class in each opset that changed it. Empty if MIL has no such op."""
    return mil.ops.registry.SSAOpRegistry.core_ops.get(op_type, {})


def definition(op_type: str, target: Target) -> Any:
    """Raises `KeyError` if the target has no such op."""
    known = versions(op_type)
    return known[max((each for each in known if each <= target), default=target)]


@functools.lru_cache(maxsize=8192)
def infer(
    op_type: str, target: Target, inputs: tuple[tuple[str, tuple[Form, ...]], ...]
) -> Inferred:
    """Type-checks one op, and gives its results and default parameters. Raises `ValueError`."""
    declared = definition(op_type, target).input_spec.input_types
    with _builder_lock, np.errstate(all="ignore"):
        scratch = mil.Function({}, opset_version=_AppleTarget(target))
        with scratch:
            arguments = {}
            for name, forms in inputs:
                is_inspected = declared[name].const or (op_type, name) in _ALSO_INSPECTED
                made = [_variable(form, is_inspected) for form in forms]
                variadic = isinstance(declared[name], mil.input_type.TupleInputType)
                arguments[name] = made if variadic else made[0]
            try:
                getattr(mil.Builder, op_type)(name=op_type, **arguments)
            except (ValueError, AssertionError, NotImplementedError) as error:
                detail = " ".join(str(error.args[0] if error.args else error).split()).rstrip(".")
                raise ValueError(detail) from error
    op = scratch.operations[-1]
    defaults: dict[str, tuple[Operand, ...]] = {
        name: (ArrayConstant(var.val),) for name, var in op.inputs.items() if name not in arguments
    }
    return Inferred(tuple(map(_form, op.outputs)), defaults)


def builtin(dtype: DType) -> Any:
    return mil.types.string_to_builtin("str" if dtype is DType.STRING else dtype.value)


def _variable(form: Form, must_be_constant: bool) -> Any:
    if form.values is not None:
        array = np.array(form.values, form.dtype.numpy).reshape(form.shape)
        return mil.Builder.const(val=array[()])
    if form.is_constant and must_be_constant:
        # Zero strides: a weight of any size costs nothing here.
        return mil.Builder.const(val=np.broadcast_to(np.ones((), form.dtype.numpy), form.shape))
    element = builtin(form.dtype)
    tensor = mil.types.tensor(element, form.shape) if form.shape else element
    return mil.Var("operand", mil.types.state(tensor) if form.is_state else tensor)


def _form(var: Any) -> Form:
    shape = tuple(size if getattr(size, "free_symbols", None) else int(size) for size in var.shape)
    is_known = var.val is not None and np.size(var.val) <= MOST_VALUES
    values = tuple(np.ravel(var.val).tolist()) if is_known else None
    return Form(DType(mil.types.builtin_to_string(var.dtype)), shape, values=values)
