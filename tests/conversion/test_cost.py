"""Verification does no work twice, and its shortcuts give what the long way does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pippin
from pippin.runtime.products import multiply_batches
from pippin.verification.quick_layers import quick_layers
from pippin.verification.verifier import Verifier


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1024,), (1, 1024), (2, 9, 1024)])
def test_quick_layers_compute_what_pytorch_does(dtype, shape):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(shape), torch.randn(2100, 1024).to(dtype), torch.randn(2100)
    original, exact = F.linear, F.linear(x.double(), weight.double(), bias.double())
    with torch.no_grad(), quick_layers():
        found = F.linear(x, weight, bias=bias)
    assert F.linear is original
    torch.testing.assert_close(found, exact.float(), rtol=1e-5, atol=2e-4)


def test_quick_layers_leave_autocast_and_gradients_to_pytorch():
    layer, x = nn.Linear(256, 256), torch.ones(32, 256)
    with quick_layers():
        assert layer(x).requires_grad
        with torch.no_grad(), torch.autocast("cpu"):
            assert layer(x).dtype is torch.bfloat16


def test_large_batches_broadcast_as_small_ones_do():
    torch.manual_seed(0)
    x, y = torch.randn(2, 1, 300, 128).half(), torch.randn(3, 256, 128).half().mT
    torch.testing.assert_close(
        multiply_batches(x, y), (x.double() @ y.double()).half(), rtol=1e-3, atol=1e-4
    )


def test_a_large_model_is_given_room_with_no_further_run(tmp_path, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1024, 1100), nn.LayerNorm(1100), nn.Linear(1100, 8)).eval()
    x = torch.randn(2, 1024)
    model[0].weight.data *= 20_000 / model[0](x).abs().max().item()
    monkeypatch.setattr(Verifier, "survey", lambda *_: pytest.fail("it ran a trial again"))
    monkeypatch.setattr("pippin.verification.samples._ALWAYS", ())
    monkeypatch.setattr("pippin.verification.samples._IF_CHEAP", ())
    pippin.convert(model, (x,), path=tmp_path / "a.mlpackage")
    torch.testing.assert_close(
        pippin.load(tmp_path / "a.mlpackage")(4 * x), model(4 * x), rtol=0, atol=0.01
    )
