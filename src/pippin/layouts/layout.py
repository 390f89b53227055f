"""The layouts, as data."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from pippin.graph.decoder import EXACT, Decoder
from pippin.graph.ops.attention import cached_attention
from pippin.graph.ops.recurrence import SCANS
from pippin.graph.ops.tokenwise import expert_linear, rms_norm_by_layer_norm
from pippin.graph.passes.wide_layers import WIDEST_AXIS
from pippin.layouts.head import split_layers
from pippin.layouts.residual import scale_residual_stream, widen_residual_stream
from pippin.package.language_model import LONGEST_CONTEXT, InputRole
from pippin.package.metadata import ComputeUnits

BLOCK = 64
"""The tokens in a call, where their number is fixed or a scan limits it."""


@dataclass(frozen=True)
class Layout:
    compute_units: ComputeUnits
    passes: tuple[Callable[[Decoder], None], ...]
    """They choose among the forms of each op."""
    mask: InputRole = "causal_mask"
    has_fixed_shapes: bool = False
    """If so, blocks are padded, all caches share one state, recurrent state is I/O, contexts form
    a ladder, and the embedding and the head have functions of their own."""
    has_parts: bool = False
    takes_whole_prompts: bool = False
    longest_context: int = LONGEST_CONTEXT


def _widen_scans(decoder: Decoder) -> None:
    for node in decoder.calls_of(*SCANS):
        node.meta[EXACT] = True


def _use_neural_engine_forms(decoder: Decoder) -> None:
    """There, lookups go to the CPU, fused attention has been wrong, and a square overflows."""
    for node in decoder.calls_of(expert_linear):
        node.kwargs = {"gathers": False}
    for node in decoder.calls_of(cached_attention):
        node.kwargs = {"fused": False}
    for node in decoder.calls_of(torch.ops.aten.rms_norm.default):
        if len(node.args) == 4 and len(node.args[1]) == 1:  # type: ignore[arg-type]
            node.target = rms_norm_by_layer_norm


_GPU = Layout("cpu_and_gpu", (widen_residual_stream, _widen_scans), mask="causal_rows")
LAYOUTS = {
    "gpu": _GPU,
    "swift": replace(_GPU, mask="length_mask", takes_whole_prompts=True),
    "ane": Layout(
        "cpu_and_ne",
        (scale_residual_stream, split_layers, _use_neural_engine_forms),
        has_fixed_shapes=True,
        has_parts=True,
        longest_context=WIDEST_AXIS,
    ),
}
