"""Small models, and views of what a package holds."""

import warnings
from itertools import pairwise

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from pippin.apple import coremltools
from pippin.package.reader import read_parts
from tests.support.apple import read_back
from tests.support.zoo import randomize


def mlp(*widths):
    torch.manual_seed(0)
    layers = [nn.Linear(*pair) for pair in pairwise(widths)]
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())))[:-1].eval()


def correlated(rows, width, seed):
    """Inputs that mostly lie in a few directions, as real activations do."""
    mixing = torch.randn(8, width, generator=torch.Generator().manual_seed(99))
    random = torch.Generator().manual_seed(seed)
    noise = torch.randn(rows, width, generator=random)
    return torch.randn(rows, 8, generator=random) @ mixing + 0.1 * noise


def tiny_llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    randomize(model, {})
    return model


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def sqnr(expected, found):
    expected, found = (torch.as_tensor(each).detach().double() for each in (expected, found))
    return 10 * (expected.square().sum() / (expected - found).square().sum()).log10().item()


def operations(path, *kinds):
    """Our reader's ops whose type starts with one of these."""
    functions = [each for part in read_parts(path).values() for each in part.functions.values()]
    return [op for each in functions for op in each.block.walk() if op.type.startswith(kinds)]


def apple_decoded(path):
    """Each compressed weight of `main`, in order, as coremltools decodes it."""
    ops = read_back(path).functions["main"].operations
    compressed = (op for op in ops if op.op_type.startswith("constexpr_"))
    return [np.asarray(op.materialized_val_inference()) for op in compressed]


def decompressed(path, destination):
    with warnings.catch_warnings(action="ignore"):
        loaded = coremltools.models.MLModel(str(path), skip_model_load=True)
        coremltools.optimize.coreml.decompress_weights(loaded).save(destination)
    return destination


def formats(report):
    return {weight.name: weight.format for weight in report.compression.weights}


def error(expected, found):
    return 10 ** (-sqnr(expected, found) / 20)
