"""Ops known to be unsafe in fp16 without running them."""

from collections import defaultdict

from pippin.package.program import Block, Operand, Operation

_SUMS = ("reduce_mean", "reduce_sum", "reduce_sum_square")
_ROOTS = ("rsqrt", "sqrt")


def unsafe_in_half(block: Block) -> set[Operation]:
    """Hand-written norms: a square overflows above 256, so fp32 lasts until the root is taken."""
    users: dict[Operand, list[Operation]] = defaultdict(list)
    for operation in block.walk():
        for operand in set(operation.operands()):
            users[operand].append(operation)

    def following(operation: Operation, *types: str) -> list[Operation]:
        return [user for user in users[operation.outputs[0]] if user.type in types]

    unsafe = set()
    for square in filter(_is_square, block.walk()):
        for total in following(square, *_SUMS):
            for before_root in (total, *following(total, "add", "maximum", "clip")):
                for root in following(before_root, *_ROOTS):
                    unsafe.update((square, total, before_root, root))
    return unsafe


def _is_square(operation: Operation) -> bool:
    if operation.type == "mul":
        return operation.operand("x") is operation.operand("y")
    return operation.type == "square"
