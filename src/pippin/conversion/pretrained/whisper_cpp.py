"""Whisper's encoder as whisper.cpp calls it."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from pippin.capture.entries import Entry
from pippin.capture.quantized import plain
from pippin.conversion.options import INTERFACE_OPTIONS, Options
from pippin.conversion.pretrained.speech import speech_calls
from pippin.errors import PippinError
from pippin.package.speech import WhisperCpp
from pippin.package.types import DType
from pippin.recipes.causal import private_copy
from pippin.recipes.source import Source
from pippin.recipes.speech import extractor_of
from pippin.verification.prose import HELD_OUT

_INPUT, _OUTPUT = "logmel_data", "output"
# Compression measures on the last of six.
_CALIBRATION_SEEDS = [2, 3, 4, 5, 6, HELD_OUT]


def whisper_cpp_encoder(source: Source, options: Options) -> tuple[dict[str, Entry], Options]:
    options.forbid(
        ("dynamic_shapes", "sizes", "context", "parts", "adapters", *INTERFACE_OPTIONS),
        "whisper.cpp sets the interface",
    )
    if options.fallback:
        raise PippinError("Leave out fallback: whisper.cpp runs only Core ML.")
    extractor, encoder = extractor_of(source), source.model.get_encoder()
    weights = {x: nn.Parameter(plain(x.detach()).float(), False) for x in encoder.parameters()}

    def call(samples: Any) -> dict[str, Tensor]:
        made = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        return {_INPUT: made["input_features"]}

    def calls(given: Any, seeds: list[int]) -> list[dict[str, Tensor]]:
        return speech_calls(call, given, extractor.sampling_rate, extractor.n_samples, seeds)

    (example,) = calls(None, [0])
    if options.verify:
        options = replace(options, samples=calls(options.samples, [HELD_OUT]))
    if request := options.compression:
        calibration = calls(request.calibration, _CALIBRATION_SEEDS)
        options = replace(options, compression=replace(request, calibration=calibration))
    entry = Entry(_Encoder(private_copy(encoder, weights, "sdpa", "eager")), (), example)
    # whisper.cpp copies the output as one run of four-byte values.
    types = dict.fromkeys((_INPUT, _OUTPUT), DType.FP32)
    options = replace(options, feature_types=types, sections=[WhisperCpp()])
    return {"main": entry}, replace(options, layout=None, tokenizer=None)


class _Encoder(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.eval()

    def forward(self, logmel_data: Tensor) -> dict[str, Tensor]:
        return {_OUTPUT: self.encoder(logmel_data)[0]}
