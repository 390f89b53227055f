"""Lowers each function of each part, and writes the contract."""

import itertools
from typing import Any

from pippin.capture.program import Capture
from pippin.errors import PippinError, require_choice
from pippin.graph.decoder import EXACT, Decoder
from pippin.graph.encoder import Encoder
from pippin.graph.ops.attention import cached_attention
from pippin.graph.ops.recurrence import SCANS
from pippin.layouts.caches import ladder
from pippin.layouts.fixed import FixedStep
from pippin.layouts.flexible import FlexibleStep
from pippin.layouts.layout import BLOCK, LAYOUTS, SHORT_BLOCK, Layout
from pippin.layouts.parts import Part, cut, whole
from pippin.layouts.step import Step
from pippin.lowering import Lowered, lower
from pippin.lowering.lowered import LoweredModel
from pippin.lowering.passes.neural_engine import for_neural_engine
from pippin.lowering.sharing import share_constants
from pippin.package.language_model import (
    DECODE,
    ENCODE,
    LOGITS,
    MAIN,
    PREFILL,
    PREFILL_BLOCK,
    Contract,
    EncoderInfo,
    FunctionInfo,
    LanguageModel,
    StateInfo,
)
from pippin.package.language_model import Layout as LayoutName
from pippin.package.metadata import Loading
from pippin.package.program import Model
from pippin.package.types import Target
from pippin.recipes.bundle import Bundle


def build(
    bundle: Bundle,
    layout: LayoutName = "gpu",
    *,
    target: Target = Target.IOS18,
    parts: int | None = None,
    weight_bits: float = 16,
    has_company: bool = False,
) -> list[LoweredModel]:
    """One model, or for a large one in the `ane` layout its parts in order.

    `weight_bits` is what a weight will take once compressed, which decides how many parts fit.
    `has_company` says that other functions will join these in the package.
    """
    has_others = bundle.encoders or bundle.towers or has_company
    chosen = LAYOUTS[layout].among_functions() if has_others else LAYOUTS[layout]
    for component, rewrite in itertools.product(bundle.components, chosen.passes):
        rewrite(component)
    cuts = [
        cut(decoder, parts, weight_bits) if chosen.has_parts else whole(decoder)
        for decoder in bundle.decoders
    ]
    models = []
    for number, own in enumerate(zip(*cuts, strict=True), 1):
        graphs: dict[str, Step] = {}
        for decoder, part in zip(bundle.decoders, own, strict=True):
            graphs |= steps(decoder, part, chosen, names_source=len(cuts) > 1)
        encoders, towers = (bundle.encoders, bundle.towers) if number == 1 else ([], {})
        model, contract = _lower_part(graphs, encoders, towers, chosen, target)
        model.shell.user_metadata |= bundle.metadata
        Loading(compute_units=chosen.compute_units).store(model.shell)
        LanguageModel(
            **bundle.vocabulary.model_dump(),
            layout=layout,
            context=bundle.decoders[0].context,
            part=number,
            parts=len(cuts[0]),
            contract=contract,
        ).store(model.shell)
        models.append(model)
    for name, captured in bundle.front_ends.items():
        lowered = models[0].functions[name] = lower(captured, target)
        lowered.exact.update(lowered.function.block.walk())
    models[0].shell.attachments = bundle.attachments
    for section in bundle.sections:
        section.store(models[0].shell)
    return models


def steps(
    decoder: Decoder, part: Part, layout: Layout, names_source: bool = False
) -> dict[str, Step]:
    """The graph of each function, by name."""
    block = min(SHORT_BLOCK if decoder.source else BLOCK, decoder.context)
    if layout.has_fixed_shapes:
        # Every part has every rung, since parts meet in functions of the same name.
        rungs = [*ladder(decoder.calls_of(cached_attention), decoder.context), None]
        graphs: dict[str, Step] = {}
        for piece in part:
            is_layers = piece.stage == "layers"
            for reach in rungs if is_layers else [None]:
                source = _for_source(decoder.source) if names_source else None
                suffixes = (source, reach) if is_layers else (piece.stage,)
                lengths = {PREFILL: block, DECODE: 1}
                if block < decoder.longest_block <= (reach or decoder.context):
                    lengths = {PREFILL_BLOCK: decoder.longest_block} | lengths
                for name, length in lengths.items():
                    step = FixedStep(decoder, piece, layout, range(length, length + 1), reach)
                    graphs[_joined(name, *suffixes)] = step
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
    graphs: dict[str, Step],
    encoders: list[Encoder],
    towers: dict[str, Encoder],
    layout: Layout,
    target: Target,
) -> tuple[LoweredModel, Contract]:
    functions = {name: _lower_step(step, target) for name, step in graphs.items()}
    named = {_joined(ENCODE, _for_source(x.source) if encoders[1:] else None): x for x in encoders}
    for name, encoder in (named | towers).items():
        functions[name] = _lower(encoder.capture, target)
        if layout.compute_units == "cpu_and_ne":
            functions[name] = for_neural_engine(functions[name])
    share_constants(lowered.function for lowered in functions.values())
    # The lowering may keep a recurrent tensor in several states.
    held = (state for each in functions.values() for state in each.function.interface.states)
    outputs = dict.fromkeys(name for step in graphs.values() for name in step.piece.outputs)
    roles = [step.roles for step in graphs.values()] + [each.roles for each in encoders]
    contract = Contract(
        functions=[
            FunctionInfo(
                name=name,
                tokens=step.lengths[-1],
                stage=step.piece.stage,
                positions=step.reach,
                bidirectional=name.startswith(PREFILL_BLOCK),
                source=step.decoder.source if step.piece.stage == "layers" else None,
            )
            for name, step in graphs.items()
        ],
        padded=layout.has_fixed_shapes,
        inputs={name: role for each in roles for name, role in each.items()},
        logits=[name for name in outputs if name.startswith(LOGITS)],
        states={state.name: StateInfo(kind="recurrent") for state in held}
        | {name: info for step in graphs.values() for name, info in step.states.items()},
        encoders=[EncoderInfo(name=name, source=each.source) for name, each in named.items()],
    )
    default = max(reversed(graphs), key=lambda name: graphs[name].piece.stage == "layers")
    return LoweredModel(functions, Model(target, {}, default_function=default)), contract


def _for_source(size: int | None) -> str:
    return f"source{size}"


def _joined(*words: object) -> str:
    return "_".join(str(word) for word in words if word)


def _lower_step(step: Step, target: Target) -> Lowered:
    halves = [name for name, role in step.roles.items() if role == step.layout.mask]
    return _lower(step.capture, target, sizes=step.sizes, half_inputs=halves)


def _lower(capture: Capture, target: Target, **options: Any) -> Lowered:
    lowered = lower(capture, target, **options)
    exact = {node.name for node in capture.graph.nodes if node.meta.get(EXACT)}
    lowered.exact.update(op for op in lowered.function.block.walk() if op.origin.call in exact)
    return lowered


def require_possible(layout: str, context: int, target: Target, parts: int | None) -> None:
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
