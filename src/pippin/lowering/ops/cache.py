"""Caches, lookups by position and the rotation of RoPE, in forms that are known to work."""

from pippin.graph.ops import attention, cache, recurrence, tokenwise
from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.registry import decomposes, lowers
from pippin.lowering.value import Size, Value, plain

# These are lowered as their reference code reads.
for _op in (
    *(attention.attention_bias, cache.ring_positions, cache.ring_row, cache.ring_sources),
    *(attention.relative_bias, tokenwise.embed_in_pieces),
):
    decomposes(_op)(_op)


@lowers(cache.write_cache)
def write_cache(
    b: Builder, held: Value, x: Value, slot: int, offset: int, row: Size | Value
) -> Value:
    """Only the offset varies. `Buffer` then writes the update to the state."""
    _, heads, tokens, width = x.shape
    batch = held.rank - 4

    def bounds(before: list[int], rows: Size, after: int) -> object:
        if not isinstance(row, Value):
            return [*before, plain(row + offset + rows), after]
        parts = [b.literal(before), row + (offset + rows), b.literal([after])]
        return b.emit("concat", values=parts, axis=0)

    return b.emit(
        "slice_update",
        x=held,
        update=x,
        begin=bounds([slot, *[0] * batch, 0], 0, 0),
        end=bounds([slot + 1, *[1] * batch, heads], tokens, width),
        stride=[1] * held.rank,
        begin_mask=[False] * held.rank,
        end_mask=[False, *[True] * batch, heads == held.shape[-3], False, width == held.shape[-1]],
        squeeze_mask=[bool(batch), *[False] * (held.rank - 1)],
    )


@lowers(cache.read_cache)
def read_cache(
    b: Builder, held: Value, slot: int, offset: int, shape: list[int], rows: Size
) -> Value:
    """One slice with constant bounds, and then one to the flexible length."""
    (heads, room, width), batch = shape, held.rank - 4
    whole = b.emit(
        "slice_by_index",
        x=held,
        begin=[slot, *[0] * batch, 0, offset, 0],
        end=[slot + 1, *[1] * batch, heads, offset + room, width],
        squeeze_mask=[True, *[False] * 4] if batch else None,
    )
    return shapes.narrow(whole, 2, 0, rows)


@lowers(recurrence.from_start)
def from_start(b: Builder, state: Value, start: Size) -> Value:
    return b.where(b.value(start) > 0, state, 0)


@lowers(tokenwise.take)
def take(b: Builder, x: Value, axis: int, indices: Value) -> Value:
    return b.emit("gather", x=x, indices=indices, axis=axis)


@lowers(tokenwise.last_tokens)
def last_tokens(b: Builder, x: Value, count: Size) -> Value:
    return shapes.narrow(x, 1, plain(x.shape[1] - count), x.shape[1])


@lowers(tokenwise.at_positions)
def at_positions(b: Builder, table: Value, axis: int, positions: Value) -> Value:
    if table.shape[axis] == 1:
        return shapes.expand(table, b.result.shape)
    return take(b, table, axis, positions)


@lowers(tokenwise.swap_halves)
def swap_halves(b: Builder, x: Value) -> Value:
    first, second = b.emit_several("split", x=x, num_splits=2, axis=x.rank - 1)
    return shapes.concat([second, first], -1)
