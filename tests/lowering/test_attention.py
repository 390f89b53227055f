import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

import pippin
from tests.support.compare import assert_converts, assert_same, rand

FUSED = "scaled_dot_product_attention"
LOWEST = torch.finfo(torch.float32).min


def heads(queries=3, keys=5, width=4):
    return rand(2, 2, queries, width), rand(2, 2, keys, width), rand(2, 2, keys, 6)


def visible():
    mask = rand(2, 1, 3, 5) > 0
    mask[0, 0, 1], mask[1, 0, 0] = False, True
    return mask


@pytest.mark.parametrize("target", ["ios17", "ios18"])
def test_scale_and_causality(target):
    def forms(q, k, v):
        return attend(q, k, v), attend(q, k, v, scale=0.3), attend(q, k, v, is_causal=True)

    assert FUSED not in assert_converts(forms, *heads(), target=target)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_row_that_sees_no_key_gives_zeros(precision):
    fixed = visible()

    def forms(q, k, v, mask, bias):
        built = torch.zeros(mask.shape).masked_fill(~mask, -math.inf)
        moved = built.flip(-1)
        fixed_bias = torch.where(fixed, 0.5, -math.inf)
        return [attend(q, k, v, each) for each in (mask, bias, built, moved, fixed, fixed_bias)]

    bias = rand(2, 1, 3, 5).masked_fill(~visible(), -math.inf)
    assert_converts(forms, *heads(), visible(), bias, precision=precision)


def test_the_lowest_float_outweighs_minus_infinity():
    mask = torch.tensor([LOWEST, -math.inf, LOWEST, -math.inf, -math.inf]).expand(3, 5)
    assert_converts(lambda q, k, v, mask: attend(q, k, v, mask), *heads(), mask.clone())


def test_a_finite_mask_needs_no_guard():
    ops = assert_converts(
        lambda q, k, v, mask: attend(q, k, v, torch.where(mask, 0, LOWEST)), *heads(), visible()
    )
    assert ops == ["cast", "select", "mul", "matmul", "add", "softmax", "matmul"]


def test_ranks_broadcasts_and_grouped_heads():
    def forms(q, k, v):
        return [
            attend(q[0, 0], k[0, 0], v[0, 0]),
            attend(q[0], k[0], v[0], k[0, 0, :, :3].T > 0),
            attend(q, k[:1], v[0]),
            attend(q, k, v, q[..., :1] > 0),
            attend(torch.cat([q, -q, q * 2], 1), k, v, enable_gqa=True),
            attend(q, k[:, :1], v[:, :1], enable_gqa=True),
        ]

    assert_converts(forms, *heads())


def test_flexible_lengths():
    queries, keys = Dim("queries", max=8), Dim("keys", max=8)
    ops = assert_converts(
        lambda q, k, v: (attend(q, k, v, is_causal=True), attend(q, k, v)),
        *heads(),
        dynamic_shapes=({2: queries}, {2: keys}, {2: keys}),
        others=[heads(1, 8), heads(8, 2)],
    )
    assert FUSED not in ops


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(need_weights):
    layer = nn.MultiheadAttention(8, 2, kdim=4, vdim=6, add_bias_kv=True, batch_first=True)
    padding = torch.tensor([[False] * 5, [False, False, True, True, True]])
    arguments = rand(2, 3, 8), rand(2, 5, 4), rand(2, 5, 6), padding, need_weights
    assert_converts(layer, *arguments)


def test_transformer():
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    causal = nn.Transformer.generate_square_subsequent_mask(3)
    options = {"tgt_mask": causal, "tgt_is_causal": True}
    ops = assert_converts(model, rand(2, 5, 8), rand(2, 3, 8), kwargs=options)
    assert ops.count("softmax") == 3


def test_transformer_encoder_with_padding(tmp_path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    padding = torch.tensor([[False] * 5, [False, False, True, True, True]])
    arguments = rand(2, 5, 8), None, padding
    pippin.convert(model, arguments, path=tmp_path / "m.mlpackage")
    # With gradients on, PyTorch computes the padded positions too.
    assert_same(pippin.load(tmp_path / "m.mlpackage")(*arguments), model(*arguments), 2e-2)


class FastPaths(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.first = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.second = nn.TransformerEncoderLayer(
            8, 2, 16, activation="gelu", batch_first=True, norm_first=True
        )

    def forward(self, x, padding):
        own = self.attention
        parameters = own.in_proj_weight, own.in_proj_bias, *own.out_proj.parameters()
        attended = torch._native_multi_head_attention(
            x, x, x, 8, 2, *parameters, padding, mask_type=1
        )
        return attended, self.second(self.first(x, src_key_padding_mask=padding))


@torch.no_grad()
def test_fast_paths_of_a_strict_export(tmp_path):
    model = FastPaths().eval()
    arguments = rand(2, 5, 8), torch.tensor([[False] * 5, [False, False, True, True, True]])
    exported = torch.export.export(model, arguments, strict=True)
    assert "_transformer_encoder_layer_fwd" in str(exported.graph)
    pippin.convert(exported, path=tmp_path / "m.mlpackage", precision="float32")
    assert_same(pippin.load(tmp_path / "m.mlpackage")(*arguments), model(*arguments), 1e-4)
