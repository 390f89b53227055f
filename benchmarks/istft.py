"""Converts and verifies an inverse STFT of 4,096 points. Prints one line of JSON.

python -m benchmarks.istft OUT.mlpackage
"""

import sys

import torch

import pippin
from benchmarks.measure import measured

POINTS = 4096


class Inverse(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.window = torch.nn.Buffer(torch.hann_window(POINTS))

    def forward(self, bins):
        return torch.istft(torch.view_as_complex(bins), POINTS, window=self.window)


if __name__ == "__main__":
    convert, example = pippin.convert, torch.randn(2, POINTS // 2 + 1, 64, 2)
    with measured() as figures:
        figures["ops"] = convert(Inverse().eval(), (example,), path=sys.argv[1]).ops
