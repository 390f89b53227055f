import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import quantize_pt2e
from torchao.testing.pt2e._xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)

import pippin
from tests.support.compare import assert_converts, assert_same, rand


def test_fake_quantization():
    def rounded(x, scales):
        zeros = torch.tensor([0, 3, -2], dtype=torch.int32)
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.01, 5, -128, 127),
            torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[1], 0, 255),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -8, 7),
        )

    assert_converts(rounded, rand(2, 3, 5), torch.tensor([0.1, 0.25, 0.03]))


@pytest.mark.parametrize("precision", ["float32", "auto"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_model_quantized_by_pt2e(tmp_path, per_channel, precision):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)).eval()
    x = rand(2, 3, 8, 8)
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(per_channel))
    observed = quantize_pt2e.prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    observed(x)
    quantized = quantize_pt2e.convert_pt2e(observed)

    path = tmp_path / "model.mlpackage"
    pippin.convert(torch.export.export(quantized, (x,)), path=path, precision=precision)
    assert_same(pippin.load(path)(x), quantized(x), 2e-2 if precision == "auto" else 1e-4)
