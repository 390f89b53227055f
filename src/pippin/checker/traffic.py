"""What one call of a function must move and hold, counted from the graph. It predicts no time."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from rich.filesize import decimal

from pippin.checker.eligibility import verdicts
from pippin.checker.graph import Graph, is_constexpr, tensor
from pippin.checker.rules import SCOPES
from pippin.checker.sizes import Inputs, Sizes
from pippin.package.constant import Constant
from pippin.package.flow import GATHERS, SCATTERS, VIEWS
from pippin.package.metadata import ComputeUnits, Loading
from pippin.package.program import Model, Operand, Operation

_IN_PLACE = {*VIEWS, "read_state"} - {"tile"}
"""Ops whose results can be read where their operand lies."""
_UPDATES = {"slice_update": "update", **dict.fromkeys(SCATTERS, "updates")}
_ONLY_MEASURE = ("shape", "fill_like")


@dataclass(frozen=True)
class Traffic:
    """Bytes, for one call of one function."""

    function: str
    shapes: dict[str, tuple[int, ...]]
    """Those of the flexible inputs, at which it was counted."""
    moved: int
    """The sum of the next three."""
    weights: int
    """Read, at their stored size, once for each use."""
    state: int
    """Read and written."""
    activations: int
    """Inputs, outputs and what passes between ops, read and written with no op fused."""
    transfers: int
    """How often the work passes to the Neural Engine or back, if every eligible op runs there."""
    transferred: int
    peak_memory: int
    """The function's weights, all of its state, and the most activations that are live at once."""
    is_exact: bool
    """False if there is control flow, whose ops count once, or a size that only data decides,
    which counts as 1."""

    def __str__(self) -> str:
        kinds = {"weights": self.weights, "state": self.state, "activations": self.activations}
        parts = ", ".join(f"{kind} {decimal(size)}" for kind, size in kinds.items() if size)
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in self.shapes.items())
        crossing = f" of {decimal(self.transferred)} in all" if self.transfers else ""
        return (
            f"moves {'' if self.is_exact else 'about '}{decimal(self.moved)} ({parts or 'nothing'})"
            f"; {self.transfers} transfers{crossing}; peak memory {decimal(self.peak_memory)}"
            + (f"; at {shapes}" if shapes else "")
        )


def all_traffic(model: Model, inputs: Inputs | None = None) -> Iterator[Traffic]:
    """That of each function, or of each stage's, with those of the `inputs` that it takes."""
    for stage in model.stages:
        yield from all_traffic(stage, inputs)
    for name, function in model.programs().items() if not model.stages else ():
        own = {each.name for each in function.interface.inputs}
        yield traffic(model, name, {key: x for key, x in (inputs or {}).items() if key in own})


def traffic(
    model: Model,
    function: str | None = None,
    inputs: Inputs | None = None,
    compute_units: ComputeUnits | None = None,
) -> Traffic:
    """Counts one call. No weight is read.

    By default it is of the default function, with its default shapes and the recommended units.
    """
    units = compute_units or Loading.units(model)
    graph = Graph(model, function or model.default_function, units)
    count = _Count(graph, Sizes(graph, inputs or {}))
    moved = {kind: round(count.moved[kind]) for kind in ("weights", "state", "activations")}
    transfers, crossing = _transfers(graph) if units in SCOPES["ane"] else (0, set())
    peak_memory = count.peak_memory()
    return Traffic(
        graph.name,
        count.sizes.inputs,
        moved=sum(moved.values()),
        transfers=transfers,
        transferred=round(sum(map(count.bytes_of, crossing))),
        peak_memory=peak_memory,
        is_exact=count.is_exact,
        **moved,
    )


class _Storage(NamedTuple):
    """Where a value lies."""

    kind: Literal["weights", "state", "activations"]
    owner: Operand
    element_bytes: float


