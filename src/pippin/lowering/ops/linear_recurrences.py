"""Ops with recurrent state, for a block of tokens at once and with no loop."""

from pippin.graph.ops import recurrence
from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.products import matmul
from pippin.lowering.ops.scans import cumsum
from pippin.lowering.registry import lowers
from pippin.lowering.value import Ops, Size, Value, plain
from pippin.package.types import DType

# A decay by this much leaves nothing, and a block's sum of them fits fp16.
_LEAST_LOG_DECAY = -30.0


@lowers(recurrence.linear_attention, fold=False)
def linear_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    log_decay: Value,
    beta: Value | None,
    state: Value,
    count: Value | None,
) -> list[Value]:
    """The chunkwise form. With D[i, j] the decay from token j to i, and S the state:

    result = (q kT * D) u + (q * decay from the start) S, where u is the values, or for the delta
    rule the solution of (1 + beta k kT * D) u = beta (v - (k * decay from the start) S).
    """
    tokens = key.shape[2]
    if tokens == 1:
        state = state * _transposed(b.unary("exp", log_decay))
        update = value if beta is None else beta * (value - matmul(b, key, state))
        state = state + _transposed(key) * update
        return [matmul(b, query, state), state]

    columns = b.iota(tokens)
    rows = shapes.unsqueeze(columns, 1)
    # These depend on an input, so compression does not take them for weights.
    real = 1.0 if count is None else b.cast(columns < count, DType.FP32)
    up_to = b.cast(columns <= rows, DType.FP32) * real
    later = _transposed(b.cast(columns > rows, DType.FP32) * real)
    log_decay = b.elementwise("maximum", log_decay, _LEAST_LOG_DECAY)
    # Each span is summed by itself: a difference of two running sums would lose its digits.
    is_by_channel = log_decay.shape[3] != 1
    steps = _by_channel(log_decay) if is_by_channel else log_decay
    spans = matmul(b, _transposed(steps) * up_to, later)
    between = b.unary("exp", spans) * up_to
    so_far = b.unary("exp", matmul(b, up_to, log_decay))
    to_end = b.unary("exp", matmul(b, _transposed(later), log_decay))

    def scores(x: Value) -> Value:
        if not is_by_channel:
            return matmul(b, x, _transposed(key)) * between
        products = _by_channel(x) * _transposed(_by_channel(key)) * between
        return shapes.unsqueeze(b.emit("reduce_sum", x=products, axes=[1], keep_dims=False), 0)

    if beta is not None:
        inverse = _unit_lower_inverse(scores(key * beta), rows, columns)
        value = matmul(b, inverse, beta * (value - matmul(b, key * so_far, state)))
    result = matmul(b, scores(query), value) + matmul(b, query * so_far, state)
    kept = state * _transposed(shapes.narrow(so_far, 2, plain(tokens - 1), tokens))
    return [result, kept + matmul(b, _transposed(key * to_end) * real, value)]


def _unit_lower_inverse(x: Value, rows: Value, columns: Value) -> Value:
    """(1 + the part of x below the diagonal) ** -1, by block substitution.

    Each round joins the inverses of neighbouring blocks. Unlike a power series, this holds
    nothing larger than the result.
    """
    b = x.builder
    inverse = b.cast(b.elementwise("equal", rows, columns), DType.FP32)
    for size in _doublings(b, x.shape[-1]):
        row, column = rows // size, columns // size
        is_corner = b.elementwise("equal", row // 2, column // 2) & (row > column)
        corners = x * b.cast(is_corner, DType.FP32)
        inverse -= corners if size == 1 else matmul(b, matmul(b, inverse, corners), inverse)
    return inverse


@lowers(recurrence.linear_recurrence, fold=False)
def linear_recurrence(
    b: Builder, decay: Value, update: Value, state: Value, count: Value | None
) -> list[Value]:
    """A parallel scan: each round joins every step to the one twice as far back."""
    tokens = update.shape[0]

    def earlier(x: Value, distance: int, filling: float) -> Value:
        amounts = [distance, 0, *[0, 0] * (x.rank - 1)]
        padded = b.emit("pad", x=x, pad=amounts, mode="constant", constant_val=filling)
        return shapes.narrow(padded, 0, 0, tokens)

    for distance in _doublings(b, tokens):
        update = update + decay * earlier(update, distance, 0.0)
        decay = decay * earlier(decay, distance, 1.0)
    states = update + decay * state
    return [states, _last(states, 0, 1, 0, count)]


@lowers(recurrence.with_history)
def with_history(
    b: Builder, x: Value, axis: int, reach: int, state: Value, count: Value | None
) -> list[Value]:
    joined = shapes.concat([state, x], axis)
    return [joined, _last(joined, axis, reach, reach, count)]


@lowers(recurrence.running_sum)
def running_sum(b: Builder, x: Value, axis: int, state: Value, count: Value | None) -> list[Value]:
    sums = cumsum(b, x, axis) + state
    return [sums, _last(sums, axis, 1, 0, count)]


def _last(x: Value, axis: int, length: int, before: int, count: Value | None) -> Value:
    """The last entries that are not padding, where `before` entries precede the tokens."""
    b, size = x.builder, x.shape[axis]
    if count is None:
        return shapes.narrow(x, axis, plain(size - length), size)
    along = b.literal([int(each == axis) for each in range(x.rank)])
    begin = (count + (before - length)) * along
    return b.emit("slice_by_size", x=x, begin=begin, size=shapes.replaced(x.shape, axis, length))


def _doublings(b: Ops, length: Size) -> list[int]:
    """1, 2, 4 and so on, below the greatest value of `length`."""
    return [1 << power for power in range(int(b.sizes.bounds(length)[1] - 1).bit_length())]


def _by_channel(x: Value) -> Value:
    """From (1, heads, tokens, width) to (heads, width, tokens, 1)."""
    return shapes.permute(x, [1, 3, 2, 0])


def _transposed(x: Value) -> Value:
    return shapes.transpose(x, -2, -1)
