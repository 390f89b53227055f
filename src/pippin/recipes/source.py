"""A model that writes text, and what its package must carry besides the program."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pippin.errors import PippinError
from pippin.package.generation import GenerationSettings
from pippin.package.hub import Unreachable
from pippin.package.language_model import LONGEST_CONTEXT
from pippin.sources import tokenizer as carrying
from pippin.sources.checkpoint import Checkpoint
from pippin.sources.generation import generation_settings
from pippin.sources.notices import notify

_USUAL_CONTEXT, _USUAL_TARGET = 2048, 512
_ENCODER_DECODERS = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
_LEARNED_POSITIONS = (
    *("max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings"),
)


def encoder_decoder_class(source: Any) -> Any:
    """The class of a checkpoint or a loaded model, if it is an encoder-decoder that writes text."""
    if not getattr(getattr(source, "config", None), "is_encoder_decoder", False):
        return None
    kind = source.config.model_type
    known = [each[kind] for each in _ENCODER_DECODERS if kind in each]
    if isinstance(source, Checkpoint):
        names = source.config.architectures or known
        # Older checkpoints name classes that are gone.
        names = [x if hasattr(transformers, x) else known[0] for x in names] if known else []
    else:
        names = [each.__name__ for each in type(source).__mro__]
    return next((getattr(transformers, name) for name in names if name in known), None)


def encoder_config(config: Any) -> Any:
    parts = (getattr(config, name, None) for name in ("encoder", "encoder_config", "vision_config"))
    return next((each for each in parts if isinstance(each, transformers.PreTrainedConfig)), config)


def is_language_model(source: object) -> bool:
    """Whether a checkpoint or a loaded model is a causal language model."""
    if isinstance(source, Checkpoint):
        config = source.config
        # Vision-language checkpoints such as Gemma 3's have a causal model for their text.
        wraps_one = config.get_text_config() is not config and not config.is_encoder_decoder
        if wraps_one or not config.architectures:
            return config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        names = config.architectures
    elif isinstance(source, transformers.PreTrainedModel):
        names = [kind.__name__ for kind in type(source).__mro__]
    else:
        return False
    known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return any(name in known or name.endswith("ForCausalLM") for name in names)


@dataclass
class Source:
    model: Any
    tokenizer: Any = None
    hub_id: str | None = None
    has_own_tokenizer: bool = True
    checkpoint: Checkpoint | None = None

    @classmethod
    def open(
        cls,
        source: Checkpoint | transformers.PreTrainedModel,
        tokenizer: Any = None,
        kind: Any = None,
    ) -> "Source":
        """A loaded model gets the tokenizer of the checkpoint that it came from, if it has one.

        `kind` is the class to load, if not the causal one.
        """
        if isinstance(source, Checkpoint):
            kind = kind or encoder_decoder_class(source) or transformers.AutoModelForCausalLM
            model = source.load_model(kind, may_lack_weights=bool(encoder_decoder_class(source)))
            checkpoint: Checkpoint | None = source
        else:
            model, checkpoint = source, origin_of(source, tokenizer is None)
        if any(weight.is_meta for weight in model.parameters()):
            raise PippinError(
                "This model's weights are on the meta device, so it has no values for them. Give"
                " its Hub id or folder, which Pippin reads without loading it whole."
            )
        is_own = tokenizer is None
        hub_id = checkpoint.hub_id if checkpoint else None
        if not is_own:
            # swift-transformers downloads the tokenizer by this id.
            hub_id = carrying.hub_id_of(tokenizer)
            tokenizer = carrying.given_tokenizer(tokenizer)
        elif checkpoint:
            tokenizer = carrying.own_tokenizer(checkpoint, model)
        if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
            raise PippinError(
                f"{type(tokenizer).__name__} exists only as Python code, which a package cannot"
                " carry. Pass tokenizer= with one that has a tokenizer.json."
            )
        return cls(model, tokenizer, hub_id, is_own, checkpoint)

    def context(self, wanted: int | None, at_least: int = 0) -> int:
        """The user's choice, or else the usual length, as far as the model was trained for it."""
        if wanted is None:
            config = self.model.config
            usual = _USUAL_TARGET if config.is_encoder_decoder else max(_USUAL_CONTEXT, at_least)
            config = config.get_text_config(decoder=True)
            trained = (getattr(config, name, None) for name in _LEARNED_POSITIONS)
            return min(usual, next(filter(None, trained), usual))
        if not 4 <= wanted <= LONGEST_CONTEXT:
            raise PippinError(f"context must be from 4 to {LONGEST_CONTEXT} tokens, not {wanted}.")
        return wanted

    def towers(self) -> list[str]:
        """What the model reads besides text, which a causal one's package leaves out."""
        configs = [each.config for each in (self.checkpoint, self.model) if each]
        senses = ("vision", "audio")
        return [x for x in senses if any(getattr(each, f"{x}_config", None) for each in configs)]

    @property
    def is_whisper(self) -> bool:
        return self.has_encoder and self.model.config.model_type == "whisper"

    @property
    def has_encoder(self) -> bool:
        return encoder_decoder_class(self.model) is not None

    @property
    def stop_tokens(self) -> list[int]:
        settings = getattr(self.model, "generation_config", None) or self.model.config
        found: set[int | None] = set()
        for holder in (settings, self.tokenizer):
            ids = getattr(holder, "eos_token_id", None)
            found.update(ids if isinstance(ids, list | tuple) else [ids])
        if not all(isinstance(token, int | float | None) for token in found):
            raise PippinError(f"eos_token_id must be token ids, not {settings.eos_token_id!r}.")
        return sorted(token for token in found if token is not None)

    @property
    def special_tokens(self) -> dict[str, str]:
        return carrying.special_tokens(self.tokenizer)

    @cached_property
    def generation_settings(self) -> GenerationSettings:
        return generation_settings(self.model)

    def attachments(self) -> dict[str, bytes]:
        return dict(self._tokenizer_files)

    @cached_property
    def _tokenizer_files(self) -> dict[str, bytes]:
        if self.tokenizer is None:
            return {}
        return carrying.tokenizer_files(self.tokenizer, self.model, is_own=self.has_own_tokenizer)


def origin_of(model: transformers.PreTrainedModel, is_needed: bool) -> Checkpoint | None:
    try:
        return Checkpoint(model.name_or_path) if model.name_or_path else None
    except PippinError as error:
        if is_needed and isinstance(error, Unreachable):
            raise Unreachable(f"For the tokenizer: {error} Or pass tokenizer=.") from None
        if is_needed:
            notify(f"{model.name_or_path} is gone, so the package has no tokenizer.")
        return None
