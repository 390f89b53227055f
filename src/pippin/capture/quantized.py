"""Weights that torchao has quantized. They are captured as the floats that they stand for."""

import re
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from pippin.capture.movement import CASTS, RESHAPES, TRANSPOSES
from pippin.capture.nodes import operator_of
from pippin.capture.program import Weight

aten = torch.ops.aten

_PASSES_ON = {*CASTS, *RESHAPES, *TRANSPOSES, aten.permute}
# Unwrapping a tensor subclass renames it for its first inner tensor.
_UNWRAPPED = re.compile(r"parametrizations\.(\w+)\.original\d+$")


def is_quantized(tensor: Tensor) -> bool:
    """Whether it is `scale * (qdata - zero_point)` in blocks, with a code in each byte."""
    codes = getattr(tensor, "qdata", None)
    return codes is not None and codes.dtype == torch.int8 and codes.shape == tensor.shape


def plain(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if is_quantized(tensor) else tensor


def quantized_weights(source: Any) -> dict[str, Any]:
    """The quantized weights of a module or an exported program, by path."""
    held: Iterable[tuple[str, Tensor]] = ()
    if isinstance(source, ExportedProgram):
        held = source.state_dict.items()
    elif isinstance(source, nn.Module):
        held = source.named_parameters(remove_duplicate=False)
    return {name: tensor for name, tensor in held if is_quantized(tensor)}


def wrapped_name(name: str) -> str:
    return _UNWRAPPED.sub(r"\1", name)


def prepare_quantized(graph: fx.Graph, weights: dict[fx.Node, Weight]) -> None:
    """Dequantizes the weights that are used whole. An exported program may use their parts."""
    for node, (name, tensor) in weights.items():
        if node.users:
            weights[node] = Weight(name, plain(tensor))
    _scale_before_products(graph, weights)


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
