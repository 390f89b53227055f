"""A vision-language model to convert, with its processor."""

import copy
import json
import os
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from pippin.errors import PippinError
from pippin.generation.processor import Processor
from pippin.generation.text import Text
from pippin.package.media import PROCESSOR_FILE
from pippin.recipes.source import Source, encoder_config, encoder_decoder_class, origin_of
from pippin.sources.checkpoint import Checkpoint

_SETTINGS = ("processor_config.json", "preprocessor_config.json")


def is_vision_language(source: Any) -> bool:
    """Whether a checkpoint or a loaded model reads images into the text that it continues."""
    if isinstance(source, Checkpoint):
        names = source.config.architectures or []
    else:
        names = [kind.__name__ for kind in type(source).__mro__]
    # The mapping also has models of text alone.
    is_listed = any(x in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values() for x in names)
    return is_listed and not source.config.is_encoder_decoder and bool(source.config.sub_configs)


def encodes_pictures(source: Any) -> bool:
    """Whether it is an encoder-decoder that reads them."""
    kind = encoder_decoder_class(source)
    # One that also takes plain text converts for that.
    return bool(kind) and (
        kind.__name__ in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()
        and source.config.model_type not in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    )


@dataclass
class VisionSource(Source):
    processor_settings: Any = None
    """What its processor_config.json holds."""
    origin: Any = None
    """The checkpoint or the loaded model that was given."""
    item: ClassVar[str] = "image"

    @staticmethod
    def model_class(source: Any) -> Any:
        return encoder_decoder_class(source) or transformers.AutoModelForImageTextToText

    @staticmethod
    def stored_part(checkpoint: Checkpoint) -> dict[str, Any]:
        """The settings of the part of a checkpoint's processor that the package needs."""
        stored = checkpoint.load(transformers.AutoImageProcessor)
        return {"image_processor": json.loads(stored.to_json_string())}

    @staticmethod
    def given_part(processor: Any) -> dict[str, Any] | None:
        """Likewise of an object, if it has that part."""
        found = getattr(processor, "image_processor", None)
        return found and {"image_processor": json.loads(found.to_json_string())}

    @staticmethod
    def own_template(processor: Any) -> str | None:
        """The chat template of a processor that was given none."""
        return None

    @classmethod
    def with_processor(cls, source: Any, processor: Any, tokenizer: Any) -> Self:
        """`processor` is a Hub id, a folder or an object. By default it is the checkpoint's own."""
        holder = source if isinstance(source, Checkpoint) else origin_of(source, False)
        if isinstance(processor, str | os.PathLike):
            holder, processor = Checkpoint(processor, holding=_SETTINGS), None
            tokenizer = holder.source if tokenizer is None else tokenizer
        if processor is not None:
            settings, template = _settings_of(processor, cls), processor.chat_template
            tokenizer = processor.tokenizer if tokenizer is None else tokenizer
        elif holder and holder.fetch(_SETTINGS):
            settings = stored_processor(holder, source.config.model_type, cls)
            template = holder.settings("chat_template.json").get("chat_template")
        else:
            raise PippinError(
                f"This model came with no processor to prepare its {cls.item}s. Pass one"
                " as processor=, or text_only=True."
            )
        opened = Source.open(source, tokenizer, cls.model_class(source))
        if opened.has_encoder:
            # transformers puts no start token before Donut's prompts.
            settings["prompt_is_start"] = "donut" in encoder_config(source.config).model_type
            return cls._around(opened, settings, source)
        if opened.tokenizer is None:
            raise PippinError(
                f"A prompt with {cls.item}s needs a tokenizer. Pass one as tokenizer=."
            )
        # A processor may add tokens to its tokenizer.
        rebuilt = Processor(settings, copy.deepcopy(opened.tokenizer)).inner
        opened.tokenizer, template = rebuilt.tokenizer, template or cls.own_template(rebuilt)
        opened.tokenizer.chat_template = template or opened.tokenizer.chat_template
        return cls._around(opened, settings, source)

    @classmethod
    def _around(cls, opened: Source, settings: Any, origin: Any) -> Self:
        common = {each.name: getattr(opened, each.name) for each in fields(opened)}
        return cls(**common, processor_settings=settings, origin=origin)

    @cached_property
    def text(self) -> Text:
        return Text(self.attachments(), self.special_tokens)

    @cached_property
    def processor(self) -> Processor:
        """As the package will have it."""
        return Processor.carried(json.loads(self.attachments()[PROCESSOR_FILE]), self.text)

    def attachments(self) -> dict[str, bytes]:
        settings = json.dumps(self.processor_settings, indent=2).encode()
        return super().attachments() | {PROCESSOR_FILE: settings}


def stored_processor(
    checkpoint: Checkpoint, model_type: str, kind: type[VisionSource] = VisionSource
) -> dict[str, Any]:
    """The settings of a checkpoint's processor, however its files divide them."""
    settings, older = map(checkpoint.settings, _SETTINGS)
    named = (settings, older, checkpoint.settings("tokenizer_config.json"))
    names = [
        *(each.get("processor_class") for each in named),
        PROCESSOR_MAPPING_NAMES.get(model_type),
    ]
    name = next(filter(None, names), "processor for this model")
    return _plain(settings) | {"processor_class": name} | kind.stored_part(checkpoint)


def _settings_of(processor: Any, kind: type[VisionSource]) -> dict[str, Any]:
    part = isinstance(processor, transformers.ProcessorMixin) and kind.given_part(processor)
    if not part:
        raise PippinError(
            "processor must be a Hub id, a folder or a processor of transformers that takes text"
            f" and {kind.item}s, not {type(processor).__name__}."
        )
    alone = copy.copy(processor)
    for name in {*processor.get_attributes()} - {"tokenizer"}:
        vars(alone).pop(name, None)
    return _plain(alone.to_dict()) | part


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in settings.items() if name not in ("chat_template", "auto_map")}
