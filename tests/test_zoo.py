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
LENGTHS = {
    **dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), Dim("length", max=2 * SEQ)),
    "decoder_input_ids": Dim("answer_length", max=2 * SEQ),
}


@pytest.mark.parametrize("name", ZOO)
def test_float32(name):
    model, inputs = ZOO[name].build()
    assert_converts(model, kwargs=inputs)


@pytest.mark.parametrize("name", ZOO)
def test_auto_is_as_lean_as_coremltools(name):
    model, inputs = ZOO[name].build()
    ops = assert_converts(model, kwargs=inputs, precision="auto")
    # Emulation shows the Neural Engine's SiLU to harm this one, and written out it takes four ops.
    written_out = 3 * ops.count("tanh") if name == "mobilevit" else 0
    assert len(ops) - written_out <= PEER_OPS.get(name, len(ops))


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
        return x.repeat(1, 2)[:, :length].clone() if name in LENGTHS else x

    return {name: resize(name, x) if torch.is_tensor(x) else x for name, x in inputs.items()}


def assert_converts_flexibly(model, inputs, lengths, **options):
    """From an example of one row, to the ends of each range."""
    batch = Dim("batch", max=4)
    shapes = {
        key: {0: batch} | ({1: LENGTHS[key]} if lengths and key in LENGTHS else {})
        for key, x in inputs.items()
        if torch.is_tensor(x)
    }
    others = [
        resized(inputs, *sizes) for sizes in zip((1, 3, 4), lengths or [SEQ] * 3, strict=True)
    ]
    example = resized(inputs, 1, SEQ)
    assert_converts(model, kwargs=example, others=others, dynamic_shapes=shapes, **options)


@pytest.mark.parametrize("precision", ["float32", pytest.param("auto", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", ZOO)
def test_flexible_batch_and_length(name, precision):
    assert_converts_flexibly(*ZOO[name].build(), (1, 5, 2 * SEQ), precision=precision)


@pytest.mark.sweep
@pytest.mark.parametrize("name", WIDE_ZOO)
def test_more_architectures_with_a_flexible_batch(name):
    assert_converts_flexibly(*WIDE_ZOO[name].build(), lengths=None)
