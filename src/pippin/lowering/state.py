"""Keeps PyTorch's buffers in Core ML's state, which is fp16 and starts at zero.

A buffer that this cannot hold gets more state beside its own: `NAME_rest` for the digits that
fp16 lacks, and `NAME_started`, which is 0 until the first write.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from pippin.capture.origins import origin_of
from pippin.capture.program import State, Update
from pippin.lowering import shapes
from pippin.lowering.interpreter import Interpreter
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Value
from pippin.package.flow import MOVES
from pippin.package.names import Names
from pippin.package.program import Block, Operation
from pippin.package.types import MAX_RANK, DType

_LARGEST_HALF = torch.finfo(torch.float16).max
# fp16 holds every whole number up to this.
_BASE = 2048
_FITS_HALF = (torch.bool, torch.int8, torch.uint8, torch.float16)
_DIGITS = 3

_Step = tuple[Operation, dict[str, Any]]
"""An op, and the values that it was emitted with."""


def read_buffers(
    b: Interpreter, states: Sequence[State], names: Names, precise: bool
) -> list["Buffer"]:
    """Gives each state's node its value. The caller writes the buffers once all is lowered."""
    buffers = []
    for state in states:
        try:
            buffers.append(buffer := Buffer(b, state, names, precise))
            buffer.read()
        except Unsupported as problem:
            b.refuse(state.before, problem)
            place = origin_of(state.after)
            b.refusals[state.before] = replace(
                b.refusals[state.before],
                op=f"the buffer {state.name}",
                source=place.source,
                module=place.module,
            )
    return buffers


class Buffer:
    def __init__(self, b: Interpreter, state: State, names: Names, precise: bool) -> None:
        """With `precise`, even a float that is only stored keeps its 32 bits, unless in a cache."""
        self._b, self._state = b, state
        self._expected = b.expected(state.before.meta["val"])
        shape = self._expected.shape
        if len(shape) > MAX_RANK or 0 in shape:
            raise Unsupported(
                f"its shape is {shape}, and state has at most {MAX_RANK} axes, none empty",
                "Merge two axes, or leave out the empty buffer.",
            )
        self._own = b.state(state.name, shape or (1,))
        self._rest = self._started = None
        is_rounded = state.update is Update.IN_PARTS or (
            state.update is Update.REPLACED and not precise
        )
        is_float = self._expected.dtype is DType.FP32
        if state.initial.dtype not in _FITS_HALF and not (is_float and is_rounded):
            rows = _DIGITS if is_float else _DIGITS - 1
            self._rest = b.state(names.claim(f"{state.name}_rest"), (rows, math.prod(shape)))
        if state.initial.count_nonzero():
            self._started = b.state(names.claim(f"{state.name}_started"), (1,))

    def read(self) -> None:
        b, (_, shape), dtype = self._b, self._expected, self._expected.dtype
        b.origin = origin_of(self._state.after)
        value = b.read_state(self._own)
        with b.exact():
            if self._rest is not None:
                rest = b.read_state(self._rest)
                rows = [
                    shapes.reshape(shapes.pick(rest, 0, row), value.shape)
                    for row in range(rest.shape[0])
                ]
                value = (_join_float if dtype is DType.FP32 else _join_integer)(value, *rows)
            value = b.cast(value, dtype)
        if self._started is not None:
            initial = shapes.reshape(b.constant(self._state.initial, self._state.name), value.shape)
            with b.exact():
                value = b.where(b.read_state(self._started) > 0, value, initial)
        b.values[self._state.before] = shapes.reshape(value, shape)

    def write(self) -> None:
        b, state = self._b, self._state
        if state.after is state.before:
            return
        b.origin = origin_of(state.after)
        value = shapes.reshape(b.values[state.after], self._own.shape)
        if state.update is Update.ACCUMULATED:
            b.exact_operations.update(_accumulating(b.block, b.values[state.before], value))
        if self._rest is not None:
            with b.exact():
                rows = (
                    self._write_float(value)
                    if value.dtype is DType.FP32
                    else self._write_integer(value)
                )
                self._store(self._rest, shapes.stack([shapes.flatten(row) for row in rows], 0))
        elif self._started is None and (updates := _slice_updates(value, b.values[state.before])):
            self._write_each(updates)
        else:
            self._store(self._own, value)
        if self._started is not None:
            self._store(self._started, b.full((1,), 1.0, DType.FP32))

    def _store(self, held: Value, value: Value) -> None:
        b = self._b
        value = b.cast(value, DType.FP32)
        smallest = value if value.unexpanded is None else value.unexpanded
        if smallest.is_constant:
            # Writing a constant crashes the load.
            zeros = b.emit("fill_like", ref_tensor=b.read_state(held), value=0.0)
            value = b.emit("add", x=zeros, y=smallest)
        b.write_state(held, value)

    def _write_integer(self, value: Value) -> list[Value]:
        """Three digits in base 2048. The top one has the sign."""
        b = self._b
        high = b.elementwise("floor_div", value, _BASE)
        top = b.elementwise("floor_div", high, _BASE)
        self._store(self._own, value - high * _BASE)
        return [high - top * _BASE, top]

    def _write_float(self, value: Value) -> list[Value]:
        """The nearest fp16, and what is left as `(whole + fraction) * 2 ** exponent`."""
        b = self._b
        self._store(self._own, _clip(value, _LARGEST_HALF))
        # Read back, since a device may take a cast to fp16 and back for no change.
        left = value - b.read_state(self._own)
        size = b.unary(
            "log", b.elementwise("maximum", _clip(b.unary("abs", left), 2.0**127), 2.0**-110)
        )
        exponent = b.unary("floor", size * (1 / math.log(2))) - 10
        scaled = left * b.unary("exp2", exponent * -1)
        whole = b.unary("round", scaled)
        # An infinity stays in `whole` alone.
        return [whole, _clip(scaled, 2 * _BASE) - _clip(whole, 2 * _BASE), exponent]

    def _write_each(self, updates: Sequence[_Step]) -> None:
        """The form known to work for a cache: update the last read, write it, and read again."""
        b, block = self._b, self._b.block
        last = _as_stored(b.values[self._state.before])
        expanded = {}
        for update, inputs in updates:
            b.origin = update.origin
            with b.nested_block() as steps:
                part = b.emit("cast", x=inputs["update"], dtype="fp16")
                operands = update.inputs | {"x": (last.operand,), "update": (part.operand,)}
                (written,) = b.append(
                    replace(update, inputs=operands), [(DType.FP16, self._own.shape)]
                )
                b.write_state(self._own, written)
                last = _as_stored(b.read_state(self._own))
            steps.operations[-1].outputs = update.outputs
            expanded[update] = steps.operations
        block.operations[:] = [step for op in block.operations for step in expanded.get(op, [op])]


