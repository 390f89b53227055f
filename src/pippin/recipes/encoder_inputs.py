"""What an encoder-decoder's package takes as its source, by the kind of its encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pippin.errors import PippinError
from pippin.package.language_model import InputRole
from pippin.recipes.source import Source, encoder_config

_USUAL_TOKENS, _MOST_TOKENS = 512, 1024
_FIRST_RUNG = 64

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
    if (make := _KINDS.get(model.main_input_name)) is None:
        raise PippinError(
            f"{type(model).__name__} reads {model.main_input_name}, which Pippin cannot make from"
            " text, sound or a picture. To convert one pass, give pippin.convert example inputs."
        )
    return make(source, sizes)


def _text(source: Source, sizes: Sequence[int] | None) -> EncoderInputs:
    config = encoder_config(source.model.config)
    names = ("max_encoder_position_embeddings", "max_position_embeddings")
    learned = next(filter(None, (getattr(config, name, None) for name in names)), None)
    if sizes and learned and max(sizes) > learned:
        raise PippinError(f"This model reads at most {learned} tokens, not {max(sizes)}.")
    longest = min(learned or _USUAL_TOKENS, _MOST_TOKENS)
    # RoBERTa and its kin count two positions that no token gets.
    longest -= longest % _FIRST_RUNG if longest > _FIRST_RUNG else 0
    examples = {
        size: {"input_ids": _ones(size), "attention_mask": _ones(size)}
        for size in sizes or _ladder(_FIRST_RUNG, longest)
    }
    return EncoderInputs({"input_ids": "source_ids", "attention_mask": "source_mask"}, examples)


def _picture(source: Source, sizes: Sequence[int] | None) -> EncoderInputs:
    _require_no_sizes(sizes)
    config = encoder_config(source.model.config)
    size = config.image_size
    shape = getattr(config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)
    return EncoderInputs({"pixel_values": "features"}, {1: {"pixel_values": torch.ones(1, *shape)}})


def _features(source: Source, sizes: Sequence[int] | None) -> EncoderInputs:
    _require_no_sizes(sizes)
    config = source.model.config
    example = torch.ones(1, config.num_mel_bins, 2 * config.max_source_positions)
    return EncoderInputs({"input_features": "features"}, {1: {"input_features": example}})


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
    "input_features": _features,
}
