"""An ML Program as plain data: what the compiler makes, and the runtime and checker read.

It follows `MIL.proto`, except that there are no `const` ops: an op holds its constants itself,
however the file binds them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pippin.package.constant import Constant
from pippin.package.interface import Interface
from pippin.package.suppression import Suppression
from pippin.package.types import StateType, Target, TensorType, Type


@dataclass(frozen=True, slots=True)
class Origin:
    """The PyTorch call that an op came from."""

    module: str = ""
    source: str = ""
    """The user's file and line."""
    call: str = ""
    """The name of the node in the captured graph."""
    site: str = field(default="", compare=False)
    """The whole path and line of the innermost code, which may be a library's. It is not stored."""


@dataclass(eq=False, slots=True)
class Variable:
    """An input of a function or block, or the result of an op."""

    name: str
    type: Type

    @property
    def tensor(self) -> TensorType:
        """The type of a variable known to be a tensor, or a state holding one."""
        found = self.type.tensor if isinstance(self.type, StateType) else self.type
        if not isinstance(found, TensorType):
            raise TypeError(f"{self.name} is not a tensor")
        return found


Operand = Variable | Constant


def tensor_type(operand: Operand) -> TensorType:
    return operand.type if isinstance(operand, Constant) else operand.tensor


@dataclass(eq=False, slots=True)
class Operation:
    type: str
    inputs: dict[str, tuple[Operand, ...]]
    """Only variadic parameters, such as the `values` of `concat`, have several operands."""
    outputs: list[Variable]
    blocks: list["Block"] = field(default_factory=list)
    origin: Origin = Origin()

    @property
    def name(self) -> str:
        return self.outputs[0].name if self.outputs else self.type

    def operands(self) -> Iterator[Operand]:
        for operands in self.inputs.values():
            yield from operands

    def operand(self, parameter: str) -> Operand:
        return self.inputs[parameter][0]

    def literal(self, parameter: str, default: Any = None) -> Any:
        """A small constant parameter as Python values; `default` if it is absent or computed."""
        (operand, *_) = self.inputs.get(parameter) or (None,)
        return operand.array().tolist() if isinstance(operand, Constant) else default


@dataclass(eq=False, slots=True)
class Block:
    operations: list[Operation]
    outputs: list[Operand]
    inputs: list[Variable] = field(default_factory=list)
    """Loop variables. The top block of a function has none."""

    def walk(self) -> Iterator[Operation]:
        """Every op in order, each followed by those of its nested blocks."""
        for operation in self.operations:
            yield operation
            for block in operation.blocks:
                yield from block.walk()


@dataclass(eq=False, slots=True)
class Function:
    opset: str
    inputs: list[Variable]
    """States included."""
    block: Block
    interface: Interface
    """What the model description says of this function, which need not agree with it."""

    def variables(self) -> Iterator[Variable]:
        yield from self.inputs
        for operation in self.block.walk():
            yield from operation.outputs
            for block in operation.blocks:
                yield from block.inputs


@dataclass(eq=False, slots=True)
class Model:
    """All that a package holds."""

    target: Target
    functions: dict[str, Function]
    default_function: str = "main"
    author: str = ""
    license: str = ""
    description: str = ""
    version: str = ""
    user_metadata: dict[str, str] = field(default_factory=dict)
    attachments: dict[str, bytes] = field(default_factory=dict)
    """Files that travel inside the package, such as a tokenizer, by relative path."""
    stages: list["Model"] = field(default_factory=list)
    """The models of a pipeline, in order. Its one function then has only an interface."""
    suppression: Suppression | None = None
    """What this model is, if it is such a stage. Its one function then has only an interface."""

    def programs(self) -> dict[str, Function]:
        """The functions that have ops, by name. A stage's are under its number, as in "1/main"."""
        if not self.stages:
            return {} if self.suppression else self.functions
        return {
            f"{number}/{name}": function
            for number, stage in enumerate(self.stages, 1)
            for name, function in stage.programs().items()
        }

    @property
    def is_compressed(self) -> bool:
        types = (op.type for function in self.programs().values() for op in function.block.walk())
        return any(kind.startswith("constexpr_") and kind != "constexpr_cast" for kind in types)

    def constants(self) -> list[Constant]:
        """Every constant of every function and stage, once each."""
        found: list[Constant] = []
        for function in self.programs().values():
            operands = list(function.block.outputs)
            for operation in function.block.walk():
                operands += operation.operands()
                operands += (output for block in operation.blocks for output in block.outputs)
            found += (operand for operand in operands if isinstance(operand, Constant))
        return list(dict.fromkeys(found))
