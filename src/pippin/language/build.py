"""From a causal language model to the packages of a layout, still in memory."""

from collections.abc import Hashable
from typing import get_args

from pippin.errors import PippinError, require_choice
from pippin.language.ane import AneBuilder
from pippin.language.gpu import GpuBuilder, SwiftBuilder
from pippin.language.graph import TextGraph, shape_of
from pippin.language.head import WIDEST_AXIS, split_head
from pippin.language.parts import cut
from pippin.language.residual import scale_residual_stream
from pippin.language.source import Source
from pippin.language.tracing import trace
from pippin.lowering.lowered import LoweredModel
from pippin.package.constant import Constant
from pippin.package.language_model import DECODE, LOGITS, PREFILL, LanguageModel, Layout
from pippin.package.metadata import Loading
from pippin.package.program import Model
from pippin.package.types import Target

PREFILL_BLOCK = 64
# Where swift-transformers looks for the Hub id of the tokenizer.
_HUB_ID_KEY = "co.huggingface.exporters.name"


def build(
    source: Source,
    layout: Layout = "gpu",
    context: int | None = None,
    *,
    target: Target = Target.IOS18,
    parts: int | None = None,
    weight_bits: float = 16,
) -> list[LoweredModel]:
    """One model, or for a large one in the `ane` layout its parts in order.

    `weight_bits` is what a weight will take once compressed, which decides how many parts fit.
    """
    context = source.context(context)
    _require_possible(layout, context, target, parts)
    text = trace(source.model, context)
    vocabulary = shape_of(text.outputs[0])[-1]
    if layout == "ane":
        models = _for_neural_engine(text, target, parts, weight_bits)
    else:
        builder = (SwiftBuilder if layout == "swift" else GpuBuilder)(text, target)
        lowered = builder.lower({LOGITS: text.outputs[0]})
        models = [LoweredModel({"main": lowered}, Model(target, {}))]

    models[0].shell.attachments = source.attachments()
    source.generation_settings.store(models[0].shell)
    for number, model in enumerate((part.shell for part in models), 1):
        if source.hub_id:
            model.user_metadata[_HUB_ID_KEY] = source.hub_id
        Loading(compute_units="cpu_and_ne" if layout == "ane" else "cpu_and_gpu").store(model)
        LanguageModel(
            layout=layout,
            context=context,
            vocabulary=vocabulary,
            stop_tokens=source.stop_tokens,
            special_tokens=source.special_tokens,
            part=number,
            parts=len(models),
        ).store(model)
    return models


def _for_neural_engine(
    text: TextGraph, target: Target, count: int | None, weight_bits: float
) -> list[LoweredModel]:
    scale_residual_stream(text)
    split_head(text)
    models = []
    for part in cut(text, count, weight_bits):
        shared: dict[Hashable, Constant] = {}
        functions = {
            name: AneBuilder(text, part, length, target, shared).lower_part()
            for name, length in ((PREFILL, min(PREFILL_BLOCK, text.context)), (DECODE, 1))
        }
        models.append(LoweredModel(functions, Model(target, {}, default_function=DECODE)))
    return models


def _require_possible(layout: str, context: int, target: Target, parts: int | None) -> None:
    require_choice("layout", layout, get_args(Layout))
    if target < Target.IOS18:
        raise PippinError("A language model's cache is state, which needs target ios18 or later.")
    if layout != "ane" and parts not in (None, 1):
        raise PippinError(f"Only the ane layout is cut into parts, and this is {layout}.")
    if layout == "ane" and context > WIDEST_AXIS:
        raise PippinError(
            f"The Neural Engine takes a context of at most {WIDEST_AXIS} tokens, not {context}."
            " Shorten it, or use the gpu layout."
        )
