"""Finds the values that can be rotated together, with the weights that write and read them.

A residual stream is such a space, and so are a layer's attention values. Functions that share a
weight or a cache share its space. Nothing is assumed of an op that is not known to commute: it gets
its operands turned back, which is a crossing.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from pippin.compression.rotation.bases import Basis, block_for
from pippin.compression.rotation.commuting import (
    Commutation,
    cache_rows,
    commutation,
    is_over_last_axis,
    width,
)
from pippin.compression.weights import Use, Weight
from pippin.package.constant import Constant
from pippin.package.flow import VIEWS, Flow
from pippin.package.language_model import LanguageModel
from pippin.package.program import Function, Model, Operand, Operation, Variable

Port = tuple[Operation, str]
"""An op and one of its parameters."""


@dataclass(frozen=True)
class Affine:
    """A norm's weight and bias, by their values: each function may have its own copy."""

    gamma: bytes
    beta: bytes

    @property
    def level(self) -> float:
        """The share of the weight that stays in the norm, so that values keep their size."""
        return _floats(self.gamma).square().mean().sqrt().half().item() or 1.0

    def basis(self, block: int) -> Basis:
        shift = _floats(self.beta) if self.beta else None
        return Basis(block, _floats(self.gamma) / self.level, shift)


@dataclass(eq=False)
class Space:
    block: int = 0
    readers: dict[Weight, Basis] = field(default_factory=dict)
    writers: list[Weight] = field(default_factory=list)
    values: set[Operand] = field(default_factory=set)
    """The variables that hold rotated values."""
    ports: set[Port] = field(default_factory=set)
    """Those that take rotated values."""
    norms: dict[Operation, Affine] = field(default_factory=dict)
    """Those whose weight and bias move into the readers."""
    crossings: float = 0.0
    """How many rotations it needs at run time, for each value that its readers take."""


class Layers:
    """The weights whose basis can change: only `linear` and `gather` use them, by rows."""

    def __init__(self, models: Sequence[Model], weights: Sequence[Weight]) -> None:
        self._models = [
            (model, [(each, Flow(each.block)) for each in model.functions.values()])
            for model in _with_stages(models)
        ]
        self._flows = [flow for _, functions in self._models for _, flow in functions]
        self.weights = [each for each in weights if self._can_change(each)]

    def siblings(self) -> list[list[Weight]]:
        """In sets that read the same value."""
        sets = _disjoint_sets()
        for weight in self.weights:
            sets.union(weight, *(use.operation.operand("x") for use in _products(weight)))
        found = defaultdict(list)
        for weight in self.weights:
            found[sets[weight]].append(weight)
        return list(found.values())

    def spaces(self) -> list[Space]:
        """Those that take fewer ops to rotate than their readers' inputs would, one by one."""
        finder = _Finder([each for each in self.weights if not each.is_vocabulary], self._flows)
        for model, functions in self._models:
            # An app never looks into a language model's cache.
            rows = cache_rows(functions) if LanguageModel.read(model) else {}
            finder.follow(functions, {op: (model, row) for op, row in rows.items()})
        return [space for space in finder.spaces() if space.block and space.crossings < 1]

    def _can_change(self, weight: Weight) -> bool:
        uses = Counter(op for flow in self._flows for op in _users(weight.constant, flow))
        is_known = uses == Counter(use.operation for use in weight.uses)
        return is_known and all(_is_by_rows(use, weight) for use in weight.uses)


