"""How an op is declared: a function whose parameters are those of the MIL op.

A parameter's annotation says in which form the kernel receives it. Whatever a kernel returns is
rounded to the type that the program declares, and refused if an integer does not fit. A kernel
never writes to its operands, and reports a broken rule by raising `ValueError`.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from torch import Tensor

from pippin.package.program import Operation, tensor_type
from pippin.package.types import Target


class Form(Enum):
    TENSOR = auto()
    WIDE = auto()
    EXACT = auto()
    LIST = auto()
    SCALAR = auto()
    CONTEXT = auto()


Wide = Annotated[Tensor, Form.WIDE]
"""fp16 arrives as fp32, and integers as int64."""
Exact = Annotated[Tensor, Form.EXACT]
"""Integers arrive as int64. For kernels that round an fp16 result just once by themselves."""
Results = Sequence[Any]
"""The return type of an op with several results."""

_CONTEXT = ("blocks", "device", "in_place", "trips")

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Parameter:
    name: str
    form: Form
    variadic: bool
    """Declared as `tuple[..., ...]`."""
    required: bool
    default: Any


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    parameters: tuple[Parameter, ...]
    several: bool
    alike: tuple[str, ...]
    """Parameters that must have one dtype."""
    broadcasts: bool


KERNELS: dict[str, dict[Target, Kernel]] = defaultdict(dict)
"""Each op's versions, by the release that brought them."""


def op(
    name: str = "",
    since: Target = Target.IOS15,
    alike: tuple[str, ...] = (),
    broadcasts: bool = False,
) -> Callable[[F], F]:
    def register(function: F) -> F:
        signature = inspect.signature(function)
        parameters = tuple(map(_parameter, signature.parameters.values()))
        versions = KERNELS[name or function.__name__]
        assert since not in versions
        versions[since] = Kernel(
            function, parameters, signature.return_annotation == Results, alike, broadcasts
        )
        return function

    return register


def find(operation: Operation, target: Target) -> Kernel:
    """The kernel for an op in an opset, provided that the op's parameters suit it."""
    if operation.type not in KERNELS:
        raise ValueError("Core ML has no such op that Pippin knows of")
    versions = KERNELS[operation.type]
    if target < min(versions):
        raise ValueError(f"it needs {min(versions)}, and the function is for {target}")
    kernel = versions[max(since for since in versions if since <= target)]
    known = 0
    for parameter in kernel.parameters:
        operands = operation.inputs.get(parameter.name, ())
        known += parameter.name in operation.inputs
        if parameter.required and not operands:
            raise ValueError(f"required parameter {parameter.name!r} is missing")
        if len(operands) > 1 and not parameter.variadic:
            raise ValueError(f"parameter {parameter.name!r} has {len(operands)} values")
    if known < len(operation.inputs):
        unknown = operation.inputs.keys() - {parameter.name for parameter in kernel.parameters}
        raise ValueError(f"it has no parameter {min(unknown)!r}")
    if not kernel.several and len(operation.outputs) > 1:
        raise ValueError(f"it has one result, not {len(operation.outputs)}")
    dtypes = {
        tensor_type(operand).dtype
        for name in kernel.alike
        for operand in operation.inputs.get(name, ())
    }
    if len(dtypes) > 1:
        raise ValueError(f"its operands mix {' and '.join(sorted(map(str, dtypes)))}")
    return kernel


def choose(parameter: str, value: str, choices: dict[str, Any]) -> Any:
    """What a mode, given as a string, stands for."""
    if value not in choices:
        raise ValueError(f"{parameter} is {value!r}, and must be one of {list(choices)}")
    return choices[value]


def _parameter(parameter: inspect.Parameter) -> Parameter:
    if parameter.name in _CONTEXT:
        return Parameter(parameter.name, Form.CONTEXT, False, False, None)
    annotation = parameter.annotation
    if variadic := get_origin(annotation) is tuple:
        annotation = get_args(annotation)[0]
    if get_origin(annotation) in (Union, UnionType):
        annotation = get_args(annotation)[0]
    if get_origin(annotation) is Annotated:
        form = get_args(annotation)[1]
    elif get_origin(annotation) is list:
        form = Form.LIST
    else:
        form = Form.SCALAR if annotation in (bool, int, float, str) else Form.TENSOR
    required = parameter.default is parameter.empty
    return Parameter(parameter.name, form, variadic, required, parameter.default)
