"""The layouts, as data."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from pippin.errors import PippinError
from pippin.graph.decoder import EXACT, Component
from pippin.graph.ops.attention import attend, cached_attention
from pippin.graph.ops.recurrence import SCANS
from pippin.graph.ops.tokenwise import expert_linear, rms_norm_by_layer_norm
from pippin.graph.passes.wide_layers import WIDEST_AXIS
from pippin.layouts.head import split_layers
from pippin.layouts.residual import scale_residual_stream, widen_residual_stream
from pippin.package.language_model import LONGEST_CONTEXT, InputRole
from pippin.package.metadata import ComputeUnits

BLOCK = 64
"""The tokens in a call, where their number is fixed or a scan limits it."""
SHORT_BLOCK = 8
"""The same after an encoder, where prompts have few tokens."""


@dataclass(frozen=True)
class Layout:
    compute_units: ComputeUnits
    passes: tuple[Callable[[Component], None], ...]
    """They choose among the forms of each op."""
    mask: InputRole = "causal_mask"
    has_fixed_shapes: bool = False
    """If so, blocks are padded, all caches share one state, recurrent state is I/O, and contexts
    form a ladder."""
    has_parts: bool = False
    """If so, the embedding and the head also have functions of their own."""
    takes_whole_prompts: bool = False
    longest_context: int = LONGEST_CONTEXT

    def among_functions(self) -> "Layout":
        """For a package that has other functions too. With ranges, such have failed to load."""
        if self.takes_whole_prompts:
            raise PippinError(
                "swift-transformers calls one function, and this model needs several. Use the gpu"
                " or the ane layout."
            )
        return replace(self, has_fixed_shapes=True, mask="causal_mask")


def _widen_scans(component: Component) -> None:
    for node in component.calls_of(*SCANS):
        node.meta[EXACT] = True


def _use_neural_engine_forms(component: Component) -> None:
    """There, lookups go to the CPU, fused attention has been wrong, and a square overflows."""
    for node in component.calls_of(expert_linear):
        node.kwargs = {"gathers": False}
    for node in component.calls_of(cached_attention, attend):
        node.kwargs = {"fused": False}
    for node in component.calls_of(torch.ops.aten.rms_norm.default):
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
