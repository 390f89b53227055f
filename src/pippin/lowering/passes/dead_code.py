"""Drops ops whose results nothing uses."""

from pippin.package.program import Block, Operand


def remove_dead_code(block: Block, live: set[Operand] | None = None) -> None:
    live = set() if live is None else live
    live.update(block.outputs)
    kept = []
    for operation in reversed(block.operations):
        if operation.type == "write_state" or not live.isdisjoint(operation.outputs):
            kept.append(operation)
            live.update(operation.operands())
            for nested in operation.blocks:
                remove_dead_code(nested, live)
    block.operations = kept[::-1]
