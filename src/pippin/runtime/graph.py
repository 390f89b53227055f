"""Turns a function into straight-line Python that calls PyTorch kernels, once.

Every decision about an op is taken here, so a prediction only makes the calls. The source holds
nothing but numbered names: all that comes from a package is passed in as an object.
"""

import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from torch import Tensor

from pippin.errors import PippinError
from pippin.package.constant import Constant
from pippin.package.program import Block, Function, Operand, Operation, Variable, tensor_type
from pippin.package.types import DType, Target, TensorType, Type
from pippin.runtime import ops
from pippin.runtime.lifetimes import last_uses, plan_updates
from pippin.runtime.neural_engine import emulated
from pippin.runtime.ops.registry import Form, Kernel, Parameter
from pippin.runtime.packed import USES, Packed
from pippin.runtime.tensors import (
    MAX_LOOP_TRIPS,
    broadcast_within_limit,
    held_as,
    narrow,
    restated,
    widened,
    within_limit,
)
from pippin.runtime.weights import Store, Weight

Observer = Callable[[Operation, tuple[Any, ...]], None]

_OPSETS = {target.opset: target for target in Target}
# Apart from the rules that kernels check, these are what a malformed operand makes PyTorch raise.
_KERNEL_ERRORS = (
    ArithmeticError, AttributeError, BufferError, LookupError, MemoryError, RuntimeError, TypeError,
    ValueError,
)  # fmt: skip


@dataclass(frozen=True)
class Graph:
    code: Callable[..., tuple[Any, ...]]
    source: str
    operations: list[Operation | None]
    """The op that each line of the source runs."""

    def __call__(self, inputs: Sequence[Any], observer: Observer | None) -> tuple[Any, ...]:
        try:
            return self.code(observer, iter(range(MAX_LOOP_TRIPS)), *inputs)
        except _KERNEL_ERRORS as error:
            lines = [
                line
                for frame, line in traceback.walk_tb(error.__traceback__)
                if frame.f_globals is self.code.__globals__
            ]
            if not lines or (operation := self.operations[lines[-1] - 1]) is None:
                raise
            raise _failure(operation, error) from None


def build(function: Function, store: Store, observed: bool) -> Graph:
    if function.opset not in _OPSETS:
        raise PippinError(f"Opset {function.opset!r} is unknown. Pippin runs {list(_OPSETS)}.")
    writer = _Writer(function, store, observed)
    name = writer.block(function.block, function.inputs, ["observer", "trips"], depth=0)
    source = "\n".join(writer.lines)
    exec(compile(source, "<pippin graph>", "exec"), writer.objects)
    return Graph(writer.objects[name], source, writer.operations)


