"""When each value is last needed, and which updates of a state can therefore skip the copy."""

from collections.abc import Iterator

from pippin.package.program import Block, Operand, Operation, Variable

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


def updates_in_place(block: Block) -> set[Operation]:
    """The `slice_update` ops that may write into the state that they were read from.

    That is safe when no view of the old value is needed later, and the state is written before
    it is next read.
    """
    last = _last_use(block)
    views: dict[Operand, set[Operand]] = {}  # The states whose memory a value may share.
    whole: dict[Operand, Operand] = {}  # The state of which a value is the tensor itself.
    needed_until: dict[Operand, int] = {}
    unwritten: dict[Operand, list[Operation]] = {}
    safe: set[Operation] = set()
    for index, operation in enumerate(block.operations):
        uses = list(_uses(operation))
        shared = set().union(*(views[operand] for operand in uses if operand in views))
        if operation.type == "write_state":
            for state in operation.inputs.get("input", ()):
                safe.update(unwritten.pop(state, ()))
        elif operation.type == "read_state" or operation.blocks:
            shared.update(uses)
            for operand in uses:
                unwritten.pop(operand, None)
            if not operation.blocks:
                whole.update(zip(operation.outputs, uses, strict=False))
        elif operation.type == "slice_update" and {"x", "update"} <= operation.inputs.keys():
            source = whole.get(operation.operand("x"))
            overlaps = source in views.get(operation.operand("update"), ())
            if source is not None and needed_until[source] <= index and not overlaps:
                unwritten.setdefault(source, []).append(operation)
                whole.update(dict.fromkeys(operation.outputs, source))
        if shared and operation.type not in _ALLOCATING:
            for output in operation.outputs:
                views[output] = shared
                for state in shared:
                    needed_until[state] = max(needed_until.get(state, 0), last.get(output, index))
    return safe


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
