"""Real checkpoints give transformers' text and logits."""

import inspect
import json

import pytest
import torch
import transformers as tf

import pippin
from pippin.checker import check_report
from pippin.package.reader import read
from tests.support.language import converted

pytestmark = pytest.mark.hub

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PROMPT = "The three most important things to know about growing apples are"


@pytest.mark.parametrize(
    ("name", "options", "most_kl"),
    [
        (SMOL, {}, 2e-3),
        (GPT2, {}, 2e-3),
        pytest.param(SMOL, {"layout": "swift"}, 2e-3, marks=pytest.mark.sweep),
        pytest.param(SMOL, {"layout": "ane"}, 5e-3, marks=pytest.mark.sweep),
        (SMOL, {"layout": "ane", "parts": 3, "context": 512}, 5e-3),
    ],
)
def test_matches_transformers(name, options, most_kl, tmp_path):
    package = converted(name, tmp_path, **options)
    path = tmp_path / "model.mlpackage"
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    reply = package.stream(PROMPT, 20)
    text, prompt = "".join(reply), tokenizer.encode(PROMPT)
    assert text == tokenizer.decode(reply.tokens)
    with torch.no_grad():
        scores = model(torch.tensor([prompt + reply.tokens[:-1]])).logits[0, len(prompt) - 1 :]
    best, chosen = scores.amax(-1), scores[range(20), reply.tokens]
    # A near-tie is one within two steps of fp16, in which the logits are given.
    assert (best - chosen <= best.abs() * 2**-10).all()

    tokens = tokenizer.encode(inspect.getdoc(json))[:512]
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    for count in (40, 64, 512):
        actual = torch.from_numpy(package.logits(tokens[:count])).log_softmax(-1)
        divergence = (expected[:count].exp() * (expected[:count] - actual)).sum(-1)
        assert len(divergence) == count
        assert divergence.mean() < most_kl

    assert not [finding for finding in pippin.check(path) if finding.level == "error"]
    if options.get("layout") == "ane":
        assert all(each.arithmetic_share >= 0.99 for each in check_report(path).neural_engine)
    elif name == SMOL:
        written = read(path)
        assert pippin.check(path) == []
        # coremltools takes 2,795. Gathers would save two a layer, but copy the cache.
        assert len(written.functions["main"].block.operations) <= 1725
        assert written.user_metadata["co.huggingface.exporters.name"] == SMOL
        assert "Paris" in package.generate("What is the capital of France?", chat=True)
