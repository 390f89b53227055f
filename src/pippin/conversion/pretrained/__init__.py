"""Checkpoints that convert with no Python: what each kind of model should take and give."""

import inspect
import os
from typing import Any

import transformers

from pippin.capture.entries import Entry
from pippin.conversion.options import Options
from pippin.conversion.pretrained.defaults import classifies
from pippin.conversion.pretrained.speech import ctc_model, is_ctc
from pippin.conversion.pretrained.text import embedder, is_embedder, text_model
from pippin.conversion.pretrained.vision import dual_encoder, vision_model
from pippin.conversion.vision_language import open_vision_language
from pippin.errors import PippinError
from pippin.recipes.audio_language.source import is_audio_language
from pippin.recipes.source import Source, encoder_decoder_class, is_language_model
from pippin.recipes.vision.source import VisionSource, encodes_pictures, is_vision_language
from pippin.sources.adapters import with_adapters_merged
from pippin.sources.checkpoint import Checkpoint

_MEDIA = {
    "pixel_values",
    "image",
    "visual_embeds",
    "visual_feats",
    "bbox",
    "input_features",
    "input_values",
}


def open_pretrained(
    source: Any, args: tuple[Any, ...], kwargs: Any, options: Options
) -> tuple[dict[str, Entry] | Source, Options]:
    """`source` is a Hub id, a folder or a loaded transformers model."""
    has_example = bool(args or kwargs)
    is_named = isinstance(source, str | os.PathLike)
    if is_named:
        source = _checkpoint(source, options)
        if not has_example and is_embedder(source):
            return embedder(source, options)
    elif not has_example:
        source = with_adapters_merged(source)
    if not has_example and (is_vision_language(source) or is_audio_language(source)):
        return open_vision_language(source, options), options
    if not has_example and encodes_pictures(source) and (options.processor or _has_files(source)):
        return VisionSource.with_processor(source, options.processor, options.tokenizer), options
    if not has_example and (is_language_model(source) or encoder_decoder_class(source)):
        return Source.open(source, options.tokenizer), options
    model = source
    if is_named:
        model = source.load_model(_model_class(source), may_lack_weights=True).float()
    has_checkpoint = is_named or bool(getattr(model, "name_or_path", None))
    if (has_example and not options.detector) or not has_checkpoint:
        return {"main": Entry(model, args, kwargs, options.dynamic_shapes)}, options

    checkpoint = source if is_named else _checkpoint(model.name_or_path, options)
    if is_ctc(model):
        return ctc_model(checkpoint, model, options)
    if hasattr(model, "get_image_features") and hasattr(model, "get_text_features"):
        return dual_encoder(checkpoint, model, options)
    if model.main_input_name == "pixel_values" and not model.can_generate():
        return vision_model(checkpoint, model, options, args, kwargs)
    needs_a_target = (model.config.is_encoder_decoder or model.can_generate()) and not classifies(
        model
    )
    takes_media = _MEDIA & inspect.signature(model.forward).parameters.keys()
    if model.main_input_name == "input_ids" and not needs_a_target and not takes_media:
        return text_model(checkpoint, model, options)
    raise PippinError(
        f"Pippin has no default interface for {type(model).__name__}. In Python, give an example"
        f" call: pippin.convert({checkpoint.source!r}, kwargs={{...}}, path=...)."
    )


def _has_files(source: Any) -> bool:
    return isinstance(source, Checkpoint) or bool(source.name_or_path)


def _checkpoint(source: str | os.PathLike[str], options: Options) -> Checkpoint:
    return Checkpoint(
        source,
        trust_remote_code=options.trust_remote_code,
        allow_pickle=options.allow_pickle,
    )


def _model_class(checkpoint: Checkpoint) -> Any:
    config = checkpoint.config
    if config.model_type == "timm_wrapper" and not config.architectures and config.num_labels:
        return transformers.AutoModelForImageClassification
    (name, *_) = config.architectures or [""]
    found = getattr(transformers, name, None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else transformers.AutoModel
