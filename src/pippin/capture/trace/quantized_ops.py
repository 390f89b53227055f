"""Traces quantized kernels as float ops, with a rounding wherever the kernels round.

torch.ao's quantized tensors cannot be traced. Each is a float tensor here, marked with its grid.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pippin.capture.quantized import UNPACKED, dequantized, is_quantized, rounds_inputs
from pippin.capture.trace.internals import (
    DisableTorchFunction,
    FakeTensor,
    disable_proxy_modes_tracing,
    pytree,
    unset_fake_temporarily,
)
from pippin.capture.trace.recorder import Untraceable
from pippin.sources.exported_file import QUANTIZED_OPS

_RANGES = {torch.quint8: (0, 255), torch.qint8: (-128, 127), torch.qint32: (-(2**31), 2**31 - 1)}
_GRID = "quantized_to"
_TORCHAO_LAYERS = (functional.linear, functional.conv2d)
_RECURRENT: dict[Any, Any] = {torch.quantized_lstm: torch.lstm, torch.quantized_gru: torch.gru}
# Each takes the arguments of the kernel of its name, but for the result's scale and zero point.
_KERNELS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("add", "add_scalar"), operator.add),
    **dict.fromkeys(("mul", "mul_scalar"), operator.mul),
    **{name: getattr(torch, name) for name in ("cat", "matmul", "softmax", "sigmoid", "celu")},
    **{
        name: getattr(functional, name)
        for name in ("elu", "hardswish", "leaky_relu", "relu6", "threshold", "prelu", "dropout")
    },
    **{name: getattr(functional, name) for name in ("layer_norm", "group_norm")},
    "clamp": torch.clamp,
    "instance_norm": lambda x, weight, bias, eps: functional.instance_norm(
        x, weight=weight, bias=bias, eps=eps
    ),
    **dict.fromkeys(
        ("batch_norm2d", "batch_norm3d"),
        lambda x, weight, bias, *statistics: functional.batch_norm(
            x, statistics[0], statistics[1], weight, bias, eps=statistics[2]
        ),
    ),
}
# The scale, and the code of zero counted from the lowest, of ops whose range is known.
_FIXED_GRIDS = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (1 / 128, 128)}
_BLENDS = ("avg_pool", "mean", "interpolate", "upsample", "gelu", "leaky_relu", "hardtanh", "clamp")


class Grid(NamedTuple):
    scale: float
    """Zero if it depends on the data."""
    zero_point: int
    dtype: torch.dtype

    def marking(self, x: Tensor) -> Tensor:
        vars(x)[_GRID] = self
        return x

    def rounding(self, x: Tensor) -> Tensor:
        if self.scale:
            grid = self.scale, self.zero_point, *_RANGES[self.dtype]
            x = _fake_quantize(x, *grid)
        return self.marking(x)


_QUESTIONS: dict[Any, Callable[[Grid], Any]] = {
    Tensor.is_quantized.__get__: lambda _: True,  # type: ignore[attr-defined]
    Tensor.q_scale: lambda grid: grid.scale,
    Tensor.q_zero_point: lambda grid: grid.zero_point,
}


class QuantizedOps(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._has_grids = False
        self._unpacked: dict[int, tuple[Any, Any]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _TORCHAO_LAYERS and len(args) > 1 and is_quantized(args[1]):
            return func(*self._torchao_operands(*args[:2]), *args[2:], **kwargs)
        if func in _QUANTIZERS:
            self._has_grids = True
            return _QUANTIZERS[func](*args, **kwargs)
        if func in _RECURRENT:
            return self._recurrent(_RECURRENT[func], *args)
        if getattr(func, "_qualified_op_name", "").startswith("quantized::"):
            return self._kernel(func, args, kwargs)
        grid = _grid_among(args) if self._has_grids else None
        return _on_grid(grid, func, args, kwargs) if grid else func(*args, **kwargs)

    def _kernel(self, packet: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        arguments, output = _bound(packet, args, kwargs)
        name = packet.__name__
        words = name.split("_")
        if name in _KERNELS:
            result = _KERNELS[name](*arguments)
        elif name.removesuffix("_relu") in _KERNELS:
            result = _KERNELS[name.removesuffix("_relu")](*arguments).relu()
        elif words[0].startswith(("linear", "conv")):
            result = self._layer(words, *arguments)
        elif name in ("embedding_byte", "embedding_4bit"):
            table = self._unpack(arguments[0], torch.ops.quantized.embedding_bag_unpack)
            return functional.embedding(arguments[1], table)
        else:
            cure = "Leave this layer out of quantization, or export the float model with PT2E."
            raise Untraceable(f"quantized.{name}", "Pippin does not know this kernel", cure)
        if "dynamic" in words or (grid := _grid_among(args)) is None:
            return result
        if output and output[0] is not None:
            return Grid(float(output[0]), int(output[1]), grid.dtype).rounding(result)
        is_rescaled = name.startswith(("add", "mul"))
        return grid._replace(scale=0).marking(result) if is_rescaled else grid.rounding(result)

    def _layer(self, words: list[str], x: Tensor, *rest: Any) -> Tensor:
        added, (packed, *options) = (rest[0], rest[1:]) if "add" in words else (0, rest)
        if "dynamic" in words and "fp16" not in words:
            # QNNPACK always uses all eight bits.
            is_reduced = any(options) and torch.backends.quantized.engine != "qnnpack"
            x = _rounded_over_its_range(x, 127 if is_reduced else 255)
        if words[0] == "linear":
            kernel = "linear_unpack_fp16" if "fp16" in words else "linear_unpack"
            y = functional.linear(x, *self._unpack(packed, getattr(torch.ops.quantized, kernel)))
        else:
            name = "_".join(words[:2]) if words[0] == "conv" else words[0]
            weight, bias = self._unpack(packed, getattr(torch.ops.quantized, f"{name}_unpack"))
            axes = weight.ndim - 2
            settings = ("stride", "padding", "dilation", *["output_padding"] * (words[0] == "conv"))
            with _untraced():
                geometry = {each: getattr(packed, each)()[-axes:] for each in settings}
                geometry["groups"] = packed.groups()
            y = getattr(functional, name)(x, weight, bias, **geometry)
        y = y + added if "add" in words else y
        if "leaky" in words:
            return functional.leaky_relu(y, *options)
        return y.relu() if "relu" in words else y.tanh() if "tanh" in words else y

    def _recurrent(
        self, layer: Callable[..., Any], x: Tensor, state: Any, cells: Any, *options: Any
    ) -> Any:
        """Core ML's recurrent ops cannot round their own state, so they run in floats."""
        if not isinstance(cells, list):
            raise Untraceable("a quantized recurrent layer", "it is packed", "Pad the sequences.")
        weights = []
        for number, cell in enumerate(cells):
            (inner, first), (outer, second) = self._unpack(cell, _cell_parameters)
            vars(inner)[UNPACKED], vars(outer)[UNPACKED] = (
                f"weight_{kind}_{number}" for kind in ("ih", "hh")
            )
            weights += [inner, outer, first, second]
        _, layers, _, _, *layout = options
        return layer(x, state, weights, True, layers, 0.0, False, *layout)

    def _unpack(self, packed: Any, unpack: Callable[[Any], Any]) -> Any:
        """Real float tensors, which are the same for each call of one layer."""

        def plain(tensor: Tensor) -> Tensor:
            result = (tensor.dequantize() if tensor.is_quantized else tensor).detach().contiguous()
            vars(result)[UNPACKED] = "weight" if result.ndim > 1 else "bias"
            return result

        if id(packed) not in self._unpacked:
            with _untraced():
                tensors = pytree.tree_map_only(Tensor, plain, unpack(packed))
            self._unpacked[id(packed)] = packed, tensors
        return self._unpacked[id(packed)][1]

    def _torchao_operands(self, x: Tensor, weight: Any) -> tuple[Tensor, Tensor]:
        """The input as the weight's own kernel would round it, and the weight to go with that."""
        with _untraced():
            if not rounds_inputs(weight):
                return x, weight
        if (factors := getattr(weight, "act_pre_scale", None)) is None:
            return _rounded_for(weight, x), weight
        return _rounded_for(weight, x * factors), self._unpack(weight, dequantized)


