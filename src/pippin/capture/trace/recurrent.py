"""Keeps each recurrent layer as one call. Export would unroll it, and so fix its length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

KINDS = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


@torch.library.custom_op("pippin::recurrent", mutates_args=())
def _recurrent(
    kind: str,
    x: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    start = state if kind == "lstm" else state[0]
    options = has_biases, layers, 0.0, False, bidirectional, batch_first
    return [result.contiguous() for result in getattr(torch, kind)(x, start, weights, *options)]


@_recurrent.register_fake
def _(kind: str, x: Tensor, state: list[Tensor], *options: Any) -> list[Tensor]:
    *_, bidirectional, _ = options
    width = state[0].shape[-1] * (2 if bidirectional else 1)
    return [x.new_empty(*x.shape[:2], width), *(x.new_empty(part.shape) for part in state)]


RECURRENT = torch.ops.pippin.recurrent.default


class WholeRecurrentLayers(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The overload for packed sequences has its weights one place later.
        if func in KINDS and len(args) == 9 and isinstance(args[3], bool):
            x, state, weights, has_biases, layers, dropout, train, *layout = args
            if not (train and dropout):
                parts = [state] if isinstance(state, Tensor) else list(state)
                return tuple(RECURRENT(KINDS[func], x, parts, weights, has_biases, layers, *layout))
        return func(*args, **(kwargs or {}))
