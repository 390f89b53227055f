"""What the passes share: who uses each value, and which ops only move data."""

from collections import defaultdict

import numpy as np

from pippin.package.program import Block, Operand, Operation

HALF = np.finfo(np.float16)
# These compute nothing, so they take the precision of their neighbours.
MOVES = {
    *("reshape", "expand_dims", "squeeze", "transpose", "tile", "identity", "concat", "stack"),
    *("slice_by_index", "slice_by_size", "split", "reverse", "gather", "gather_along_axis"),
    *("gather_nd", "slice_update"),
}

Users = dict[Operand, list[Operation]]


def users_in(block: Block) -> Users:
    users: Users = defaultdict(list)
    for operation in block.walk():
        for operand in dict.fromkeys(operation.operands()):
            users[operand].append(operation)
    return users