class _Writer:
    def __init__(self, function: Function, store: Store, observed: bool) -> None:
        self.target = _OPSETS[function.opset]
        self.store = store
        self.observed = observed
        self.updates = plan_updates(function.block)
        self.lines: list[str] = []
        self.operations: list[Operation | None] = []
        self.objects: dict[str, Any] = {}
        self.names: dict[Variable, str] = {}
        self.spare_names: list[str] = []
        self.weights: dict[Variable, Weight] = {}
        self.packed: dict[Operand, Packed] = {}
        self.settlers: dict[Type, str] = {}

    def block(self, block: Block, inputs: list[Variable], first: list[str], depth: int) -> str:
        """Writes a block as a Python function, and returns its name."""
        name = f"b{len(self.lines)}"
        self.line(depth, f"def {name}({', '.join([*first, *map(self.define, inputs)])}):")
        for operation, finished in zip(block.operations, last_uses(block), strict=True):
            try:
                self.operation(operation, depth + 1)
            except _KERNEL_ERRORS as error:
                raise _failure(operation, error) from None
            if dead := [self.names.pop(each) for each in finished if each in self.names]:
                self.spare_names += dead
                self.line(depth + 1, f"del {', '.join(dead)}")
        outputs = _tuple(self.operand(output, Form.TENSOR) for output in block.outputs)
        self.line(depth + 1, f"return {outputs}")
        return name

    def operation(self, operation: Operation, depth: int) -> None:
        kernel = ops.find(operation, self.target)
        for output in operation.outputs:
            if isinstance(output.type, TensorType):
                within_limit([1 if size is None else size for size in output.type.shape])
        if operation.type.startswith("constexpr_"):
            self.decode(operation, kernel)
            return
        if self.store.emulate:
            kernel = emulated(operation, kernel)
        if kernel.broadcasts and _may_outgrow_operands(operation):
            shapes = (f"{self.operand(each, Form.TENSOR)}.shape" for each in operation.operands())
            self.line(depth, f"{self.hold(broadcast_within_limit)}({', '.join(shapes)})", operation)
        for view in self.updates.detach.get(operation, ()):
            self.line(depth, f"{self.names[view]} = {self.names[view]}.clone()", operation)
        blocks = [self.block(block, block.inputs, [], depth) for block in operation.blocks]
        context = {
            "blocks": lambda: _tuple(blocks),
            "trips": lambda: "trips",
            "device": lambda: self.hold(self.store.device),
            "in_place": lambda: self.hold(operation in self.updates.in_place),
        }
        arguments = [
            context[each.name]() if each.form is Form.CONTEXT else self.argument(operation, each)
            for each in kernel.parameters
        ]
        call = f"{self.hold(kernel.function)}({', '.join(arguments)})"
        results = [self.define(output) for output in operation.outputs]
        settlers = [self.settler(output.type) for output in operation.outputs]
        if kernel.several:
            self.line(depth, f"{_tuple(results)} = {call}", operation)
            for result, settle in zip(results, settlers, strict=True):
                self.line(depth, f"{result} = {settle}({result})", operation)
        else:
            self.line(
                depth, f"{results[0]} = {settlers[0]}({call})" if results else call, operation
            )
        if self.observed:
            self.line(depth, f"observer({self.hold(operation)}, {_tuple(results)})")

    def decode(self, operation: Operation, kernel: Kernel) -> None:
        """Makes weights of a `constexpr_*` op's results. Nothing is decoded until it is used."""
        weights = {}
        for name, (operand,) in operation.inputs.items():
            if (weight := self.weight(operand)) is None:
                raise ValueError(f"{name} must be a constant")
            weights[name] = weight
        key = (operation.type, *weights.items())
        for index, output in enumerate(operation.outputs):
            decode = _decoder(operation, kernel, weights, index, self.store)
            self.weights[output] = self.store.decoded((key, index), output.tensor, decode)
            if packed := self.store.packed((key, output.type), operation):
                self.packed[output] = packed

    def argument(self, operation: Operation, parameter: Parameter) -> str:
        operands = operation.inputs.get(parameter.name)
        if not operands or (parameter.name == "bias" and _adds_nothing(operation)):
            return self.hold(parameter.default)
        if parameter.variadic:
            return _tuple(self.operand(operand, parameter.form) for operand in operands)
        if operands[0] in self.packed and (operation.type, parameter.name) in USES:
            return self.hold(self.packed[operands[0]])
        return self.operand(operands[0], parameter.form)

    def operand(self, operand: Operand, form: Form) -> str:
        if isinstance(operand, Constant) and form in (Form.LIST, Form.SCALAR):
            return self.hold(_plain(operand.array(), form))
        if form is Form.EXACT:
            form = Form.WIDE if tensor_type(operand).dtype.is_integer else Form.TENSOR
        if (weight := self.weight(operand)) is not None:
            fetch = weight.wide if form is Form.WIDE else weight.tensor
            expression = self.hold(fetch()) if weight.small else f"{self.hold(fetch)}()"
        elif isinstance(operand, Variable) and operand in self.names:
            expression = self.names[operand]
            if form is Form.WIDE and widened(dtype := held_as(operand.tensor.dtype)) is not dtype:
                expression += ".float()" if dtype.is_floating_point else ".long()"
        else:
            raise PippinError(f"{operand.name!r} is used before it is defined.")
        if form is Form.LIST:
            flat = len(tensor_type(operand).shape) == 1
            return f"{expression}{'' if flat else '.flatten()'}.tolist()"
        return f"{expression}.item()" if form is Form.SCALAR else expression

    def weight(self, operand: Operand) -> Weight | None:
        if isinstance(operand, Constant):
            return self.store.constant(operand)
        return self.weights.get(operand)

    def settler(self, declared: Type) -> str:
        if not isinstance(declared, TensorType) or declared.dtype is DType.STRING:
            return ""
        if declared not in self.settlers:
            self.settlers[declared] = self.hold(_settler(declared, self.store))
        return self.settlers[declared]

    def define(self, variable: Variable) -> str:
        """Names are reused, since calls from a frame of thousands can be ten times as slow."""
        if variable not in self.names:
            spare = self.spare_names
            self.names[variable] = spare.pop() if spare else f"v{len(self.names)}"
        return self.names[variable]

    def hold(self, value: Any) -> str:
        name = f"c{len(self.objects)}"
        self.objects[name] = value
        return name

    def line(self, depth: int, text: str, operation: Operation | None = None) -> None:
        self.lines.append(" " * depth + text)
        self.operations.append(operation)


