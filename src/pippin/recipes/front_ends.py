"""transformers' audio feature extractors as modules, so that a package can take samples."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.audio_utils import mel_filter_bank, window_function

from pippin.errors import PippinError
from pippin.package.speech import MASK
from pippin.sources.checkpoint import Checkpoint

_MOST_ERROR = 0.02


class FrontEnd(nn.Module):
    """From samples of shape (1, length) to the model's main input."""

    length: int | None = None
    """Set if it takes only this many samples."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.rate: int = extractor.sampling_rate
        self.feature: str = extractor.model_input_names[0]
        """What the model calls the result."""

    def forward(self, audio: Tensor, length: Tensor | None = None) -> dict[str, Tensor]:
        """With `length`, the samples after so many are zeros, and so are their features."""
        features = self.extract(audio, length)
        if length is None:
            return {self.feature: features}
        frames = (length - self.samples_for(0)) // (self.samples_for(1) - self.samples_for(0))
        mask = torch.arange(features.shape[1])[None] < frames
        is_kept = mask if features.ndim == 2 else mask[..., None]
        return {self.feature: features.where(is_kept, 0), MASK: mask.int()}

    def extract(self, audio: Tensor, length: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def samples_for(self, frames: int) -> int:
        """The fewest that give so many frames."""
        return frames


class Waveform(FrontEnd):
    def __init__(self, extractor: Any) -> None:
        super().__init__(extractor)
        self.normalizes = extractor.do_normalize

    def extract(self, audio: Tensor, length: Tensor | None = None) -> Tensor:
        if not self.normalizes:
            return audio
        centred, variance = _centred(audio, length, correction=0)
        return centred * (variance + 1e-7).rsqrt()


class WhisperMel(FrontEnd):
    """Gives shape (1, mel bins, frames), with a floor 80 dB below the peak."""

    def __init__(self, extractor: Any) -> None:
        super().__init__(extractor)
        self.length, self.margin = extractor.n_samples, extractor.n_fft // 2
        window = torch.hann_window(extractor.n_fft, dtype=torch.float64)
        self.spectrum = _MelSpectrum(window, extractor.hop_length, extractor.mel_filters.T)

    def extract(self, audio: Tensor, length: Tensor | None = None) -> Tensor:
        # The shorter margin drops the last frame.
        margins = self.margin, self.margin - self.spectrum.hop
        power = self.spectrum(F.pad(audio, margins, "reflect"))
        levels = power.clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.amax() - 8) + 4) / 4


class ParakeetMel(FrontEnd):
    """Leaves out the last frame, which transformers masks."""

    def __init__(self, extractor: Any) -> None:
        super().__init__(extractor)
        self.emphasis, self.margin = extractor.preemphasis or 0, extractor.win_length // 2
        window = torch.hann_window(extractor.win_length, periodic=False, dtype=torch.float64)
        self.spectrum = _MelSpectrum(window, extractor.hop_length, extractor.mel_filters)

    def extract(self, audio: Tensor, length: Tensor | None = None) -> Tensor:
        audio, hop = _emphasized(audio, self.emphasis), self.spectrum.hop
        if length is not None:
            audio = audio.where(torch.arange(audio.shape[1]) < length, 0)
        power = self.spectrum(F.pad(audio, (self.margin, self.margin - hop)))
        frames = None if length is None else length // hop
        centred, variance = _centred((power + 2**-24).log(), frames, correction=1)
        return (centred / (variance.sqrt() + 1e-5)).mT

    def samples_for(self, frames: int) -> int:
        return frames * self.spectrum.hop


class KaldiFilterBank(FrontEnd):
    """Kaldi's `fbank`, standardized over time. Gives shape (1, frames, mel bins)."""

    _EMPHASIS, _FRAME, _HOP, _BINS = 0.97, 400, 160, 257

    def __init__(self, extractor: Any) -> None:
        super().__init__(extractor)
        self.stacked: int = getattr(extractor, "stride", 1)
        """How many frames are joined into one."""
        self.correction = int(hasattr(extractor, "stride"))
        window = torch.from_numpy(window_function(self._FRAME, "povey", periodic=False))
        filters = mel_filter_bank(
            self._BINS, extractor.num_mel_bins, 20, self.rate // 2, self.rate, None, "kaldi", True
        )
        self.spectrum = _MelSpectrum(window, self._HOP, filters.T)

    def extract(self, audio: Tensor, length: Tensor | None = None) -> Tensor:
        audio = audio * 2**15
        means = F.avg_pool1d(audio[:, None], self._FRAME, self._HOP)
        # The window is zero at a frame's first sample, so the whole can be emphasized at once.
        power = self.spectrum(_emphasized(audio, self._EMPHASIS), means * (1 - self._EMPHASIS))
        frames = None if length is None else (length - self._FRAME) // self._HOP + 1
        centred, variance = _centred(power.clamp(min=2**-23).log(), frames, self.correction)
        levels = centred * (variance + 1e-7).rsqrt()
        count = levels.shape[-1] // self.stacked * self.stacked
        return torch.cat([levels[..., n : count : self.stacked] for n in range(self.stacked)], 1).mT

    def samples_for(self, frames: int) -> int:
        return (frames * self.stacked - 1) * self._HOP + self._FRAME


