import pytest
import torch
from torch import fft, nn
from torch.export import Dim

import pippin
from pippin.capture.trace.internals import FakeTensorMode
from tests.support.calls import arguments, each
from tests.support.compare import Fn, assert_converts, rand

torch.manual_seed(0)
WINDOW = torch.hann_window(12)
TENSORS = {
    "z": torch.complex(rand(3, 4), rand(3, 4)),
    "w": torch.complex(rand(4), rand(4)),
    "x": rand(3, 4),
    "wave": rand(2, 50),
}


@each(
    arithmetic=lambda z, w, x: (z * w, z / w, z + x, x - z, z * 2j + 1, 1 / z, x * 1j, z / 2, -z),
    functions=lambda z: (z.abs(), z.angle(), z.exp(), z.log(), z.sqrt(), z**2, z**1.5, z.sgn()),
    waves=lambda z: (z.sin(), z.cos()),
    real_results=lambda z, x: (torch.ones_like(z, dtype=x.dtype), z.new_zeros(2, dtype=x.dtype)),
    parts=lambda z, x: (z.real, z.imag, z.conj().imag, torch.polar(x, x), torch.complex(x, -x)),
    conjugates=lambda z, w: (z.conj() * w, z @ z.mH, w.vdot(w), z.conj()[1].resolve_conj()),
    moves=lambda z, x: (z.T.flip(0), torch.cat([z, x]), z[1, ::2], z[:, [2, 0]], *z.chunk(2, -1)),
    selection=lambda z, x: (z.where(x > 0, 1), z.masked_fill(x > 0, 2j), z == z[0], z.roll(1, -1)),
    reductions=lambda z: (z.sum(-1), z.mean(), z.cumsum(-1), z.norm()),
    casts=lambda z, x: (x.to(torch.complex64), z.to(torch.complex128), torch.ones_like(z) + z),
    einsum=lambda z, w: torch.einsum("ij,j->i", z, w),
    transforms=lambda z, x: (fft.fft(z), fft.ifft2(z, norm="ortho"), fft.fftn(x), fft.rfft2(x)),
    lengths=lambda z, x: (fft.rfft(x, 7), fft.irfft(z, 5), fft.irfft(z, 9, 0), fft.irfft2(z)),
    hermitian=lambda z, x: (fft.hfft(z), fft.ihfft(x), fft.fftshift(z)),
    stft=lambda wave: wave.stft(16, 5, 12, WINDOW, normalized=True, return_complex=True),
    istft=lambda wave: wave.stft(16, 5, 12, WINDOW, return_complex=True).istft(16, 5, 12, WINDOW),
)
def test_matches_pytorch(call):
    assert_converts(call, *arguments(call, **TENSORS))


def test_spectrum_written_into_zeros():
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3, 3, 4, dtype=torch.complex64))

        def forward(self, x):
            spectrum = torch.zeros(2, 3, 9, dtype=torch.complex64)
            spectrum[..., :4] = torch.einsum("bix,iox->box", fft.rfft(x)[..., :4], self.weight)
            return fft.irfft(spectrum)

    assert_converts(Spectral(), rand(2, 3, 16))


def test_rotary_embedding_from_a_complex_buffer():
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("turns", torch.polar(torch.ones(8, 1, 2), rand(8, 1, 2)))

        def forward(self, x):
            pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * self.turns[: x.shape[1]]).flatten(3)

    types = assert_converts(
        Rotary(),
        rand(2, 5, 3, 4),
        others=[(rand(2, 8, 3, 4),)],
        dynamic_shapes=({1: Dim("length", max=8)},),
    )
    assert types.count("mul") == 4


@pytest.mark.parametrize("length", [521, 1000, 1 << 16])
def test_long_transforms(length):
    assert_converts(lambda x: (fft.rfft(x), fft.irfft(fft.rfft(x), length)), rand(2, length))


def test_flexible_lengths():
    def transform(x, z):
        return fft.fftn(x, dim=(0, 1)).real, fft.ifft(z, norm="ortho")

    def call(length):
        return rand(length, 4), torch.complex(rand(length), rand(length))

    length = {0: Dim("length", min=2, max=300)}
    assert_converts(
        transform, *call(6), others=[call(2), call(300)], dynamic_shapes=(length, length)
    )


def test_flexible_audio():
    def denoise(wave):
        bins = wave.stft(12, 3, window=WINDOW, return_complex=True)
        return (bins * bins.abs().sigmoid()).istft(12, 3, window=WINDOW)

    flexible = ({1: Dim.DYNAMIC(min=24, max=200)},)
    assert_converts(denoise, rand(1, 50), others=[(rand(1, 200),)], dynamic_shapes=flexible)


@each(prime=lambda x: fft.rfft(x), function=lambda x: (x * 1j).acos())
def test_refusals(call):
    (refusal,) = pippin.explain(Fn(call).eval(), (rand(4099),))
    assert "prime factor above 4096" in refusal.reason or "complex numbers" in refusal.reason


def test_a_long_inverse_transform_is_traced_without_a_loop_over_its_window(monkeypatch):
    calls, dispatch = [], FakeTensorMode.dispatch
    monkeypatch.setattr(FakeTensorMode, "dispatch", lambda *x: calls.append(1) or dispatch(*x))
    window = torch.hann_window(4096)
    assert_converts(
        lambda x: torch.view_as_complex(x).istft(4096, window=window), torch.randn(2049, 5, 2)
    )
    assert len(calls) < 4096
