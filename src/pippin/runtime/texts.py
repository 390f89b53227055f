"""Tokenized texts as a package's inputs, and a token classifier's outputs as labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import Encoding
from torch import Tensor

from pippin.errors import PippinError
from pippin.package.interface import Feature
from pippin.runtime.audio import lengths_taken
from pippin.runtime.model import LoadedModel

INPUT_IDS = "input_ids"
_FIELDS = {INPUT_IDS: "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def text_inputs(
    model: LoadedModel, texts: Sequence[Encoding], padding: dict[str, Any] | None
) -> dict[str, np.ndarray]:
    """Pads the texts, in place, to the shortest length that the package takes."""
    count = max(map(len, texts))
    variants = model.variants_of(INPUT_IDS)
    taken = lengths_taken([each for each in variants if _takes_batch(each, len(texts))])
    if not taken:
        raise PippinError(
            f"The package does not take {len(texts)} texts at once. For a text of two segments,"
            " give the second with --pair."
        )
    lengths = [max(count, each.start) for each in taken if count < each.stop or not each.stop]
    if not lengths:
        raise PippinError(
            f"The text has {count} tokens, and the package takes {taken[-1].stop - 1}. Shorten it."
        )
    for text in texts:
        if len(text) < min(lengths):
            if not padding:
                raise PippinError("The text must be padded, and the tokenizer has no pad token.")
            how = ("direction", "pad_id", "pad_type_id", "pad_token")
            text.pad(min(lengths), **{name: padding[name] for name in how})
    return {
        features[0].name: np.array([getattr(text, field) for text in texts], np.int32)
        for name, field in _FIELDS.items()
        if (features := model.variants_of(name))
    }


def labelled(
    written: str, text: Encoding, logits: Tensor, labels: Sequence[str]
) -> list[dict[str, Any]]:
    """The likeliest label of each token of the first segment, with its place in the text."""
    scores, classes = logits.float().softmax(-1).max(-1)
    return [
        {"text": written[start:end], "start": start, "end": end}
        | {"label": labels[int(classes[at])], "score": round(float(scores[at]), 4)}
        for at, (start, end) in enumerate(text.offsets)
        if text.sequence_ids[at] == 0
    ]


def _takes_batch(feature: Feature, size: int) -> bool:
    if feature.ranges:
        low, high = feature.ranges[0]
        return low <= size and (size <= high or high < 0)
    return any(shape[0] == size for shape in feature.enumerated or [feature.shape])
