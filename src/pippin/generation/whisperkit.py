"""Calls the packages of the `whisperkit` layout as WhisperKit does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pippin.generation.drivers import Driver, Encoded, Wanted
from pippin.package.language_model import LOGITS
from pippin.package.whisperkit import DECODER, MASKED, UPDATES
from pippin.runtime import Observer, State


class WhisperKitDriver(Driver):
    """One token a call. The caller holds the caches, and never clears them."""

    def run(
        self,
        tokens: Sequence[int],
        length: int,
        position: int,
        states: Sequence[State | None],
        carried: dict[str, Any],
        observer: Observer | None,
        wanted: Wanted,
        reach: int,
        encoded: Encoded,
    ) -> np.ndarray | None:
        decoder = self.parts[DECODER]
        shape = next(each.shape for each in decoder.interface.inputs if each.name in UPDATES)
        if not carried:
            # Not zeros, since in an app they hold an earlier window.
            carried |= {name: torch.ones(shape, dtype=torch.float16) for name in UPDATES}
        places = np.arange(shape[-1])[None]
        inputs = {
            "input_ids": np.array(tokens, np.int32),
            "cache_length": np.array([position], np.int32),
            "kv_cache_update_mask": (places == position).astype(np.int32),
            "decoder_key_padding_mask": np.where(places > position, MASKED, 0).astype(np.float16),
        }
        outputs = decoder.run({**inputs, **carried, **encoded.values}, None, observer)
        for name, update in UPDATES.items():
            carried[name][..., position] = outputs[update][..., 0]
        return None if wanted == "none" else outputs[LOGITS][0].numpy(force=True)
