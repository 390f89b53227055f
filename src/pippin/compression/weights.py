"""Find a model's weights, and see each as a matrix with a row for each output channel."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from pippin.package.constant import CHUNK_ELEMENTS, Constant
from pippin.package.names import legal
from pippin.package.program import Model, Operand, Operation, Variable
from pippin.package.types import DType, Target

FEWEST_ELEMENTS = 1024
# For each column. The widest layers have 8.
_ROWS_OF_A_HEAD = 12

_PARAMETERS = {
    "linear": ["weight"],
    "conv": ["weight"],
    "conv_transpose": ["weight"],
    "matmul": ["x", "y"],
    "gather": ["x"],
    "lstm": ["weight_ih", "weight_hh", "weight_ih_back", "weight_hh_back"],
    "gru": ["weight_ih", "weight_hh"],
    "rnn": ["weight_ih", "weight_hh"],
}


@dataclass(frozen=True)
class Axes:
    """The axes of a weight that make the rows and the columns of its matrix."""

    rows: tuple[int, ...]
    """Output channels last, after any axes that stack several matrices."""
    columns: tuple[int, ...]
    """Input channels first, then a kernel's axes."""


@dataclass(frozen=True)
class Use:
    operation: Operation
    parameter: str
    axes: Axes


@dataclass(eq=False)
class Weight:
    constant: Constant
    target: Target
    uses: list[Use] = field(default_factory=list)

    @property
    def name(self) -> str:
        """With the dots that saving took out of it, as far as its modules tell."""
        name = self.constant.name or self.uses[0].operation.name
        for module in self.modules:
            if "." not in name and name.startswith(head := legal(f"{module}.")):
                return f"{module}.{name.removeprefix(head)}"
        return name

    @property
    def role(self) -> tuple[str, tuple[int, ...]]:
        """What it has in common with its likes in repeated layers."""
        return re.sub(r"\d+", "", self.name), self.constant.shape

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (use.operation.origin.module for use in self.uses))))

    @property
    def paths(self) -> list[str]:
        """The names that a rule may know it by."""
        return [self.name, *self.modules]

    @property
    def axes(self) -> Axes:
        """A weight with several uses suits its product rather than its lookup."""
        return min(self.uses, key=lambda use: use.operation.type == "gather").axes

    @property
    def is_looked_up(self) -> bool:
        return any(use.operation.type == "gather" for use in self.uses)

    @property
    def is_vocabulary(self) -> bool:
        """Whether it is a table or a head, with a row for each token."""
        return self.is_looked_up or self.rows >= _ROWS_OF_A_HEAD * self.columns

    @property
    def outputs(self) -> int:
        return self.constant.shape[self.axes.rows[-1]]

    @property
    def inputs(self) -> int:
        return self.constant.shape[self.axes.columns[0]]

    @property
    def columns(self) -> int:
        return math.prod(self.constant.shape[axis] for axis in self.axes.columns)

    @property
    def rows(self) -> int:
        return self.constant.size // self.columns

    def matrices(self, together: int = 1, elements: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        """The matrix in float32, in bounded pieces that each have a multiple of `together` rows."""
        axes, shape = self.axes, self.constant.shape
        if axes.rows[0] == 0:
            multiple = together if len(axes.rows) == 1 else 1
            step = max(1, elements // math.prod(shape[1:]) // multiple) * multiple
            pieces = _regrouped(self.constant.chunks(), step)
        else:
            pieces = iter([self.constant.array()])
        for piece in pieces:
            tensor = torch.from_numpy(np.require(piece, requirements=["C", "W"]))
            yield tensor.permute(axes.rows + axes.columns).reshape(-1, self.columns).float()

    def restored(self, matrix: torch.Tensor) -> np.ndarray:
        """One of `matrices`, or a tensor like it, as the piece of the weight that it came from."""
        order = self.axes.rows + self.axes.columns
        arranged = matrix.reshape(-1, *(self.constant.shape[axis] for axis in order[1:]))
        return np.ascontiguousarray(arranged.numpy().transpose(np.argsort(order)))

    def tiling(self, channels: int, blocks: int) -> tuple[int, ...]:
        """The shape of a table with so many entries along the output and the input channels."""
        sizes = {axis: self.constant.shape[axis] for axis in self.axes.rows}
        sizes |= {self.axes.rows[-1]: channels, self.axes.columns[0]: blocks}
        return tuple(sizes.get(axis, 1) for axis in range(len(self.constant.shape)))

    def tiled(self, table: np.ndarray, channels: int) -> np.ndarray:
        """A table of (row groups, blocks, ...) with its first two axes in the shape of `tiling`."""
        order = self.axes.rows + self.axes.columns
        shape = self.tiling(channels, table.shape[1])
        arranged = table.reshape(*(shape[axis] for axis in order), *table.shape[2:])
        return np.ascontiguousarray(np.moveaxis(arranged, range(len(order)), order))


def find_weights(models: Sequence[Model]) -> list[Weight]:
    """The dense float constants that are multiplied by or looked up, in order of first use."""
    found: dict[Constant, Weight] = {}
    pinned: set[Operand] = set()
    for model in models:
        for function in model.functions.values():
            # Core ML does not let a block return a compressed constant.
            pinned.update(function.block.outputs)
            cast_from: dict[Operand, Operand] = {}
            for operation in function.block.walk():
                pinned.update(output for block in operation.blocks for output in block.outputs)
                if operation.type.startswith("constexpr_"):
                    pinned.update(operation.operands())
                if operation.type == "cast":
                    cast_from[operation.outputs[0]] = operation.operand("x")
                for parameter in _PARAMETERS.get(operation.type, ()):
                    for operand in operation.inputs.get(parameter, ()):
                        source = cast_from.get(operand, operand)
                        if isinstance(source, Variable) or not _is_large_float(source):
                            continue
                        weight = found.setdefault(source, Weight(source, model.target))
                        axes = _axes(operation, parameter, len(source.shape), model.target)
                        weight.uses.append(Use(operation, parameter, axes))
        found |= {weight.constant: weight for weight in find_weights(model.stages)}
    return [weight for constant, weight in found.items() if constant not in pinned]


def _is_large_float(constant: Constant) -> bool:
    is_float = constant.dtype in (DType.FP16, DType.FP32)
    return is_float and len(constant.shape) >= 2 and constant.size >= FEWEST_ELEMENTS


def _axes(operation: Operation, parameter: str, rank: int, target: Target) -> Axes:
    outputs, inputs = 0, 1
    stacked: tuple[int, ...] = ()
    if operation.type == "conv_transpose":
        outputs, inputs = 1, 0
    elif operation.type in ("matmul", "gather"):
        outputs, inputs = rank - 2, rank - 1
        transposed = operation.literal(f"transpose_{parameter}", False)
        if transposed != (parameter == "y"):
            outputs, inputs = inputs, outputs
        # Older ops have scales along one axis only.
        stacked = tuple(range(rank - 2)) if target >= Target.IOS18 else ()
    others = (axis for axis in range(rank) if axis not in (*stacked, outputs, inputs))
    return Axes((*stacked, outputs), (inputs, *others))


def _regrouped(chunks: Iterator[np.ndarray], step: int) -> Iterator[np.ndarray]:
    waiting: list[np.ndarray] = []
    count = 0
    for chunk in chunks:
        while len(chunk):
            taken, chunk = chunk[: step - count], chunk[step - count :]
            waiting.append(taken)
            count += len(taken)
            if count == step:
                yield _joined(waiting)
                waiting, count = [], 0
    if waiting:
        yield _joined(waiting)


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
