"""What an encoder-decoder's package takes as its source, by the kind of its encoder."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

from pippin.errors import PippinError, Refusal, Refused
from pippin.generation.processor import source_processor
from pippin.graph.passes.mixing import WITHOUT_CACHE
from pippin.package.language_model import InputRole
from pippin.recipes.source import Source, encoder_config
from pippin.recipes.vision.source import VisionSource, encodes_pictures
from pippin.sources.notices import notify

_USUAL_TOKENS, _MOST_TOKENS = 512, 1024
_FIRST_RUNG = 64
_SECONDS, _FRAME_RATE, _SAMPLE_RATE = (8, 30), 100, 16000
_PATCHES = 2048
_BESIDE_TEXT = ("pixel_values", "bbox", "input_features")
_ROLES: dict[str, InputRole] = {"input_ids": "source_ids", "attention_mask": "source_mask"}

Inputs = dict[str, Tensor]


@dataclass
class EncoderInputs:
    roles: dict[str, InputRole]
    """By the inputs' names."""
    examples: dict[int, Inputs]
    """For each size of source, from the smallest."""


def encoder_inputs(source: Source, sizes: Sequence[int] | None = None) -> EncoderInputs:
    """`sizes` are the user's choice of the sources' lengths."""
    model = source.model
    name = model.main_input_name
    if name == "inputs":  # It is whatever the encoder takes.
        name = model.get_encoder().main_input_name
    takes = inspect.signature(model.forward).parameters
    if isinstance(source, VisionSource) and "bbox" not in takes:
        return _processed(source, sizes, takes_text=name == "input_ids")
    if (
        model.config.model_type in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        and name == "input_ids"
    ):
        if "pixel_values" in takes:
            notify("The package takes only text: it leaves out this model's vision tower.")
    elif encodes_pictures(model) and name == "input_ids" and "bbox" not in takes:
        raise PippinError("This model needs its processor, for prompts. Pass it as processor=.")
    elif name not in _KINDS or (name == "input_ids" and takes.keys() & _BESIDE_TEXT):
        read = ", ".join(each for each in (name, *_BESIDE_TEXT) if each in takes)
        reason = (
            f"its encoder reads {read}, which Pippin cannot make of a text, a sound or a picture"
        )
        raise Refused([Refusal(type(model).__name__, reason)], WITHOUT_CACHE)
    return _KINDS[name](source, sizes)


def _text(source: Source, sizes: Sequence[int] | None) -> EncoderInputs:
    config = encoder_config(source.model.config)
    config = getattr(config, "text_config", config)
    learned = _setting(config, "max_encoder_position_embeddings", "max_position_embeddings")
    if sizes and learned and max(sizes) > learned:
        raise PippinError(f"This model reads at most {learned} tokens, not {max(sizes)}.")
    longest = min(learned or _USUAL_TOKENS, _MOST_TOKENS)
    # RoBERTa and its kin count two positions that no token gets.
    longest -= longest % _FIRST_RUNG if longest > _FIRST_RUNG else 0
    examples = {
        size: {"input_ids": _ones(size), "attention_mask": _ones(size)}
        for size in sizes or _ladder(_FIRST_RUNG, longest)
    }
    return EncoderInputs(_ROLES, examples)


def _processed(
    source: VisionSource, sizes: Sequence[int] | None, takes_text: bool
) -> EncoderInputs:
    """What the model's processor makes of any picture, and of a prompt if it takes one."""
    process = source_processor(source.processor_settings, source.text, takes_text)
    wide, tall = (process(Image.new("RGB", size), "?") for size in ((640, 480), (90, 300)))
    if any(x.shape != tall[name].shape for name, x in wide.items()):
        reason = "its processor gives each picture a shape of its own, and Core ML needs fixed ones"
        raise Refused([Refusal(type(source.model).__name__, reason)], WITHOUT_CACHE)
    roles: dict[str, InputRole] = {name: _ROLES.get(name, "features") for name in wide}
    length = wide["attention_mask"].shape[1] if "attention_mask" in wide else 1
    if not takes_text:
        _require_no_sizes(sizes)
        return EncoderInputs(roles, {length: wide})
    examples = {
        size: wide | {name: F.pad(wide[name], (0, size - length)) for name in _ROLES}
        for size in sizes or [(length // _FIRST_RUNG + 2) * _FIRST_RUNG]
    }
    if min(examples) < length:
        raise PippinError(f"A picture alone takes {length} tokens. Give larger sizes.")
    return EncoderInputs({**_ROLES, **roles}, examples)


def _picture(source: Source, sizes: Sequence[int] | None) -> EncoderInputs:
    _require_no_sizes(sizes)
    config = encoder_config(source.model.config)
    size = config.image_size
    shape = getattr(config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)
    return EncoderInputs({"pixel_values": "features"}, {1: {"pixel_values": torch.ones(1, *shape)}})


def _patches(source: Source, sizes: Sequence[int] | None) -> EncoderInputs:
    """Each patch follows its row and its column."""
    width = encoder_config(source.model.config).patch_embed_hidden_size + 2
    return _masked("flattened_patches", sizes or [_PATCHES], width)


def _frames(source: Source, sizes: Sequence[int] | None) -> EncoderInputs:
    config = encoder_config(source.model.config)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        # Whisper's encoder reads a whole window, with the frames last.
        _require_no_sizes(sizes)
        example = torch.ones(1, config.num_mel_bins, 2 * config.max_source_positions)
        return EncoderInputs({"input_features": "features"}, {1: {"input_features": example}})
    if stacked := _setting(config, "feature_projection_input_dim"):
        width, rate = stacked, _FRAME_RATE // 2
    else:
        width, rate = _setting(config, "num_mel_bins", "input_feat_per_channel"), _FRAME_RATE
    return _masked("input_features", sizes or [rate * n for n in _SECONDS], width)


def _samples(source: Source, sizes: Sequence[int] | None) -> EncoderInputs:
    return _masked("input_values", sizes or [_SAMPLE_RATE * n for n in _SECONDS])


def _masked(name: str, sizes: Sequence[int], *width: int) -> EncoderInputs:
    examples = {n: {name: torch.ones(1, n, *width), "attention_mask": _ones(n)} for n in sizes}
    return EncoderInputs({name: "features", "attention_mask": "source_mask"}, examples)


def _setting(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _ladder(first: int, last: int) -> list[int]:
    """Each size is four times the one before, since each takes time to convert and to load."""
    rungs = (first << 2 * step for step in range(last.bit_length()))
    return [*(rung for rung in rungs if rung * 1.5 <= last), last]


def _ones(size: int) -> Tensor:
    return torch.ones(1, size, dtype=torch.long)


def _require_no_sizes(sizes: Sequence[int] | None) -> None:
    if sizes:
        raise PippinError("Leave out sizes: this model's encoder takes only one.")


_KINDS: dict[str, Callable[[Source, Any], EncoderInputs]] = {
    "input_ids": _text,
    "pixel_values": _picture,
    "flattened_patches": _patches,
    "input_features": _frames,
    "input_values": _samples,
}
