"""Convolution and pooling, over one to three spatial axes."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pippin.runtime.ops.activations import per_channel
from pippin.runtime.ops.registry import Wide, choose, op
from pippin.runtime.ops.shapes import pad_last_axes
from pippin.runtime.packed import Packed
from pippin.runtime.products import project
from pippin.runtime.tensors import within_limit

_CONVS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
_TRANSPOSED = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}
_MAX_POOLS = {3: F.max_pool1d, 4: F.max_pool2d, 5: F.max_pool3d}
_MEAN_POOLS = {3: F.avg_pool1d, 4: F.avg_pool2d, 5: F.avg_pool3d}


def _spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]


def _padding(
    x: Tensor, spans: list[int], strides: list[int], pad_type: str, pad: list[int] | None
) -> list[int]:
    """The amounts before and after each spatial axis."""
    if not 3 <= x.ndim == len(spans) + 2 <= 5:
        raise ValueError(f"a kernel of {len(spans)} axes does not suit shape {tuple(x.shape)}")
    odd_before = choose("pad_type", pad_type, {"custom": 0, "valid": 0, "same": 0, "same_lower": 1})
    if pad_type in ("custom", "valid"):
        return pad if pad and pad_type == "custom" else [0] * 2 * len(spans)
    amounts = []
    for size, span, stride in zip(x.shape[2:], spans, strides, strict=True):
        total = max(0, (math.ceil(size / stride) - 1) * stride + span - size)
        before = (total + odd_before) // 2
        amounts += [before, total - before]
    return amounts


@op()
def conv(
    x: Tensor,
    weight: Tensor | Packed,
    strides: list[int],
    pad: list[int],
    dilations: list[int],
    bias: Tensor | None = None,
    pad_type: str = "valid",
    groups: int = 1,
) -> Tensor:
    amounts = _padding(x, _spans(weight.shape[2:], dilations), strides, pad_type, pad)
    if groups == math.prod(weight.shape[2:]) == max(strides) == 1 and not any(amounts):
        matrix = weight if isinstance(weight, Packed) else weight.flatten(1)
        return project(x.movedim(1, -1), matrix, bias).movedim(-1, 1)
    if isinstance(weight, Packed):
        weight = weight.decoded()
    if amounts[::2] != amounts[1::2]:
        x, amounts = pad_last_axes(x, amounts), [0] * len(amounts)
    sizes = zip(x.shape[2:], amounts[::2], strides, strict=True)
    within_limit([len(x), len(weight), *((size + 2 * each) // step for size, each, step in sizes)])
    # The layout carries on through later ops, and spares oneDNN from reordering at each layer.
    layout = torch.channels_last if x.ndim == 4 else torch.preserve_format
    x, weight = (each.to(torch.float32, memory_format=layout) for each in (x, weight))
    bias = None if bias is None else bias.float()
    return _CONVS[x.ndim](x, weight, bias, strides, amounts[::2], dilations, groups)


@op()
def conv_quantized(
    x: Tensor,
    weight: Wide,
    quantization_type: str,
    quant_scale: Wide,
    quant_bias: Wide,
    strides: list[int],
    pad: list[int],
    dilations: list[int],
    bias: Tensor | None = None,
    nbits: int = 8,
    pad_type: str = "valid",
    groups: int = 1,
) -> Tensor:
    if quantization_type != "linear":
        raise ValueError(f"Apple does not define quantization_type {quantization_type!r}")
    per_filter = [-1] + [1] * (weight.ndim - 1)
    weight = weight * quant_scale.reshape(per_filter) + quant_bias.reshape(per_filter)
    return conv(x, weight, strides, pad, dilations, bias, pad_type, groups)


@op()
def conv_transpose(
    x: Wide,
    weight: Wide,
    bias: Wide | None = None,
    pad: list[int] | None = None,
    output_shape: list[int] | None = None,
    pad_type: str = "valid",
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    groups: int = 1,
) -> Tensor:
    ones = [1] * (x.ndim - 2)
    strides = strides or ones
    reach = zip(x.shape[2:], strides, _spans(weight.shape[2:], dilations or ones), strict=True)
    within_limit(
        [len(x), weight.shape[1] * groups, *((n - 1) * step + span for n, step, span in reach)]
    )
    full = _TRANSPOSED[x.ndim](x, weight, None, strides, 0, 0, groups, dilations or ones)
    same = choose("pad_type", pad_type, {"custom": False, "valid": False, "same": True})
    pad = pad if pad and pad_type == "custom" else [0] * 2 * len(ones)
    amounts = []
    for axis, (size, stride) in enumerate(zip(full.shape[2:], strides, strict=True)):
        before, after = pad[2 * axis : 2 * axis + 2]
        wanted = x.shape[2 + axis] * stride if same else size - before - after
        wanted = output_shape[2 + axis] if output_shape else wanted
        before = max(0, size - wanted) // 2 if same else before
        amounts += [-before, wanted - size + before]
    result = pad_last_axes(full, amounts)
    return result if bias is None else result + per_channel(bias, result)


def _windows(
    x: Tensor,
    kernel: list[int],
    strides: list[int] | None,
    pad_type: str,
    pad: list[int] | None,
    ceil_mode: bool,
) -> tuple[list[int], list[int], list[int]]:
    """A pool's strides, its padding, and the further padding by which `ceil_mode` overhangs."""
    strides = strides or [1] * len(kernel)
    amounts = _padding(x, kernel, strides, pad_type, pad)
    overhang = [0] * len(amounts)
    for axis, (size, span, stride) in enumerate(zip(x.shape[2:], kernel, strides, strict=True)):
        before, after = amounts[2 * axis : 2 * axis + 2]
        room = size + before + after - span
        last_start = math.ceil(room / stride) * stride
        if ceil_mode and (last_start < size + before or before == after == 0):
            overhang[2 * axis + 1] = last_start - room
    return strides, amounts, overhang


def _window_means(x: Tensor, kernel: list[int], strides: list[int], *paddings: list[int]) -> Tensor:
    amounts = [sum(each) for each in zip(*paddings, strict=True)]
    return _MEAN_POOLS[x.ndim](pad_last_axes(x, amounts), kernel, strides)


@op()
def max_pool(
    x: Wide,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    strides, *paddings = _windows(x, kernel_sizes, strides, pad_type, pad, ceil_mode)
    amounts = [sum(each) for each in zip(*paddings, strict=True)]
    return _MAX_POOLS[x.ndim](pad_last_axes(x, amounts, -math.inf), kernel_sizes, strides)


@op()
def avg_pool(
    x: Wide,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Tensor:
    strides, amounts, overhang = _windows(x, kernel_sizes, strides, pad_type, pad, ceil_mode)
    means = _window_means(x, kernel_sizes, strides, amounts, overhang)
    if not any(amounts + overhang):
        return means
    counted = pad_last_axes(torch.ones_like(x[:1, :1]), amounts, not exclude_padding_from_average)
    return means / _window_means(counted, kernel_sizes, strides, overhang)


@op()
def l2_pool(
    x: Wide,
    kernel_sizes: list[int],
    pad_type: str,
    strides: list[int] | None = None,
    pad: list[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    strides, *paddings = _windows(x, kernel_sizes, strides, pad_type, pad, ceil_mode)
    means = _window_means(x.square(), kernel_sizes, strides, *paddings)
    return (means * math.prod(kernel_sizes)).sqrt_()