class _MelSpectrum(nn.Module):
    """The power in each band, of shape (1, bands, frames). Frames and DFT are one convolution."""

    waves: Tensor
    filters: Tensor

    def __init__(self, window: Tensor, hop: int, filters: np.ndarray | Tensor) -> None:
        super().__init__()
        self.hop, bins = hop, filters.shape[1]
        steps = torch.outer(torch.arange(bins), torch.arange(len(window))).double()
        angles = steps * (math.pi / (bins - 1))
        waves = torch.cat([angles.cos(), angles.sin()]) * window
        self.register_buffer("waves", waves[:, None].float())
        self.register_buffer("filters", torch.as_tensor(filters)[..., None].float().contiguous())

    def forward(self, audio: Tensor, offsets: Tensor | None = None) -> Tensor:
        """`offsets` are taken from all the samples of each frame."""
        parts = F.conv1d(audio[:, None], self.waves, stride=self.hop)
        if offsets is not None:
            parts = parts - offsets * self.waves.sum(-1)
        real, imaginary = parts.square().chunk(2, 1)
        return F.conv1d(real + imaginary, self.filters)


def _emphasized(audio: Tensor, factor: float) -> Tensor:
    return audio - factor * F.pad(audio[:, :-1], (1, 0))


def _centred(x: Tensor, count: Tensor | None, correction: int) -> tuple[Tensor, Tensor]:
    """Less its mean, and its variance, over the last axis or the first `count` places of it."""
    if count is None:
        variance, mean = torch.var_mean(x, -1, correction=correction, keepdim=True)
        return x - mean, variance
    is_counted = torch.arange(x.shape[-1]) < count
    mean = x.where(is_counted, 0).sum(-1, keepdim=True) / count.clamp(min=1)
    centred = (x - mean).where(is_counted, 0)
    return centred, centred.square().sum(-1, keepdim=True) / (count - correction).clamp(min=1)


_FRONT_ENDS: dict[str, Callable[[Any], FrontEnd]] = {
    "ParakeetFeatureExtractor": ParakeetMel,
    "SeamlessM4TFeatureExtractor": KaldiFilterBank,
    "Speech2TextFeatureExtractor": KaldiFilterBank,
    "SpeechT5FeatureExtractor": Waveform,
    "Wav2Vec2FeatureExtractor": Waveform,
    "WhisperFeatureExtractor": WhisperMel,
}


def stored_extractor(checkpoint: Checkpoint) -> Any:
    if not checkpoint.fetch(["preprocessor_config.json", "processor_config.json"]):
        raise PippinError(
            f"{checkpoint.source} has no preprocessor_config.json, which says how sound becomes"
            " the model's input. Put it there, with the processor's save_pretrained()."
        )
    return checkpoint.load(transformers.AutoFeatureExtractor)


def front_end(extractor: Any) -> FrontEnd:
    """A module that computes what the extractor does. They are compared on a rising tone."""
    name = type(extractor).__name__
    if make := _FRONT_ENDS.get(name):
        module = make(extractor).eval()
        steps = torch.arange(module.length or module.rate) % module.rate / module.rate
        noise = torch.randn(len(steps), generator=torch.Generator().manual_seed(0))
        audio = steps * (steps.square() * 9000).sin() / 2 + noise / 100
        given = extractor(audio.numpy(), sampling_rate=module.rate, return_tensors="pt")
        actual, expected = module.extract(audio[None]), given[module.feature]
        # Some add a frame of padding.
        expected = expected[:, : actual.shape[1]]
        if actual.shape == expected.shape and (actual - expected).abs().max() < _MOST_ERROR:
            return module
        name += " with these settings"
    raise PippinError(
        f"Pippin cannot put {name} into a package. In Python, give its output as the example:"
        " pippin.convert(model, kwargs={...}, path=...)."
    )
