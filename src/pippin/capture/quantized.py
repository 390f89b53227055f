"""What a quantized source holds. Its weights are captured as the floats that they stand for."""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from pippin.capture.movement import CASTS, RESHAPES, TRANSPOSES
from pippin.capture.nodes import operator_of
from pippin.capture.origins import origin_of
from pippin.capture.program import Capture, Weight

aten = torch.ops.aten

UNPACKED = "unpacked_as"
"""The attribute that names a weight which was taken out of a layer's packed parameters."""

_PASSES_ON = {*CASTS, *RESHAPES, *TRANSPOSES, aten.permute}
# Unwrapping a tensor subclass renames it for its first inner tensor.
_UNWRAPPED = re.compile(r"parametrizations\.(\w+)\.original\d+$")
_QUANTIZER = re.compile(r"(::|fake_)quantize_(per_|affine)")
# coremltools' `optimize.torch` leaves float weights, and describes them in buffers so named.
_COREMLTOOLS_MARK = "_COREML_"
_IN_FLOATS = "which the source rounds to 8 bits, stay float"


@dataclass(frozen=True)
class Quantization:
    """What is known of a source that was quantized, palettized or pruned."""

    weights: Container[str]
    """The paths of those that say so themselves. Others are told by their values."""
    notes: list[str]
    """What the report must say of its activations."""

    def has_weight(self, name: str) -> bool:
        return _UNWRAPPED.sub(r"\1", name) in self.weights


def quantization_of(*sources: Any, captures: Iterable[Capture] = ()) -> Quantization | None:
    """With no `captures`, the sources are taken to be traced with their plain weights alone."""
    held = {name: tensor for source in sources for name, tensor in _tensors(source)}
    weights = {name: tensor for name, tensor in held.items() if is_quantized(tensor)}
    modules = [each for x in sources if isinstance(x, nn.Module) for each in x.modules()]
    is_recurrent = any(hasattr(each, "_all_weight_values") for each in modules)
    is_packed = is_recurrent or any(hasattr(each, "_packed_params") for each in modules)
    captures, notes = list(captures), []
    if dynamic := sum(len(_dynamic_quantizers(each)) for each in captures):
        notes.append(
            f"activations that get their range in each call: {dynamic} (that adds ops and saves no"
            " time in Core ML, so quantizing only the weights gives a faster package)"
        )
    wanting = filter(_quantizes_inputs, weights.values())
    if dropped := sum(not (captures and rounds_inputs(weight)) for weight in wanting):
        notes.append(f"the activations of {dropped} layers, {_IN_FLOATS}")
    if is_recurrent:
        notes.append(f"the activations of recurrent layers, {_IN_FLOATS}")
    is_marked = any(_COREMLTOOLS_MARK in name or _are_codes(held[name]) for name in held)
    is_marked |= any(type(each).__module__.startswith("torchao.") for each in modules)
    calls = (node.target for each in captures for node in each.graph.nodes)
    if weights or is_packed or is_marked or any(map(is_quantizer, calls)):
        return Quantization(weights.keys(), notes)
    return None


def has_modes(module: nn.Module) -> bool:
    """Not so for the layers that torch.ao converts to, which it leaves in training mode."""
    home = type(module).__module__
    is_converted = home.startswith("torch.ao.nn.") and ".quantized." in home
    return not (is_converted or isinstance(module, nn.ModuleList | nn.Identity))


def is_quantizer(op: Any) -> bool:
    """Whether an op rounds its first argument to a grid."""
    return hasattr(op, "_schema") and bool(_QUANTIZER.search(op._schema.name))


def is_quantized(tensor: Tensor) -> bool:
    """Whether it is one of torchao's tensors, which hold codes and can give their values."""
    kind = type(tensor)
    return kind.__module__.startswith("torchao.") and kind.dequantize is not Tensor.dequantize


def rounds_inputs(weight: Any) -> bool:
    """Whether the kernel for one of torchao's weights rounds its input to eight-bit integers."""
    return _quantizes_inputs(weight) and _are_codes(weight.qdata)


def dequantized(tensor: Any) -> Tensor:
    """Integers are scaled in float32, so that the values are still on their grid."""
    codes = getattr(tensor, "qdata", None)
    if codes is None or codes.dtype != torch.int8 or codes.shape != tensor.shape:
        return tensor.dequantize()
    grid = tensor.block_size, tensor.scale.float(), tensor.zero_point
    return torch.ops.torchao.dequantize_affine(codes, *grid, torch.int8)


def plain(tensor: Tensor) -> Tensor:
    """An ordinary tensor that does the same in a layer."""
    if not is_quantized(tensor):
        return tensor
    factors = getattr(tensor, "act_pre_scale", None)
    return dequantized(tensor) if factors is None else dequantized(tensor) * factors


def prepare_quantized(
    graph: fx.Graph, weights: dict[fx.Node, Weight], held: Mapping[fx.Node, Tensor]
) -> None:
    """Dequantizes the weights that are used whole. An exported program may use their parts."""
    for node, (name, tensor) in weights.items():
        if node.users:
            if own := getattr(held[node], UNPACKED, None):
                name = f"{origin_of(next(iter(node.users))).module}.{own}".lstrip(".")
            weights[node] = Weight(name, plain(tensor))
    _scale_before_products(graph, weights)


def _tensors(source: Any) -> Iterable[tuple[str, Tensor]]:
    if isinstance(source, ExportedProgram):
        return source.state_dict.items()
    if isinstance(source, nn.Module):
        return [*source.named_parameters(remove_duplicate=False), *source.named_buffers()]
    return ()


def _are_codes(tensor: Tensor) -> bool:
    return tensor.dtype == torch.int8 and tensor.ndim > 1


def _quantizes_inputs(weight: Any) -> bool:
    return any(
        getattr(weight, each, None) for each in ("activation_quantization", "act_quant_kwargs")
    )


def _dynamic_quantizers(capture: Capture) -> list[fx.Node]:
    varying = set(capture.inputs.values())
    for node in capture.graph.nodes:
        if operator_of(node) is not aten.sym_size and not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    quantizers = (node for node in capture.graph.nodes if is_quantizer(node.target))
    return [node for node in quantizers if not varying.isdisjoint(node.all_input_nodes[1:2])]


def _scale_before_products(graph: fx.Graph, weights: Container[fx.Node]) -> None:
    """`(x @ codes) * scale` becomes `x @ (codes * scale)`, which cannot overflow float16."""
    for product in graph.find_nodes(op="call_function", target=aten.mm.default):
        (x, codes), users = product.args, list(product.users)
        if len(users) != 1 or users[0].target is not aten.mul.Tensor:
            continue
        (scaling,) = users
        scale = scaling.args[1]
        is_codes = _source(codes) in weights and _source(codes).meta["val"].dtype == torch.int8
        if is_codes and _source(scale) in weights and scale.meta["val"].ndim <= 1:
            scaling.args = (codes, scale)
            scaling.replace_all_uses_with(product)
            scaling.meta["val"] = codes.meta["val"]
            product.args = (x, scaling)
            scaling.append(product)


def _source(node: Any) -> Any:
    while operator_of(node) in _PASSES_ON:
        node = node.args[0]
    return node