def _fake_quantize(
    input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Tensor:
    """PyTorch's own op cannot be traced at flexible sizes. PT2E's pair can."""
    grid = scale, zero_point, quant_min, quant_max
    if all(isinstance(size, int) for size in input.shape):
        return torch.fake_quantize_per_tensor_affine(input, *grid)
    import_module(QUANTIZED_OPS["quantized_decomposed"])
    ops, is_byte = torch.ops.quantized_decomposed, quant_max - quant_min < 256
    dtype = torch.int32 if not is_byte else torch.int8 if quant_max < 128 else torch.uint8
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(input, *grid, dtype), *grid, dtype)


def _quantize(input: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
    return Grid(float(scale), int(zero_point), dtype).rounding(input)


def _quantize_channels(
    input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: torch.dtype
) -> Tensor:
    grid = scales.float(), zero_points.int(), axis, *_RANGES[dtype]
    return Grid(0, 0, dtype).marking(torch.fake_quantize_per_channel_affine(input, *grid))


def _observe_and_quantize(
    x: Tensor, observes: Tensor, quantizes: Tensor, *state_and_settings: Any
) -> Tensor:
    """The fused op of quantization-aware training."""
    _, _, scale, zero_point, _, least, most, axis, per_channel, _ = state_and_settings
    if observes.item():
        raise Untraceable(
            "a fake quantizer",
            "its observer is on, so that its range would change with every call",
            "Call model.apply(torch.ao.quantization.disable_observer) first.",
        )
    if not quantizes.item():
        return x
    if per_channel:
        return torch.fake_quantize_per_channel_affine(x, scale, zero_point, axis, least, most)
    return _fake_quantize(x, scale.item(), zero_point.item(), least, most)


_QUANTIZERS: dict[Any, Callable[..., Tensor]] = {
    torch.fake_quantize_per_tensor_affine: _fake_quantize,
    torch.quantize_per_tensor: _quantize,
    torch.quantize_per_channel: _quantize_channels,
    torch.fused_moving_avg_obs_fake_quant: _observe_and_quantize,
}


def _on_grid(grid: Grid, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An ordinary op, whose result in PyTorch is quantized as its operand is."""
    name = getattr(func, "__name__", "")
    if func in _QUESTIONS:
        return _QUESTIONS[func](grid)
    if name == "dequantize":
        return args[0].view_as(args[0])
    if name == "int_repr":
        codes = (args[0] / grid.scale).round() + grid.zero_point
        return codes.to(torch.uint8 if grid.dtype == torch.quint8 else torch.int8)
    result = func(*args, **kwargs)
    if name in _FIXED_GRIDS:
        scale, zero = _FIXED_GRIDS[name]
        return Grid(scale, _RANGES[grid.dtype][0] + zero, grid.dtype).rounding(result)
    is_blended = any(word in name for word in (*_BLENDS, "cat"))
    mark = grid.rounding if is_blended else grid.marking
    if isinstance(result, FakeTensor):
        return mark(result) if result.is_floating_point() else result
    for part in result if isinstance(result, tuple | list) else ():
        if isinstance(part, FakeTensor) and part.is_floating_point():
            grid.marking(part)
    return result


def _grid_among(args: Any) -> Grid | None:
    operands = args[0] if args and isinstance(args[0], tuple | list) else args
    grids = (vars(each).get(_GRID) for each in operands if isinstance(each, FakeTensor))
    return next(filter(None, grids), None)


def _bound(packet: Any, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """A kernel's operands and settings, and apart from them its result's scale and zero point."""
    schemas = (getattr(packet, name)._schema.arguments for name in packet.overloads())
    parameters = next(
        each
        for each in schemas
        if len(args) <= len(each)
        and all(x.name in kwargs or x.has_default_value() for x in each[len(args) :])
    )
    names = [each.name for each in parameters]
    values = [*args, *(kwargs[name] for name in names[len(args) :] if name in kwargs)]
    at = next((at for at, name in enumerate(names) if "zero_point" in name), None)
    return (values, []) if at is None else (values[: at - 1] + values[at + 1 :], values[at - 1 :])


def _cell_parameters(cell: Any) -> list[Any]:
    return [packed.__getstate__()[0] for packed in cell.__getstate__()[0][4]]


def _rounded_over_its_range(x: Tensor, most: int) -> Tensor:
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    # The kernels keep the scale within float16.
    scale = ((high - low) / most).clamp(min=6.1e-5)
    zero_point = (-low / scale).round().clamp(0, most)
    return _fake_quantize(x, scale, zero_point, 0, most)


def _rounded_for(weight: Any, x: Tensor) -> Tensor:
    """By torchao's own ops, as an exported program has them."""
    ops = torch.ops.torchao
    how = getattr(weight, "act_quant_kwargs", None)
    is_whole = how is not None and type(how.granularity).__name__ == "PerTensor"
    block = list(x.shape) if is_whole else [*[1] * (x.ndim - 1), x.shape[-1]]
    codes = torch.int8, *((-64, 63) if how and how.reduce_range else (-128, 127))
    if (scale := getattr(weight, "act_quant_scale", None)) is None:
        mapping = how.mapping_type.name if how else "ASYMMETRIC"
        grid = ops.choose_qparams_affine(x, mapping, block, *codes, None, None, torch.int8)
    else:
        zero_point = weight.act_quant_zero_point
        grid = scale, torch.zeros_like(scale) if zero_point is None else zero_point
    rounded = ops.quantize_affine(x, block, *grid, *codes)
    return ops.dequantize_affine(rounded, block, *grid, *codes)


@contextmanager
def _untraced() -> Iterator[None]:
    with DisableTorchFunction(), disable_proxy_modes_tracing(), unset_fake_temporarily():
        yield
