"""Copies models with their weights changed, and with the ops that make up for that."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from pippin.compression.rewriting import Inputs, Inserter, rewritten
from pippin.compression.rotation.bases import PLAIN, Basis, rotation
from pippin.compression.rotation.changes import Change
from pippin.compression.rotation.spaces import Affine, Space
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.program import Model, Operand, Operation, tensor_type
from pippin.package.types import DType, TensorType

_NO = ArrayConstant(np.bool_(False))


class _Step(NamedTuple):
    """An op whose `x` is the result of the step before."""

    type: str
    result: TensorType
    inputs: dict[str, Operand]


def changed(
    models: Sequence[Model],
    changes: Iterable[Change],
    spaces: Sequence[Space],
    constants: dict[Constant, Constant],
) -> list[Model]:
    """Each function takes and gives what it did. `constants` has each weight's replacement."""
    rewrite = _Rewrite(changes, spaces, constants)
    return [rewritten(model, rewrite) for model in models]


class _Rewrite:
    def __init__(
        self,
        changes: Iterable[Change],
        spaces: Sequence[Space],
        constants: dict[Constant, Constant],
    ) -> None:
        self._constants = constants
        self._changes = {use.operation: each for each in changes for use in each.weight.uses}
        self._held = {value: space.block for space in spaces for value in space.values}
        self._wanted = {port: space.block for space in spaces for port in space.ports}
        self._norms = {op: affine for space in spaces for op, affine in space.norms.items()}
        # Equal constants are one object, and so are stored once.
        self._made: dict[tuple, Constant] = {}
        self._operands = cache(self._operands_of)

    def __call__(self, op: Operation, inserter: Inserter) -> Inputs | Operation:
        inputs = {
            name: tuple(
                self._turned(x, self._wanted.get((op, name), 0), inserter) for x in operands
            )
            for name, operands in op.inputs.items()
        }
        if op in self._norms:
            return self._levelled(op, inputs, self._norms[op])
        if not (change := self._changes.get(op)):
            return inputs
        basis, kind = PLAIN if change.is_folded else change.basis, op.outputs[0].tensor
        if op.type == "linear":
            (x,) = inputs["x"]
            inputs["x"] = (_chain(x, self._steps(x, basis, inserter), inserter),)
            inputs["bias"] = (self._bias(change, op),)
            if not change.evens_rows:
                return inputs
        elif basis is PLAIN:
            return inputs
        operands = {name: operand for name, (operand,) in inputs.items()}
        result = inserter.insert(op.type, op.name, kind, **operands)
        if op.type == "linear":
            steps = [_Step("mul", kind, {"y": self._constant(change.row_scales, kind.dtype)})]
        else:
            steps = self._steps(result, basis, inserter, back=True)
        last = {"x": _chain(result, steps[:-1], inserter), **steps[-1].inputs}
        return replace(op, type=steps[-1].type, inputs={name: (x,) for name, x in last.items()})

    def _turned(self, x: Operand, block: int, inserter: Inserter) -> Operand:
        """The operand, rotated in blocks of this size; for 0, as it was."""
        if isinstance(x, Constant):
            return self._constants.get(x, x)
        if (held := self._held.get(x, 0)) == block:
            return x
        return _chain(x, self._rotation(x, held or block, bool(held), inserter), inserter)

    def _steps(
        self, x: Operand, basis: Basis, inserter: Inserter, back: bool = False
    ) -> list[_Step]:
        """Those that take inputs into a basis, or rows of a table back out of it."""
        kind = tensor_type(x)
        gain, matrix = self._operands(basis, kind.dtype)
        if matrix and back:
            return [_Step("matmul", kind, {"y": matrix, "transpose_x": _NO, "transpose_y": _NO})]
        if matrix:
            return [self._linear(kind, matrix)]
        scaling = [_Step("mul", kind, {"y": gain})] if gain else []
        turning = self._rotation(x, basis.block, back, inserter) if basis.block else []
        return turning + scaling if back else scaling + turning

    def _rotation(self, x: Operand, block: int, back: bool, inserter: Inserter) -> list[_Step]:
        kind = tensor_type(x)
        rows = replace(kind, shape=kind.shape[:-1]).size
        blocks = replace(kind, shape=(rows, (kind.shape[-1] or 0) // block, block))
        matrix = self._constant(rotation(block).T if back else rotation(block), kind.dtype)
        if kind.shape.count(None) > 1:
            sizes = TensorType(DType.INT32, (len(kind.shape),))
            shape: Operand = inserter.insert("shape", f"{x.name}_shape", sizes, x=x)
        else:
            shape = self._shape(kind)
        return [
            _Step("reshape", blocks, {"shape": self._shape(blocks)}),
            self._linear(blocks, matrix),
            _Step("reshape", kind, {"shape": shape}),
        ]

    def _linear(self, kind: TensorType, matrix: Constant) -> _Step:
        bias = self._constant(torch.zeros(matrix.shape[0]), kind.dtype)
        return _Step("linear", kind, {"weight": matrix, "bias": bias})

    def _levelled(self, op: Operation, inputs: Inputs, affine: Affine) -> Inputs:
        """A norm's inputs, with one weight for all channels and no bias."""
        name = "gamma" if op.type == "layer_norm" else "xy"[isinstance(op.operand("y"), Constant)]
        old = tensor_type(op.operand(name))
        shape = old.shape if name == "gamma" else (1,) * len(old.shape)
        level = self._constant(torch.full(shape, affine.level), old.dtype)  # type: ignore[arg-type]
        return {key: x for key, x in inputs.items() if key != "beta"} | {name: (level,)}

    def _bias(self, change: Change, op: Operation) -> Constant:
        (old,) = op.inputs.get("bias") or [self._constant(torch.zeros(change.weight.rows))]
        assert isinstance(old, Constant)
        dtype = old.dtype if "bias" in op.inputs else tensor_type(op.operand("weight")).dtype
        return self._constant(change.bias(torch.tensor(old.array()).float()), dtype)

    def _operands_of(self, basis: Basis, dtype: DType) -> tuple[Constant | None, Constant | None]:
        gain = None if basis.scale is None else self._constant(1 / basis.scale, dtype)
        return gain, None if basis.matrix is None else self._constant(basis.matrix, dtype)

    def _shape(self, kind: TensorType) -> Constant:
        sizes = [-1 if size is None else size for size in kind.shape]
        return self._constant(torch.tensor(sizes), DType.INT32)

    def _constant(self, values: torch.Tensor, dtype: DType = DType.FP32) -> Constant:
        array = np.ascontiguousarray((values + 0).numpy(), dtype.numpy)  # Adding 0 rids it of -0.
        key = dtype, array.shape, array.tobytes()
        return self._made.setdefault(key, ArrayConstant(array, dtype))


def _chain(x: Operand, steps: Sequence[_Step], inserter: Inserter) -> Operand:
    stem = x.name
    for step in steps:
        x = inserter.insert(step.type, f"{stem}_{step.type}", step.result, x=x, **step.inputs)
    return x
