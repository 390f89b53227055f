"""Padding in every mode. Amounts may be negative, or known only at run time."""

from collections.abc import Sequence
from typing import Any

from torch import ops

from pippin.lowering import formulas, indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.value import Scalar, Size, Value, is_static, plain
from pippin.package.types import DType

aten = ops.aten

Margins = Sequence[tuple[Size, Size]]
"""How much goes before and after each of the last axes, outermost first."""


@lowers(aten.pad)
def pad(b: Builder, x: Value, amounts: list[Size], mode: str, value: Scalar | None = None) -> Value:
    margins = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if mode == "constant":
        return pad_constant(x, margins, 0 if value is None else value)
    if mode != "circular" and _fits_op(x, margins[-2:]):
        x, margins = _emit_pad(x, margins[-2:], mode=mode), [*margins[:-2], (0, 0), (0, 0)]
    for axis, (before, after) in enumerate(margins, -len(margins)):
        if (before, after) != (0, 0):
            x = (_wrap if mode == "circular" else _extend)(x, axis, before, after, mode)
    return x


@lowers(aten.constant_pad_nd)
def constant_pad(b: Builder, x: Value, amounts: list[Size], value: Scalar) -> Value:
    return pad(b, x, amounts, "constant", value)


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(b: Builder, x: Value, amounts: list[Size]) -> Value:
    return pad(b, x, amounts, "reflect")


@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(b: Builder, x: Value, amounts: list[Size]) -> Value:
    return pad(b, x, amounts, "replicate")


def pad_constant(x: Value, margins: Margins, value: Scalar = 0) -> Value:
    b = x.builder
    if 0 in x.shape:
        padded = [plain(x.shape[i] + sum(pair)) for i, pair in enumerate(margins, -len(margins))]
        return b.full((*x.shape[: -len(margins)], *padded), value, x.dtype)
    fill = b.cast(value, x.dtype)
    # Core ML's op takes only floats, and fails at run time on computed amounts.
    if x.dtype is DType.FP32 and fill.is_constant:
        fixed = [[max(n, 0) if is_static(n) else 0 for n in pair] for pair in margins]
        x = _emit_pad(x, fixed, mode="constant", constant_val=fill)
        margins = [(m[0] - f[0], m[1] - f[1]) for m, f in zip(margins, fixed, strict=True)]
    for axis, (before, after) in enumerate(margins, -len(margins)):
        x = _border(x, x.axis(axis), before, after, fill)
    return x


def _emit_pad(x: Value, margins: Sequence[Sequence[Size]], **options: Any) -> Value:
    amounts = [amount for pair in margins for amount in pair]
    return x.builder.emit("pad", x=x, pad=amounts, **options) if any(amounts) else x


def _fits_op(x: Value, margins: Margins) -> bool:
    """Whether `pad` will do: devices reflect and replicate the last two axes, up to their size."""
    return x.dtype is DType.FP32 and all(
        is_static(amount) and amount >= 0 and x.builder.sizes.is_at_most(amount, x.shape[axis])
        for axis, pair in enumerate(margins, -len(margins))
        for amount in pair
    )


def _border(x: Value, axis: int, before: Size, after: Size, fill: Value) -> Value:
    b, size = x.builder, x.shape[axis]

    def block_length(amount: Size) -> Size:
        # `concat` fails on an empty operand, so one that could be empty is longer, and is cut.
        return 0 if b.sizes.is_at_most(amount, 0) else b.sizes.maximum(amount, 1)

    def block(length: Size) -> list[Value]:
        shape = shapes.replaced(x.shape, axis, length)
        return [] if length == 0 else [shapes.expand(fill, shape)]

    leading, trailing = block_length(before), block_length(after)
    whole = shapes.concat([*block(leading), x, *block(trailing)], axis)
    return shapes.narrow(whole, axis, plain(leading - before), plain(leading + size + after))


def _extend(x: Value, axis: int, before: Size, after: Size, mode: str) -> Value:
    b, last = x.builder, plain(x.shape[axis] - 1)
    places = b.iota(plain(x.shape[axis] + before + after)) - before
    nearest = formulas.clamp(places, 0, last)
    return indices.take(x, axis, nearest * 2 - places if mode == "reflect" else nearest)


def _wrap(x: Value, axis: int, before: Size, after: Size, _: str) -> Value:
    b = x.builder
    # PyTorch crops first, and wraps what is left.
    x = shapes.narrow(
        x, axis, b.sizes.maximum(-before, 0), plain(x.shape[axis] + b.sizes.minimum(after, 0))
    )
    size, before, after = x.shape[axis], b.sizes.maximum(before, 0), b.sizes.maximum(after, 0)
    if not is_static(before, after):
        tripled = shapes.concat([x, x, x], axis)
        return shapes.narrow(tripled, axis, plain(size - before), plain(2 * size + after))
    tail = [shapes.narrow(x, axis, plain(size - before), size)] if before else []
    head = [shapes.narrow(x, axis, 0, after)] if after else []
    return shapes.concat([*tail, x, *head], axis)
