"""Unmodified transformers architectures convert, match, and come out lean."""

import pytest
import torch
from torch.export import Dim

from tests.support.compare import assert_converts
from tests.support.wide_zoo import WIDE_ZOO
from tests.support.zoo import SEQ, ZOO

# Non-constant ops from coremltools 9.1.dev1, the fewer of its two routes, by
# benchmarks/op_counts.py. It fails on the other models.
PEER_OPS = {
    "bert": 76,
    "distilbert": 65,
    "roberta": 83,
    "mpnet": 80,
    "modernbert": 100,
    "deberta-v2": 100,
    "clip-text": 77,
    "clip": 144,
    "siglip": 143,
    "clip-vision": 56,
    "vit": 55,
    "depth-anything": 98,
    "resnet": 22,
    "convnext": 28,
    "mobilenet-v2": 119,
    "mobilevit": 309,
    "swin": 118,
    "segformer": 92,
    "detr": 189,
    "wav2vec2": 76,
    "t5": 216,
    "bart": 165,
    "gpt2": 78,
    "llama": 134,
    "mistral": 134,
    "qwen2": 134,
    "qwen3": 158,
    "gemma2": 168,
    "gemma3-text": 187,
    "phi3": 140,
}
TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@pytest.mark.parametrize("name", ZOO)
def test_float32(name):
    model, inputs = ZOO[name].build()
    assert_converts(model, kwargs=inputs)


@pytest.mark.parametrize("name", ZOO)
def test_auto_is_as_lean_as_coremltools(name):
    model, inputs = ZOO[name].build()
    ops = assert_converts(model, kwargs=inputs, precision="auto")
    assert len(ops) <= PEER_OPS.get(name, len(ops))


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["float32", "auto"])
@pytest.mark.parametrize("name", WIDE_ZOO)
def test_more_architectures(name, precision):
    model, inputs = WIDE_ZOO[name].build()
    assert_converts(model, kwargs=inputs, precision=precision)


def resized(inputs, batch, length):
    """Other rows, so that a result copied from the first would show."""

    def resize(name, x):
        x = torch.stack([x[row % len(x)].roll(row, -1) for row in range(batch)])
        return x.repeat(1, 2)[:, :length].clone() if name in TEXT_INPUTS else x

    return {name: resize(name, x) if torch.is_tensor(x) else x for name, x in inputs.items()}


@pytest.mark.parametrize("precision", ["float32", pytest.param("auto", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", ZOO)
def test_flexible_batch_and_length(name, precision):
    model, inputs = ZOO[name].build()
    batch, length = Dim("batch", max=4), Dim("length", min=2, max=2 * SEQ)
    flexible = {
        key: {0: batch} | ({1: length} if key in TEXT_INPUTS else {})
        if torch.is_tensor(x)
        else None
        for key, x in inputs.items()
    }
    others = [resized(inputs, 1, 5), resized(inputs, 4, 2 * SEQ)]
    example = resized(inputs, 2, SEQ)
    assert_converts(
        model, kwargs=example, others=others, dynamic_shapes=flexible, precision=precision
    )
