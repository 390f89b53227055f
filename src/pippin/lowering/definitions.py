"""What Apple's op definitions allow, with a refusal for what they do not."""

import functools
from typing import Any

import sympy

from pippin.lowering.unsupported import Unsupported
from pippin.package import inference
from pippin.package.inference import Form, Inferred, mil
from pippin.package.types import DType, Target


@functools.cache
def definition(op_type: str, target: Target) -> Any:
    if target < (first := min(inference.versions(op_type), default=target)):
        first = Target(first)
        raise Unsupported(f"Core ML has `{op_type}` only from {first}", f'Pass target="{first}".')
    return inference.definition(op_type, target)


@functools.cache
def accepts(op_type: str, target: Target, parameter: str, dtype: DType) -> bool:
    op = definition(op_type, target)
    declared = op.input_spec.input_types[parameter]
    if not isinstance(declared, mil.input_type.TensorInputType):
        return True
    domain = op.type_domains.get(declared.type_domain_id) or declared.type_domain
    return inference.builtin(dtype) in domain


@functools.cache
def placeholder_size(index: int) -> sympy.Symbol:
    return sympy.Symbol(f"size{index}")


def infer(
    op_type: str, target: Target, inputs: tuple[tuple[str, tuple[Form, ...]], ...]
) -> Inferred:
    definition(op_type, target)
    try:
        return inference.infer(op_type, target, inputs)
    except ValueError as error:
        raise Unsupported(f"Core ML's `{op_type}` rejects this form ({error})") from error