class _Finder:
    def __init__(self, weights: Sequence[Weight], flows: Sequence[Flow]) -> None:
        self._weights = weights
        self._flows = flows
        self._layers = {use.operation: weight for weight in weights for use in weight.uses}
        returned = {each for flow in flows for each in flow.returned}
        self._writers = {
            weight: None
            for weight in weights
            if all(
                width(y := use.operation.outputs[0]) and y not in returned for use in weight.uses
            )
        }
        self._sets = _disjoint_sets()
        self._ports: list[Port] = []
        self._values: list[Operand] = []
        self._offsets: dict[Operand, int] = {}
        self._norms: dict[Operation, Affine] = {}
        self._behind: dict[Operation, Affine] = {}

    def follow(
        self, functions: Sequence[tuple[Function, Flow]], rows: dict[Operation, Hashable]
    ) -> None:
        """Joins the values of one model. `rows` are its accesses to caches."""
        for _, flow in functions:
            for op in flow.ops:
                if weight := self._layers.get(op):
                    self._join(op, Commutation(("x",), rotates=False), (weight, "columns"))
                    if weight in self._writers:
                        self._join(op, Commutation(()), (weight, "rows"))
                elif op in rows:
                    is_write = op.type == "slice_update"
                    self._join(op, Commutation(("update",) * is_write, not is_write), rows[op])
                elif found := commutation(op, flow) or self._folded(op, flow):
                    self._join(op, found)

    def spaces(self) -> list[Space]:
        sets = self._sets
        readers = defaultdict(list)
        for weight in self._weights:
            readers[sets[weight, "columns"]].append(weight)
        spaces = defaultdict[Hashable, Space](Space)
        sizes = defaultdict[Hashable, int](int)
        for op, parameter in self._ports:
            spaces[sets[op.operand(parameter)]].ports.add((op, parameter))
        for value in self._values:
            spaces[sets[value]].values.add(value)
        for op, affine in self._norms.items():
            spaces[sets[op.outputs[0]]].norms[op] = affine
        for weight in self._writers:
            spaces[sets[weight, "rows"]].writers.append(weight)
        for value in filter(lambda each: isinstance(each, Variable), list(sets)):
            sizes[sets[value]] = math.gcd(
                sizes[sets[value]], width(value), self._offsets.get(value, 0)
            )
        users = defaultdict[Operand, list[Operation]](list)
        for flow in self._flows:
            users.update(flow.users)
        return [
            self._completed(spaces[root], weights, block_for(sizes[root]), users)
            for root, weights in readers.items()
        ]

    def _completed(
        self, space: Space, readers: list[Weight], block: int, users: dict[Operand, list[Operation]]
    ) -> Space:
        bases: dict[Affine | None, Basis] = {None: Basis(block)}
        for weight in readers:
            affine, *others = {self._behind.get(use.operation) for use in weight.uses}
            if others:  # It would have to be stored twice.
                return space
            if affine and affine not in bases:
                bases[affine] = affine.basis(block)
            space.readers[weight] = bases[affine]
        entries = {x for op, name in space.ports for x in op.inputs[name]} - space.values
        exits = {
            value
            for value in space.values
            for op in users[value]
            for name, operands in op.inputs.items()
            if value in operands and (op, name) not in space.ports
        }
        inputs = {use.operation.operand("x") for weight in readers for use in weight.uses}
        space.block, space.crossings = block, (len(entries) + len(exits)) / len(inputs)
        return space

    def _join(self, op: Operation, found: Commutation, *others: Hashable) -> None:
        operands = [x for name in found.parameters for x in op.inputs[name]]
        results = op.outputs if found.rotates else []
        self._sets.union(*operands, *results, *others)
        self._ports += [(op, name) for name in found.parameters]
        self._values += results
        if found.offset:
            self._offsets[op.outputs[0]] = found.offset

    def _folded(self, op: Operation, flow: Flow) -> Commutation | None:
        """A norm's weight and bias let a rotation by, if they can move into all that read them."""
        if op.type == "layer_norm" and is_over_last_axis(op):
            source, terms = "x", [op.inputs.get(name, [None])[0] for name in ("gamma", "beta")]
        elif op.type == "mul":
            source, other = ("x", "y") if width(op.operand("x")) else ("y", "x")
            terms = [op.operand(other), None]
        else:
            return None
        size = width(op.operand(source))
        if size < 2 or not terms[0] or not all(_is_vector(x, size) for x in terms if x):
            return None
        readers = list(self._readers(op.outputs[0], flow))
        if not all(each in self._layers for each in readers):
            return None
        self._norms[op] = affine = Affine(*map(_bytes, terms))
        self._behind |= dict.fromkeys(filter(None, readers), affine)
        return Commutation((source,))

    def _readers(self, value: Variable, flow: Flow) -> Iterator[Operation | None]:
        """The ops that its rows reach unchanged, and None if they leave the function."""
        if value in flow.returned:
            yield None
        for op in flow.users[value]:
            is_view = op.type in (*VIEWS, "cast") and commutation(op, flow)
            if is_view and all(width(each) == width(value) for each in op.outputs):
                yield from (reader for each in op.outputs for reader in self._readers(each, flow))
            else:
                yield op


def _disjoint_sets() -> Any:
    # The import takes a tenth of a second, which most conversions need not pay.
    from networkx.utils import UnionFind

    return UnionFind()


def _with_stages(models: Sequence[Model]) -> list[Model]:
    return [each for model in models for each in (model, *_with_stages(model.stages))]


def _products(weight: Weight) -> list[Use]:
    return [use for use in weight.uses if use.operation.type == "linear"]


def _users(value: Operand, flow: Flow) -> Iterator[Operation | None]:
    if value in flow.returned:
        yield None
    for op in flow.users.get(value, ()):
        yield from _users(op.outputs[0], flow) if op.type == "cast" else [op]


def _is_by_rows(use: Use, weight: Weight) -> bool:
    op, rank = use.operation, len(weight.constant.shape)
    if op.type == "linear":
        has_fixed_bias = all(isinstance(each, Constant) for each in op.inputs.get("bias", ()))
        return has_fixed_bias and width(op.operand("x")) > 0
    is_lookup = op.type == "gather" and op.literal("axis", 0) % rank == rank - 2
    return (
        is_lookup
        and weight.rows * weight.inputs == weight.constant.size
        and width(op.outputs[0]) > 0
    )


def _is_vector(operand: Operand, size: int) -> bool:
    return isinstance(operand, Constant) and operand.size == size and operand.shape[-1] == size


def _bytes(operand: Operand | None) -> bytes:
    return operand.array().astype("f4").tobytes() if isinstance(operand, Constant) else b""


def _floats(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.float32)