def _accumulating(block: Block, before: Value, after: Value) -> set[Operation]:
    """The ops from the old value to the new, and the first to compute with either.

    The former would lose small steps in fp16. The latter may bring a sum back into its range.
    """
    reads = {
        op: {x for inner in Block([op], []).walk() for x in inner.operands()}
        for op in block.operations
    }
    needed = {after.operand}
    for op in reversed(block.operations):
        if not needed.isdisjoint(op.outputs):
            needed |= reads[op]
    carried = {before.operand}
    found: set[Operation] = set()
    for op in block.operations:
        if not carried.isdisjoint(reads[op]):
            found.update(Block([op], []).walk())
            if op.type in MOVES or not needed.isdisjoint(op.outputs):
                carried.update(op.outputs)
    return found


def _slice_updates(after: Value, before: Value) -> list[_Step]:
    """In order, the steps from a state as read to its new value, if all are `slice_update`."""
    updates = []
    while after is not before:
        if not (inputs := after.made_by("slice_update")) or after.dtype is not DType.FP32:
            return []
        updates.append((cast(Operation, after.producer), inputs))
        after = inputs["x"]
    return updates[::-1]


def _as_stored(read: Value) -> Value:
    """A state's fp16 value, from the fp32 that reading it gives."""
    return cast(dict[str, Value], read.made_by("cast"))["x"]


def _join_integer(low: Value, middle: Value, top: Value) -> Value:
    low, middle, top = (low.builder.cast(digit, DType.INT32) for digit in (low, middle, top))
    return (top * _BASE + middle) * _BASE + low


def _join_float(nearest: Value, whole: Value, fraction: Value, exponent: Value) -> Value:
    return nearest + (whole + fraction) * nearest.builder.unary("exp2", exponent)


def _clip(x: Value, limit: float) -> Value:
    return x.builder.emit("clip", x=x, alpha=-float(limit), beta=float(limit))
