"""Lowers each function of each part, and writes the contract."""

from pippin.capture.quantized import quantized_weights
from pippin.errors import PippinError, require_choice
from pippin.graph.decoder import EXACT, Decoder
from pippin.graph.ops.attention import cached_attention
from pippin.graph.ops.recurrence import SCANS
from pippin.layouts.caches import ladder
from pippin.layouts.fixed import FixedStep
from pippin.layouts.flexible import FlexibleStep
from pippin.layouts.layout import BLOCK, LAYOUTS, Layout
from pippin.layouts.parts import Part, cut, whole
from pippin.layouts.step import Step
from pippin.lowering import Lowered, lower
from pippin.lowering.lowered import LoweredModel
from pippin.lowering.sharing import share_constants
from pippin.package.language_model import (
    DECODE,
    LOGITS,
    MAIN,
    PREFILL,
    Contract,
    FunctionInfo,
    LanguageModel,
    StateInfo,
)
from pippin.package.language_model import Layout as LayoutName
from pippin.package.metadata import Loading
from pippin.package.program import Model
from pippin.package.types import Target
from pippin.recipes import causal
from pippin.recipes.source import Source


def build(
    source: Source,
    layout: LayoutName = "gpu",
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
    bundle, chosen = causal.bundle(source, context), LAYOUTS[layout]
    decoder = bundle.components["decoder"]
    decoder.is_quantized = bool(quantized_weights(source.model))
    for rewrite in chosen.passes:
        rewrite(decoder)
    cuts = cut(decoder, parts, weight_bits) if chosen.has_parts else whole(decoder)
    models = []
    for number, part in enumerate(cuts, 1):
        model, contract = _lower_part(decoder, part, chosen, target)
        model.shell.user_metadata |= bundle.metadata
        Loading(compute_units=chosen.compute_units).store(model.shell)
        LanguageModel(
            **bundle.vocabulary.model_dump(),
            layout=layout,
            context=context,
            part=number,
            parts=len(cuts),
            contract=contract,
        ).store(model.shell)
        models.append(model)
    models[0].shell.attachments = bundle.attachments
    bundle.settings.store(models[0].shell)
    return models


def steps(decoder: Decoder, part: Part, layout: Layout) -> dict[str, Step]:
    """The graph of each function, by name."""
    block = min(BLOCK, decoder.context)
    if layout.has_fixed_shapes:
        # Every part has every rung, since parts meet in functions of the same name.
        rungs = [*ladder(decoder.calls_of(cached_attention), decoder.context), None]
        graphs: dict[str, Step] = {}
        for piece in part:
            for reach in rungs if piece.stage == "layers" else [None]:
                suffix = reach if piece.stage == "layers" else piece.stage
                for name, length in ((PREFILL, block), (DECODE, 1)):
                    step = FixedStep(decoder, piece, layout, range(length, length + 1), reach)
                    graphs[f"{name}_{suffix}" if suffix else name] = step
        return graphs
    longest = block if decoder.calls_of(*SCANS) else decoder.context
    if layout.takes_whole_prompts and longest < decoder.context:
        raise PippinError(
            f"This model's recurrent layers take at most {longest} tokens in a call, and"
            " swift-transformers sends a prompt whole. Use the gpu layout."
        )
    # Packages with several flexible functions have failed to load.
    return {MAIN: FlexibleStep(decoder, part[0], layout, range(1, longest + 1))}


def _lower_part(
    decoder: Decoder, part: Part, layout: Layout, target: Target
) -> tuple[LoweredModel, Contract]:
    graphs = steps(decoder, part, layout)
    functions = {name: _lower(step, target) for name, step in graphs.items()}
    share_constants(lowered.function for lowered in functions.values())
    # The lowering may keep a recurrent tensor in several states.
    held = (state for each in functions.values() for state in each.function.interface.states)
    contract = Contract(
        functions=[
            FunctionInfo(name=name, tokens=x.lengths[-1], stage=x.piece.stage, positions=x.reach)
            for name, x in graphs.items()
        ],
        padded=layout.has_fixed_shapes,
        inputs={name: role for step in graphs.values() for name, role in step.roles.items()},
        logits=[name for name in part[-1].outputs if name.startswith(LOGITS)],
        states={state.name: StateInfo(kind="recurrent") for state in held}
        | {name: info for step in graphs.values() for name, info in step.states.items()},
    )
    default = DECODE if DECODE in graphs else list(graphs)[-1]
    return LoweredModel(functions, Model(target, {}, default_function=default)), contract


def _lower(step: Step, target: Target) -> Lowered:
    halves = [name for name, role in step.roles.items() if role == step.layout.mask]
    lowered = lower(step.capture, target, step.sizes, half_inputs=halves)
    exact = {node.name for node in step.graph.nodes if node.meta.get(EXACT)}
    lowered.exact.update(op for op in lowered.function.block.walk() if op.origin.call in exact)
    return lowered


def _require_possible(layout: str, context: int, target: Target, parts: int | None) -> None:
    require_choice("layout", layout, LAYOUTS)
    if target < Target.IOS18:
        raise PippinError("A language model's cache is state, which needs target ios18 or later.")
    if not LAYOUTS[layout].has_parts and parts not in (None, 1):
        raise PippinError(f"Only the ane layout is cut into parts, and this is {layout}.")
    if context > (longest := LAYOUTS[layout].longest_context):
        raise PippinError(
            f"The {layout} layout takes a context of at most {longest} tokens, not {context}."
            " Shorten it, or use the gpu layout."
        )
