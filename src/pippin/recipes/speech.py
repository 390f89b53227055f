"""Gives an encoder-decoder that hears its front end, and Whisper the tokens that steer it."""

from typing import Any

import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from pippin.capture.api import capture
from pippin.errors import PippinError
from pippin.generation.whisper import language_code
from pippin.package.speech import AUDIO, FEATURES, LENGTH, Audio, Timestamps, Whisper
from pippin.recipes.bundle import Bundle
from pippin.recipes.front_ends import FrontEnd, front_end, stored_extractor
from pippin.recipes.seq2seq import start_token
from pippin.recipes.source import Source
from pippin.sources.notices import notify

_SOUND_INPUTS = ("input_features", "input_values")
_NOT_APPLIED = (
    *("condition_on_prev_tokens", "no_speech_threshold"),
    *("logprob_threshold", "compression_ratio_threshold"),
)


def extractor_of(source: Source) -> Any:
    """The checkpoint's feature extractor. Whisper's follows from its configuration too."""
    try:
        if source.checkpoint:
            return stored_extractor(source.checkpoint)
        raise PippinError("This model has no checkpoint, and so no feature extractor.")
    except PippinError:
        config = source.model.config
        if not source.is_whisper or config.max_source_positions % 50:
            raise
    return transformers.WhisperFeatureExtractor(
        config.num_mel_bins, chunk_length=config.max_source_positions // 50
    )


def add_front_end(bundle: Bundle, source: Source) -> None:
    """Where it cannot, the package takes what the model does, and a warning says so."""
    encoder = bundle.encoders[-1]
    if (name := next(iter(encoder.roles))) not in _SOUND_INPUTS:
        return
    try:
        module = front_end(extractor_of(source))
        example = {AUDIO: torch.zeros(1, module.length or module.samples_for(encoder.source))}
        if module.length is None:
            example[LENGTH] = torch.tensor([example[AUDIO].shape[1]], dtype=torch.int32)
        captured = capture(module, (), example)
        made, taken = captured.outputs[module.feature], encoder.capture.inputs.get(module.feature)
        if taken is None or made.meta["val"].shape != taken.meta["val"].shape:
            raise PippinError("The feature extractor does not give what the encoder takes.")
    except PippinError as error:
        reason = str(error).partition(". ")[0].rstrip(".")
        notify(f"{reason}. So the package takes {name}, and not samples.")
        return
    bundle.front_ends[FEATURES] = captured
    bundle.sections.append(Audio(sample_rate=module.rate))
    if source.is_whisper:
        bundle.sections.append(whisper_section(source, module))


def whisper_section(source: Source, module: FrontEnd) -> Whisper:
    """From the generation config. What an older one lacks comes from the tokenizer."""
    settings = vars(source.model.generation_config)
    known = source.tokenizer.get_added_vocab() if source.tokenizer else {}
    if ignored := [name for name in _NOT_APPLIED if settings.get(name)]:
        notify(f"The package does not apply this model's {', '.join(ignored)}.")

    def tokens(setting: str, names: Any) -> dict[str, int]:
        if stored := settings.get(setting):
            return {name.strip("<|>"): token for name, token in stored.items()}
        is_english = settings.get("is_multilingual") is False
        return {x: known[f"<|{x}|>"] for x in names if f"<|{x}|>" in known and not is_english}

    about = Whisper(
        prompt=[start_token(source.model)],
        languages=tokens("lang_to_id", LANGUAGES),
        tasks=tokens("task_to_id", ("transcribe", "translate")),
        previous=settings.get("prev_sot_token_id", known.get("<|startofprev|>")),
    )
    if off := settings.get("no_timestamps_token_id", known.get("<|notimestamps|>")):
        about.timestamps = Timestamps(
            off=off,
            step=(module.length or 0) // source.model.config.max_source_positions,
            latest_start=settings.get("max_initial_timestamp_index"),
            by_default=bool(settings.get("return_timestamps")),
        )
    about.prompt = _default_prompt(source.model, about)
    return about


def _default_prompt(model: Any, about: Whisper) -> list[int | None]:
    """The one that transformers' `generate` makes when it is given no options."""
    settings = vars(model.generation_config)
    prompt = about.prompt[:1]
    language, task = settings.get("language"), settings.get("task")
    if (language or task) and about.languages:
        prompt.append(about.languages[language_code(language, about)] if language else None)
        prompt.append(about.tasks.get(task or "transcribe"))
    else:
        forced = settings.get("forced_decoder_ids") or getattr(
            model.config, "forced_decoder_ids", 0
        )
        prompt += [token for _, token in forced or ()]
        if len(prompt) == 1 and settings.get("lang_to_id"):
            prompt.append(None)
    if (off := settings.get("no_timestamps_token_id")) and prompt[-1] != off:
        prompt.append(off)
    return [token for token in prompt if token is not None or about.languages]
