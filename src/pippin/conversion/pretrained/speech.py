"""CTC models, which take samples at a flexible length."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim

from pippin.capture.entries import Entry
from pippin.conversion.options import Options
from pippin.conversion.pretrained.defaults import with_defaults
from pippin.conversion.pretrained.text import open_tokenizer
from pippin.conversion.sizes import combinations
from pippin.errors import PippinError
from pippin.package.metadata import Section
from pippin.package.speech import AUDIO, Audio
from pippin.recipes.ctc import SamplesToLogits, ctc_section
from pippin.recipes.front_ends import front_end, stored_extractor
from pippin.runtime.audio import padded
from pippin.sources.checkpoint import Checkpoint
from pippin.sources.notices import notify
from pippin.verification.prose import HELD_OUT
from pippin.verification.speech import given_clips, passage_clip

_SHORTEST, _EXAMPLE, _LONGEST = 0.25, 4, 30
"""In seconds."""
_LISTED = (5, 10)


def is_ctc(model: Any) -> bool:
    return any(kind.__name__.endswith("ForCTC") for kind in type(model).__mro__)


def ctc_model(
    checkpoint: Checkpoint, model: Any, options: Options
) -> tuple[dict[str, Entry], Options]:
    options.forbid(("dynamic_shapes", "images", "labels"), "a CTC model takes only samples")
    module = SamplesToLogits(front_end(stored_extractor(checkpoint)), model)
    rate = module.front_end.rate
    sections: list[Section] = [Audio(sample_rate=rate)]
    if (tokenizer := open_tokenizer(checkpoint, model, options)) is None:
        notify("With no tokenizer, the package gives logits, and cannot transcribe.")
    else:
        sections.append(ctc_section(module, tokenizer))
    if options.layout == "ane":
        options = with_defaults(options, sizes={"samples": [n * rate for n in _LISTED]})

    shortest = round(_SHORTEST * rate)
    lengths = _listed_lengths(options, shortest) or [range(shortest, _LONGEST * rate + 1)]
    usual, longest = min(max(_EXAMPLE * rate, lengths[0][0]), lengths[0][-1]), lengths[-1][-1]

    def call(samples: np.ndarray) -> dict[str, Tensor]:
        return {AUDIO: torch.tensor(padded(samples, lengths))}

    (example,) = speech_calls(call, None, rate, usual, [0])
    if options.verify and (options.samples is not None or not options.compression):
        length = usual if options.samples is None else longest
        samples = speech_calls(call, options.samples, rate, length, [HELD_OUT])
        options = replace(options, samples=samples)
    size = Dim("samples", min=shortest, max=max(longest, shortest + 1))
    entry = Entry(module, (), example, {AUDIO: {1: size}})
    return {"main": entry}, replace(options, tokenizer=None, sections=sections)


def speech_calls(
    call: Callable[[np.ndarray], dict[str, Tensor]],
    given: Any,
    rate: int,
    length: int,
    seeds: list[int],
) -> list[dict[str, Tensor]]:
    """Calls on the user's recordings, or with none, on these clips of Pippin's own speech."""
    own = (passage_clip(rate, length, seed, seed)[1] for seed in seeds)
    return list(map(call, own if given is None else given_clips(given, rate, length)))


def _listed_lengths(options: Options, shortest: int) -> list[range]:
    rows = [] if options.sizes is None else combinations(options.sizes)
    if any(row.keys() != {"samples"} or row["samples"] < shortest for row in rows):
        raise PippinError(
            f"A CTC model's only size is samples, from {shortest}, as in samples=80000,160000."
        )
    return [range(n, n + 1) for n in sorted(row["samples"] for row in rows)]
