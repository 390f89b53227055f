"""Data flow in a block: what makes each value, what uses it, and which ops only move data."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from pippin.package.program import Block, Operand, Operation

RESHAPES = ("expand_dims", "flatten2d", "identity", "reshape", "reshape_like", "squeeze")
SLICES = ("slice_by_index", "slice_by_size", "split")
GATHERS = ("gather", "gather_along_axis", "gather_nd")
SCATTERS = ("scatter", "scatter_along_axis", "scatter_nd")
VIEWS = (*RESHAPES, *SLICES, "tile", "transpose")
"""Ops that only move the elements of their `x`, by a fixed rule."""
MOVES = frozenset({*VIEWS, *GATHERS, "concat", "stack", "reverse", "slice_update"})
"""Ops that compute nothing."""

Filter = Callable[[Operation], bool]


class Flow:
    """An index of a block and its nested blocks, as they are when it is made."""

    def __init__(self, block: Block) -> None:
        self.ops = list(block.walk())
        self.producers: dict[Operand, Operation] = {}
        self.users: defaultdict[Operand, list[Operation]] = defaultdict(list)
        """An op is listed once for each use. It uses what its nested blocks return."""
        self.returned = set(block.outputs)
        """The outputs of the block and of every nested one."""
        for op in self.ops:
            self.producers.update(dict.fromkeys(op.outputs, op))
            self.returned.update(output for nested in op.blocks for output in nested.outputs)
            for operand in _reads(op):
                self.users[operand].append(op)

    def producer(self, operand: Operand, *types: str) -> Operation | None:
        """The op that computes an operand, if it is of one of the types, or none are given."""
        op = self.producers.get(operand)
        return op if op and (not types or op.type in types) else None

    def before(self, op: Operation) -> list[Operation]:
        """The ops whose results it reads."""
        return [self.producers[operand] for operand in _reads(op) if operand in self.producers]

    def after(self, op: Operation) -> list[Operation]:
        """The ops that read its results."""
        return [user for output in op.outputs for user in self.users[output]]

    def ancestors(self, ops: Iterable[Operation], through: Filter | None = None) -> set[Operation]:
        """`ops` and all that feed them. An op that fails `through` is included, and ends a path."""
        return _reach(ops, self.before, through)

    def descendants(
        self, ops: Iterable[Operation], through: Filter | None = None
    ) -> set[Operation]:
        """`ops` and all that they feed. An op that fails `through` is included, and ends a path."""
        return _reach(ops, self.after, through)


def _reads(op: Operation) -> Iterator[Operand]:
    yield from op.operands()
    for nested in op.blocks:
        yield from nested.outputs


def _reach(
    ops: Iterable[Operation], step: Callable[[Operation], list[Operation]], through: Filter | None
) -> set[Operation]:
    reached = set(ops)
    pending = list(reached)
    while pending:
        for op in step(pending.pop()):
            if op not in reached:
                reached.add(op)
                if through is None or through(op):
                    pending.append(op)
    return reached
