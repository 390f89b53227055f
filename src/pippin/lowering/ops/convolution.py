"""Convolutions, plain and transposed."""

import math
from typing import Any

from torch import ops

from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.padding import Margins, pad_constant
from pippin.lowering.registry import lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Value, is_static, plain
from pippin.package.types import DType

aten = ops.aten


def per_axis(option: int | list[int], axes: int) -> list[int]:
    """One number for each spatial axis. PyTorch lets a single one stand for all."""
    given = list(option) if isinstance(option, list | tuple) else [option]
    if not is_static(*given):
        raise Unsupported(
            "its window depends on a flexible size", "Use a fixed window, or adaptive pooling."
        )
    return given * axes if len(given) == 1 else given


def padding_options(margins: Margins) -> dict[str, Any]:
    amounts = [amount for pair in margins for amount in pair]
    return {"pad_type": "custom" if any(amounts) else "valid", "pad": amounts}


@lowers(aten.convolution, aten._convolution)
def convolution(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: Any,
) -> Value:
    if transposed:
        return conv_transpose(b, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(b, x, weight, bias, stride, padding, dilation, groups)


@lowers(aten.conv1d, aten.conv2d, aten.conv3d)
def conv(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
) -> Value:
    _require_supported(x, weight, groups)
    axes = weight.rank - 2
    strides, dilations = per_axis(stride, axes), per_axis(dilation, axes)
    if padding == "same":
        totals = [(size - 1) * gap for size, gap in zip(weight.shape[2:], dilations, strict=True)]
        margins = [(total // 2, total - total // 2) for total in totals]
    else:
        margins = [(n, n) for n in per_axis(0 if isinstance(padding, str) else padding, axes)]
    # Computed weights cannot be dilated, and a grouped, strided, dilated 1-D conv has crashed
    # (pytorch/executorch#11688). Zeros between the taps do the same.
    if not weight.is_constant or (axes == 1 and groups > 1 and strides != [1]):
        weight, dilations = _spread(weight, dilations), [1] * axes
    result = b.emit(
        "conv",
        x=shapes.with_rank(x, weight.rank),
        weight=weight,
        bias=bias if bias is not None and bias.is_constant else None,
        strides=strides,
        dilations=dilations,
        groups=groups,
        **padding_options(margins),
    )
    if bias is not None and not bias.is_constant:
        result += shapes.per_channel(bias, result.rank)
    return unbatched(result, b.result.shape)


@lowers(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def conv_transpose(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    output_padding: list[int],
    groups: int,
    dilation: list[int],
) -> Value:
    _require_supported(x, weight, groups)
    axes, x = weight.rank - 2, shapes.with_rank(x, weight.rank)
    strides, dilations = per_axis(stride, axes), per_axis(dilation, axes)
    crops, extras = per_axis(padding, axes), per_axis(output_padding, axes)
    # Devices disagree on uneven padding (apple/coremltools#2324), so the op crops evenly or not at
    # all, and the rest is done after it.
    inside = weight.is_constant and not any(extras)
    margins = [(0, 0) if inside else (-n, e - n) for n, e in zip(crops, extras, strict=True)]
    takes_bias = bias is not None and bias.is_constant and all(after <= 0 for _, after in margins)
    options: dict[str, Any] = {"bias": bias if takes_bias else None, "groups": groups}
    if weight.is_constant:
        options |= padding_options([(n, n) if inside else (0, 0) for n in crops])
        full = b.emit(
            "conv_transpose", x=x, weight=weight, strides=strides, dilations=dilations, **options
        )
    else:
        kernel = _spread(_mirrored(weight, groups), dilations)
        options |= padding_options([(size - 1, size - 1) for size in kernel.shape[2:]])
        full = b.emit("conv", x=_spread(x, strides), weight=kernel, **options)
    result = pad_constant(full, margins)
    if bias is not None and not takes_bias:
        result += shapes.per_channel(bias, result.rank)
    return unbatched(result, b.result.shape)


def unbatched(result: Value, shape: tuple[Any, ...]) -> Value:
    """`result` with the sizes of `shape`, less the batch axis that an unbatched input was given."""
    return shapes.reshape(shapes.settle(result, (1,) * (result.rank - len(shape)) + shape), shape)


def _require_supported(x: Value, weight: Value, groups: int) -> None:
    if x.dtype is not DType.FP32:
        raise Unsupported("Core ML convolves only floats", "Cast the input and weight to float.")
    if not is_static(groups, *weight.shape):
        raise Unsupported("its weight has a flexible size", "Give the weight a fixed shape.")


def _spread(x: Value, steps: list[int]) -> Value:
    """`x` with its entries `steps` apart along each spatial axis, and zeros between them."""
    b = x.builder
    for axis, step in enumerate(steps, 2):
        if step > 1:
            size, shape = x.shape[axis], list(x.shape)
            shape[axis] = plain(size * step)
            parts = [x, *[b.full(x.shape, 0, x.dtype)] * (step - 1)]
            woven = shapes.settle(b.emit("concat", values=parts, axis=axis, interleave=True), shape)
            x = shapes.narrow(woven, axis, 0, plain((size - 1) * step + 1))
    return x


def _mirrored(weight: Value, groups: int) -> Value:
    """The weight of the plain convolution that a transposed one amounts to."""
    inputs, outputs, *kernel = weight.shape
    flipped = weight.builder.emit("reverse", x=weight, axes=list(range(2, weight.rank)))
    grouped = shapes.reshape(flipped, (groups, inputs // groups, outputs, math.prod(kernel)))
    return shapes.reshape(
        shapes.transpose(grouped, 1, 2), (groups * outputs, inputs // groups, *kernel)
    )
