"""When each value is last needed, and which updates of a state can therefore skip the copy."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from pippin.package.program import Block, Operand, Operation, Variable
from pippin.package.types import StateType, TensorType

# Ops whose kernels always allocate their result. Any other may return a view of an operand.
_ALLOCATING = frozenset({
    "add", "concat", "conv", "einsum", "gather", "layer_norm", "linear", "matmul", "mul",
    "real_div", "scaled_dot_product_attention", "select", "shape", "softmax", "stack", "sub",
})  # fmt: skip


def last_uses(block: Block) -> list[list[Variable]]:
    """For each op, the results of this block's ops that nothing needs after it."""
    last = _last_use(block)
    finished: list[list[Variable]] = [[] for _ in block.operations]
    for index, operation in enumerate(block.operations):
        for output in operation.outputs:
            if (end := last.get(output, index)) < len(finished):
                finished[end].append(output)
    return finished


@dataclass
class Updates:
    """How the `slice_update` ops on a function's states avoid copying them."""

    in_place: set[Operation] = field(default_factory=set)
    detach: dict[Operation, list[Variable]] = field(default_factory=dict)
    """The views of the old value that are still needed, and so are copied before the op."""


def plan_updates(block: Block) -> Updates:
    """An update may write into the state that it was read from, if the state is then written
    before it is next read."""
    last = _last_use(block)
    plan = Updates()
    shares: dict[Operand, set[Operand]] = {}  # The states whose memory a value may share.
    views: dict[Operand, list[Variable]] = defaultdict(list)  # The converse.
    whole: dict[Operand, Operand] = {}  # The state of which a value is the tensor itself.
    unwritten: dict[Operand, list[Operation]] = defaultdict(list)

    def consider(update: Operation, index: int) -> None:
        x, new = update.operand("x"), update.operand("update")
        if x not in whole or last[x] > index or x is new:
            return
        state = whole[x]
        needed = [
            view
            for view in views[state]
            if view in shares and (last.get(view, 0) > index or view is new)
        ]
        if all(isinstance(view.type, TensorType) for view in needed):
            for view in needed:
                del shares[view]
                whole.pop(view, None)
            plan.detach[update], views[state] = needed, []
            unwritten[state].append(update)
            whole.update(dict.fromkeys(update.outputs, state))

    for index, operation in enumerate(block.operations):
        uses = list(_uses(operation))
        states: set[Operand] = {use for use in uses if isinstance(use.type, StateType)}
        for state in states:
            pending = unwritten.pop(state, ())
            if operation.type == "write_state":
                plan.in_place.update(pending)
            elif operation.type == "read_state":
                whole.update(dict.fromkeys(operation.outputs, state))
        if operation.type == "slice_update" and all(map(operation.inputs.get, ("x", "update"))):
            consider(operation, index)
        states.update(*(shares[use] for use in uses if use in shares))
        if states and operation.type not in _ALLOCATING:
            for output in operation.outputs:
                shares[output] = states
                for state in states:
                    views[state].append(output)
    return plan


def _last_use(block: Block) -> dict[Operand, int]:
    last = {
        operand: index
        for index, operation in enumerate(block.operations)
        for operand in _uses(operation)
    }
    return last | dict.fromkeys(block.outputs, len(block.operations))


def _uses(operation: Operation) -> Iterator[Operand]:
    yield from operation.operands()
    for block in operation.blocks:
        for inner in block.operations:
            yield from _uses(inner)
        yield from block.outputs
