import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import pippin
from tests.support.compare import Branches, Fn, assert_converts, rand


def norms(*spatial):
    axes = max(len(spatial), 1)
    batch, instance = getattr(nn, f"BatchNorm{axes}d"), getattr(nn, f"InstanceNorm{axes}d")
    last = spatial[-2:] or (6,)
    layers = [batch(6), batch(6, affine=False), batch(6, track_running_stats=False)]
    layers += [nn.GroupNorm(2, 6), nn.GroupNorm(1, 6, affine=False), nn.RMSNorm(last)]
    layers += [nn.LayerNorm(last), nn.LayerNorm(last, eps=0.1, bias=False)]
    if spatial:
        layers += [instance(6, affine=True), instance(6, track_running_stats=True)]
        layers += [nn.GroupNorm(6, 6), nn.LocalResponseNorm(3, alpha=1)]
    model = Branches(*layers)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return model


@pytest.mark.parametrize("spatial", [(), (5,), (3, 4), (2, 3, 2)])
def test_layers(spatial):
    assert_converts(norms(*spatial), rand(3, 6, *spatial))


def test_flexible_batch_in_half_precision():
    flexible = ({0: Dim("batch", max=4)},)
    others = [(rand(1, 6, 3, 4),), (rand(4, 6, 3, 4, scale=20),)]
    options = {"dynamic_shapes": flexible, "others": others, "precision": "float16"}
    assert_converts(norms(3, 4), rand(2, 6, 3, 4), **options)


def test_computed_parameters():
    def normalize(x, weight, bias):
        return [
            F.layer_norm(x, (4,), weight, bias),
            F.layer_norm(x, (4,), None, torch.arange(4.0)),
            F.group_norm(x, 4, weight, bias),
            F.batch_norm(x, bias, weight.exp(), weight, bias),
            *torch.native_layer_norm(x, (4,), weight, bias, 1e-5),
        ]

    assert_converts(normalize, rand(2, 4, 4), rand(4), rand(4))


def test_rms_norm_of_large_values_in_half_precision():
    assert_converts(nn.RMSNorm(16), rand(2, 16, scale=1000), precision="float16")


def test_dropout_in_training_is_refused():
    (refusal,) = pippin.explain(Fn(lambda x: F.dropout(x, training=True)).eval(), (rand(4),))
    assert "at random" in refusal.reason
