"""An audio language model to convert, with its processor."""

import json
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from pippin.errors import PippinError, Refusal, Refused
from pippin.generation import voxtral
from pippin.generation.processor import EXTRACTORS, feature_extractor
from pippin.recipes.vision.source import VisionSource
from pippin.sources.checkpoint import Checkpoint

_CLASSES = {
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}
_STREAMS = "it hears while it writes: each token's embedding has a frame of the sound added to it"
_REFUSED = {
    "kyutai_speech_to_text": _STREAMS,
    "voxtral_realtime": _STREAMS,
    "vibevoice": "it writes sound, by diffusion between its tokens",
}


def is_audio_language(source: Any) -> bool:
    """Whether a checkpoint or a loaded model reads sound into the text that it continues."""
    name = _CLASSES.get(source.config.model_type)
    if isinstance(source, Checkpoint):
        names = source.config.architectures or [name]
    else:
        names = [kind.__name__ for kind in type(source).__mro__]
    return bool(name) and name in names and not source.config.is_encoder_decoder


class AudioSource(VisionSource):
    item = "recording"

    @staticmethod
    def model_class(source: Any) -> Any:
        name = _CLASSES[source.config.model_type]
        if reason := _REFUSED.get(source.config.model_type):
            cure = "Convert its parts as modules, each with an example."
            raise Refused([Refusal(name, reason, cure=cure, code="uncacheable")])
        return getattr(transformers, name)

    @staticmethod
    def stored_part(checkpoint: Checkpoint) -> dict[str, Any]:
        nested = map(checkpoint.settings("processor_config.json").get, EXTRACTORS)
        stored = next(filter(None, nested), None) or checkpoint.settings("preprocessor_config.json")
        usual = transformers.models.auto.feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES
        name = usual.get(checkpoint.config.model_type, "feature extractor for this model")
        return {"feature_extractor": {"feature_extractor_type": name} | stored}

    @staticmethod
    def given_part(processor: Any) -> dict[str, Any] | None:
        if not (own := next(filter(None, (getattr(processor, x, None) for x in EXTRACTORS)), None)):
            return None
        settings = json.loads(own.to_json_string())
        rebuilt = vars(feature_extractor(**settings))
        for name, value in vars(own).items():
            if isinstance(value, int | float | str | dict) and rebuilt.get(name) != value:
                raise PippinError(
                    f"transformers does not restore this {type(own).__name__}'s {name} from its"
                    " saved settings, so a package cannot carry it. Use the default."
                )
        return {"feature_extractor": settings}

    @staticmethod
    def own_template(processor: Any) -> str | None:
        return voxtral.TEMPLATE if voxtral.is_its(processor) else processor.chat_template
