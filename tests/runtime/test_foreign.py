"""Packages that other people, or coremltools' own converter, wrote."""

import numpy as np
import pytest
import torch
from torch import nn

import pippin
from pippin.apple import coremltools
from tests.runtime.programs import apple_model
from tests.support.compare import needs_torchscript
from tests.support.shared import shared


def relative_error(got, want):
    return float((got.float() - want).norm() / want.norm())


def test_every_published_package_runs():
    paths = sorted(shared("packages", "complete").glob("*.mlpackage"))
    assert paths
    random = np.random.default_rng(0)
    for path in paths:
        model = pippin.load(path)
        outputs = model.predict(
            {each.name: random.random(each.shape) / 10 for each in model.interface.inputs}
        )
        for feature in model.interface.outputs:
            assert np.isfinite(outputs[feature.name]).all(), path
            assert feature.shape in ((), outputs[feature.name].shape), path


def speech_odds(name):
    """Silero's verdict on each 32 ms of silence, a sung vowel, and silence again."""
    time = np.arange(16000) / 16000
    phase = 2 * np.pi * np.cumsum(130 + 25 * np.sin(7 * time)) / 16000
    overtones = np.arange(1, 25)[:, None]
    formants = sum(
        np.exp(-(((overtones * 130 - peak) / 150) ** 2)) for peak in (250, 700, 1200, 2600)
    )
    vowel = 0.1 * (formants * np.sin(overtones * phase)).sum(0) * np.sin(3 * np.pi * time) ** 2
    audio = np.pad(vowel, 4000) + np.random.default_rng(0).normal(0, 1e-3, 24000)
    model = pippin.load(shared("packages", "complete", f"{name}.mlpackage"))
    hidden = cell = np.zeros((1, 128))
    odds = []
    for window in np.lib.stride_tricks.sliding_window_view(audio, 576)[::512]:
        result = model(audio_input=window[None], hidden_state=hidden, cell_state=cell)
        hidden, cell = result.new_hidden_state, result.new_cell_state
        odds.append(result.vad_output.item())
    return np.array(odds)


@pytest.mark.parametrize("variant", ["int8", "palette-6bit"])
def test_compressed_silero_tracks_the_original(variant):
    original, compressed = speech_odds("silero-vad"), speech_odds(f"silero-vad-{variant}")
    assert original.min() < 0.1 < 0.9 < original.max()
    np.testing.assert_allclose(compressed, original, atol=0.15)


def cnn():
    layers = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardswish(), nn.Conv2d(8, 16, 1),
        nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
        nn.Linear(16, 10),
    )  # fmt: skip
    return layers, torch.randn(2, 3, 32, 32)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(100, 32), nn.LayerNorm(32)
        self.project = nn.Linear(32, 96)
        self.feed = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, ids):
        x = self.embed(ids)
        heads = self.project(x).reshape(1, 9, 12, 8).transpose(1, 2).chunk(3, 1)
        attended = nn.functional.scaled_dot_product_attention(*heads)
        x = self.norm(x + attended.transpose(1, 2).reshape(1, 9, 32))
        return self.norm(x + self.feed(x))


def encoder():
    return Encoder(), torch.randint(100, (1, 9), dtype=torch.int32)


@pytest.mark.parametrize(("precision", "tolerance"), [("FLOAT32", 1e-5), ("FLOAT16", 5e-3)])
@pytest.mark.parametrize("target", ["iOS15", "iOS18"])
@pytest.mark.parametrize("make", [cnn, encoder])
@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@torch.no_grad()
def test_coremltools_packages_match_pytorch(make, target, precision, tolerance, tmp_path):
    torch.manual_seed(0)
    module, x = make()
    apple_model(
        torch.jit.trace(module.eval(), x),
        target,
        inputs=[coremltools.TensorType("x", x.shape, x.numpy().dtype.type)],
        compute_precision=coremltools.precision[precision],
    ).save(str(tmp_path / "model.mlpackage"))
    assert relative_error(pippin.load(tmp_path / "model.mlpackage")(x), module(x)) < tolerance


class CachedAttention(nn.Module):
    """The cache recipe of Apple's guide: the shapes of x and the mask say where to write."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)
        self.register_buffer("keys", torch.zeros(1, 16, 8))
        self.register_buffer("values", torch.zeros(1, 16, 8))

    def forward(self, x, mask):
        query, key, value = self.project(x).chunk(3, -1)
        end = mask.shape[-1]
        self.keys[:, end - x.shape[1] : end] = key
        self.values[:, end - x.shape[1] : end] = value
        return nn.functional.scaled_dot_product_attention(
            query, self.keys[:, :end], self.values[:, :end], mask
        )


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@torch.no_grad()
def test_a_coremltools_cache_decodes_like_one_full_pass(tmp_path):
    torch.manual_seed(0)
    module, x, mask = (
        CachedAttention().eval(),
        torch.randn(1, 8, 8),
        torch.full((1, 8, 8), -1e4).triu(1),
    )
    new, seen = coremltools.RangeDim(1, 16), coremltools.RangeDim(1, 16)
    cache = coremltools.TensorType(shape=(1, 16, 8))
    apple_model(
        torch.jit.trace(module, (x[:, :2], mask[:, :2, :5]), check_trace=False),
        inputs=[
            coremltools.TensorType("x", (1, new, 8)),
            coremltools.TensorType("mask", (1, new, seen)),
        ],
        states=[coremltools.StateType(cache, name=name) for name in ("keys", "values")],
    ).save(str(tmp_path / "model.mlpackage"))
    model = pippin.load(tmp_path / "model.mlpackage", compute_units="cpu_and_gpu")
    steps = [model(x[:, a:b], mask[:, a:b, :b]) for a, b in [(0, 5), (5, 6), (6, 7), (7, 8)]]
    assert relative_error(torch.cat(steps, 1), module(x, mask)) < 5e-3