def _adds_nothing(operation: Operation) -> bool:
    """Whether it is a `linear` with the zeros that stand for no bias."""
    if operation.type != "linear" or not isinstance(bias := operation.operand("bias"), Constant):
        return False
    return (
        bias.shape == tensor_type(operation.operand("weight")).shape[:1] and not bias.array().any()
    )


def _may_outgrow_operands(operation: Operation) -> bool:
    """Whether sizes known only at run time could broadcast to a result larger than any operand."""
    result = operation.outputs[0].tensor
    shapes = [tensor_type(operand).shape for operand in operation.operands()]
    return result.size is None and (result.shape not in shapes or result.shape.count(None) > 1)


def _settler(declared: TensorType, store: Store) -> Callable[[Tensor], Tensor]:
    """A function that rounds a result to its declared type, and checks its shape."""
    declared = replace(declared, dtype=store.computed_as(declared.dtype))
    dtype = held_as(declared.dtype)
    rounding = {DType.FP16: Tensor.half, DType.FP32: Tensor.float}.get(declared.dtype)

    @lru_cache(maxsize=64)
    def check(shape: tuple[int, ...]) -> None:
        sizes = zip(within_limit(shape), declared.shape, strict=False)
        if declared.ranked and (
            len(shape) != len(declared.shape) or any(to not in (None, size) for size, to in sizes)
        ):
            raise ValueError(f"the result has shape {tuple(shape)}, but is declared as {declared}")

    def settle(result: Tensor) -> Tensor:
        check(result.shape)
        if result.dtype is dtype:
            return result
        return rounding(result) if rounding else narrow(result, declared.dtype)

    return settle


def _decoder(
    operation: Operation, kernel: Kernel, weights: dict[str, Weight], index: int, store: Store
) -> Callable[[], Tensor]:
    def argument(parameter: Parameter) -> Any:
        if parameter.name not in weights:
            return parameter.default
        if parameter.form in (Form.LIST, Form.SCALAR):
            constant = operation.operand(parameter.name)
            if not isinstance(constant, Constant):
                raise ValueError(f"{parameter.name} must be a plain constant")
            return _plain(constant.array(), parameter.form)
        tensor = weights[parameter.name].once()
        return tensor.to(widened(tensor.dtype)) if parameter.form is Form.WIDE else tensor

    def decode() -> Tensor:
        try:
            results = kernel.function(*map(argument, kernel.parameters))
            settle = _settler(operation.outputs[index].tensor, store)
            return settle(results[index] if kernel.several else results)
        except _KERNEL_ERRORS as error:
            raise _failure(operation, error) from None

    return decode


def _plain(array: Any, form: Form) -> Any:
    return array.reshape(-1).tolist() if form is Form.LIST else array.item()


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def describe_operation(operation: Operation) -> str:
    place = ", ".join(filter(None, (operation.origin.module, operation.origin.source)))
    return f"{operation.type} {operation.name!r}" + (f" ({place})" if place else "")


def _failure(operation: Operation, error: Exception) -> PippinError:
    reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    return restated(error, f"Op {describe_operation(operation)} cannot run: {reason}.")
