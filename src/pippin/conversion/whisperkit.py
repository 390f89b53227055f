"""Converts Whisper to the folder that WhisperKit loads."""

from pippin.capture.quantized import quantization_of
from pippin.conversion.draft import Draft
from pippin.conversion.edits import declare_types
from pippin.conversion.language_models import text_verifier
from pippin.conversion.options import INTERFACE_OPTIONS, Options
from pippin.errors import PippinError
from pippin.graph.editor import Editor
from pippin.graph.passes.wide_layers import split_wide_layers
from pippin.lowering import Caution, lower
from pippin.lowering.lowered import LoweredModel
from pippin.lowering.passes.neural_engine import for_neural_engine
from pippin.package import whisperkit
from pippin.package.language_model import (
    LOGITS,
    MAIN,
    Contract,
    EncoderInfo,
    FunctionInfo,
    LanguageModel,
)
from pippin.package.metadata import Loading
from pippin.package.program import Model
from pippin.package.speech import AUDIO, Audio
from pippin.package.types import DType
from pippin.package.whisperkit import DECODER, ENCODER, MEL, SHORTEST_CACHE
from pippin.recipes.front_ends import front_end
from pippin.recipes.seq2seq import start_token
from pippin.recipes.source import Source
from pippin.recipes.speech import extractor_of, whisper_section
from pippin.recipes.whisperkit import alignment_heads, captures
from pippin.sources.notices import notify
from pippin.verification.texts import MOST_KL


def whisperkit_draft(source: Source, options: Options) -> Draft:
    options.forbid(
        ("dynamic_shapes", "sizes", "parts", "adapters", *INTERFACE_OPTIONS),
        "WhisperKit sets the interface",
    )
    if options.fallback:
        raise PippinError("Leave out fallback: WhisperKit runs only Core ML.")
    positions = SHORTEST_CACHE if options.context is None else source.context(options.context)
    if positions < SHORTEST_CACHE:
        raise PippinError(
            f"WhisperKit needs a context of at least {SHORTEST_CACHE}, not {positions}."
        )
    if not alignment_heads(source.model):
        notify("This model names no alignment heads, so WhisperKit will give no word timestamps.")
    mel, is_precise = front_end(extractor_of(source)), options.precision == "float32"
    parts = []
    for number, captured in enumerate(captures(source.model, mel, positions)):
        is_wide = is_precise or number == MEL
        if not is_wide:
            split_wide_layers(Editor(captured))
        halves = [name for name, x in captured.inputs.items() if x.meta["val"].is_floating_point()]
        lowered = lower(captured, options.target, half_inputs=set(halves) - {AUDIO})
        if number == MEL:
            lowered.exact.update(lowered.function.block.walk())
        shell = Model(options.target, {}, MAIN)
        Loading(compute_units="cpu_and_gpu" if is_wide else "cpu_and_ne").store(shell)
        _description(source, number, positions).store(shell)
        parts.append(
            LoweredModel({MAIN: lowered if is_wide else for_neural_engine(lowered)}, shell)
        )
    first = parts[0].shell
    first.attachments = source.attachments()
    sections = Audio(sample_rate=mel.rate), whisper_section(source, mel), source.generation_settings
    for section in sections:
        section.store(first)
    return Draft(
        parts,
        lambda models: text_verifier(source, models, options.tolerance or MOST_KL, options.samples),
        Caution.UNPROVEN,
        decorate=_give_halves,
        quantized=quantization_of(source.model),
    )


def _description(source: Source, number: int, positions: int) -> LanguageModel:
    """What Pippin needs to run the folder. WhisperKit reads none of it."""
    contract = Contract(
        functions=[FunctionInfo(name=MAIN, tokens=1)],
        padded=True,
        inputs={whisperkit.FEATURES: "features"} if number == ENCODER else {},
        logits=[LOGITS] if number == DECODER else [],
        states={},
        encoders=[EncoderInfo(name=MAIN, source=1)] if number == ENCODER else [],
    )
    return LanguageModel(
        vocabulary=source.model.config.vocab_size,
        stop_tokens=source.stop_tokens,
        special_tokens=source.special_tokens,
        start_tokens=[start_token(source.model)],
        layout="whisperkit",
        context=min(positions, source.model.config.max_target_positions),
        part=number + 1,
        parts=len(whisperkit.PARTS),
        contract=contract,
    )


def _give_halves(model: Model) -> None:
    """WhisperKit copies outputs as raw two-byte values."""
    function = model.functions[MAIN]
    declare_types(function, {each.name: DType.FP16 for each in function.interface.outputs})
