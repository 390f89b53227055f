"""Rectangular parts of a tensor, and how Core ML's slicing ops spell them."""

from typing import Any

from pippin.lowering.value import Region, Shape, Size, Span, is_static, plain


def along(shape: Shape, axis: int, span: Span) -> Region:
    """The region that is `span` on one axis, and whole on the others."""
    return tuple(span if index == axis else Span(0, size) for index, size in enumerate(shape))


def shape_of(region: Region) -> Shape:
    return tuple(span.length for span in region)


def cut_axes(region: Region, shape: Shape) -> list[int]:
    return [axis for axis, span in enumerate(region) if not span.covers(shape[axis])]


def nested(outer: Region, inner: Region, shape: Shape) -> Region | None:
    """`inner` in the coordinates of the tensor that `outer` is cut from, if that is a region.

    `inner` is a part of a tensor of `shape`: the outer part, give or take axes of size 1.
    """
    sizes = shape_of(outer)
    if [size for size in sizes if size != 1] != [size for size in shape if size != 1]:
        return None
    parts = (span for span, size in zip(inner, shape, strict=True) if size != 1)
    spans = []
    for span, size in zip(outer, sizes, strict=True):
        if size == 1 or (part := next(parts)).covers(size):
            spans.append(span)
        elif span.step == 1:
            start, stop = (plain(span.start + bound) for bound in (part.start, part.stop))
            spans.append(Span(start, stop, part.step))
        else:
            return None
    return tuple(spans)


def parameters(region: Region, shape: Shape, *, from_end: bool) -> dict[str, Any]:
    """The inputs of a slicing op. With `from_end`, a bound such as `size - 1` is written -1."""

    def written(bound: Size, size: Size) -> Size:
        behind = plain(bound - size)
        is_simpler = not is_static(bound) and is_static(behind) and behind < 0
        return behind if from_end and is_simpler else bound

    pairs = list(zip(region, shape, strict=True))
    return {
        "begin": [written(span.start, size) for span, size in pairs],
        "end": [0 if span.stop == size else written(span.stop, size) for span, size in pairs],
        "stride": [span.step for span in region],
        "begin_mask": [span.start == 0 for span in region],
        "end_mask": [span.stop == size for span, size in pairs],
        "squeeze_mask": [False] * len(region),
    }