class _Count:
    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self.graph, self.sizes = graph, sizes
        self.moved: dict[str, float] = defaultdict(float)
        self.is_exact = not any(op.blocks for op in graph.ops)
        self._storage: dict[Operand, _Storage]
        self._storage = {each: _Storage("state", each, _width(each)) for each in graph.states}
        complete = set(graph.complete)
        for op in graph.ops:
            if op in complete and self._count_in_place(op):
                continue
            for name, operands in op.inputs.items():
                for operand in operands if op.type not in _ONLY_MEASURE else ():
                    taken = self._elements(operand)
                    if op in complete and op.type in GATHERS and name == "x":
                        taken = min(taken, self._elements(op.outputs[0]))
                    self._move(operand, taken)
            for output in op.outputs:
                self._move(output, self._elements(output))

    def _count_in_place(self, op: Operation) -> bool:
        """Counts an op that makes no tensor of its own. False for any other."""
        if is_constexpr(op):
            stored = sum(map(self.bytes_of, op.operands()))
            width = stored / (sum(map(self._elements, op.outputs)) or 1)
            self._storage.update({each: _Storage("weights", each, width) for each in op.outputs})
            return True
        if op.type == "write_state":
            state, data = op.operand("input"), op.operand("data")
            if self._stored(data).owner is not state:
                self._move(data, self._elements(data))
                self._move(state, self._elements(state))
            return True
        if op.type not in _IN_PLACE and op.type not in _UPDATES:
            return False
        source = op.operand(next(name for name in ("input", "data", "x") if name in op.inputs))
        if op.type in _UPDATES:
            if self._stored(source).kind != "state":
                return False
            update = op.operand(_UPDATES[op.type])
            self._move(update, self._elements(update))
            self._move(source, self._elements(update))
        self._storage.update(dict.fromkeys(op.outputs, self._stored(source)))
        return True

    def peak_memory(self) -> int:
        graph = self.graph
        uses: list[list[Operand]] = [[*graph.function.inputs]]
        uses += ([*op.operands(), *op.outputs] for op in graph.ops)
        uses.append([*graph.function.inputs, *graph.function.block.outputs])
        first: dict[Operand, int] = {}
        last: dict[Operand, int] = {}
        held: set[Operand] = set(graph.states)
        for step, operands in enumerate(uses):
            for kind, owner, _ in map(self._stored, operands):
                if kind == "activations":
                    first.setdefault(owner, step)
                    last[owner] = step
                elif isinstance(owner, Constant):
                    held.add(owner)
        changes = [0.0] * (len(uses) + 1)
        for owner, step in first.items():
            changes[step] += self.bytes_of(owner)
            changes[last[owner] + 1] -= self.bytes_of(owner)
        return round(sum(map(self.bytes_of, held)) + max(accumulate(changes)))

    def bytes_of(self, operand: Operand) -> float:
        return self._elements(operand) * self._stored(operand).element_bytes

    def _stored(self, operand: Operand) -> _Storage:
        kind: Literal["weights", "activations"]
        kind = "weights" if isinstance(operand, Constant) else "activations"
        return self._storage.get(operand) or _Storage(kind, operand, _width(operand))

    def _move(self, operand: Operand, elements: int) -> None:
        kind, _, width = self._stored(operand)
        self.moved[kind] += elements * width

    def _elements(self, operand: Operand) -> int:
        shape = self.sizes.shape(operand)
        self.is_exact &= None not in shape
        return math.prod(size for size in shape if size is not None)


def _width(operand: Operand) -> float:
    of = tensor(operand)
    is_setting = isinstance(operand, Constant) and not of.dtype.is_float and operand.size <= 10
    return 0 if is_setting else of.dtype.bits / 8


def _transfers(graph: Graph) -> tuple[int, set[Operand]]:
    """The fewest changes of processor, and the values that cross. A call starts and ends off the
    Neural Engine, so its turns are the odd ones."""
    turns: dict[Operand, int] = dict.fromkeys(set(graph.function.inputs) - set(graph.states), 0)
    crossing: set[Operand] = set()
    for each in verdicts(graph):
        read = {operand: turns[operand] for operand in each.op.operands() if operand in turns}
        turn = max(read.values(), default=0)
        if each.obstacle:
            turn += turn % 2
        elif each.arithmetic:
            turn += 1 - turn % 2
        elif not read:
            continue
        crossing.update(operand for operand, made in read.items() if (turn - made) % 2)
        turns.update(dict.fromkeys(each.op.outputs, turn))
    crossing.update(each for each in graph.function.block.outputs if turns.get(each, 0) % 2)
    last = max(turns.values(), default=0)
    return last + last % 2, crossing
