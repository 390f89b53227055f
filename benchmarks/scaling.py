"""How the time of a conversion grows with ten times the layers, ops, functions or context.

    python -m benchmarks.scaling

Prints one line of JSON: for each, the seconds at both sizes, with verification on.
"""

import json
import tempfile
import time

import torch
import transformers
from torch import nn

import pippin


def llama(layers):
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=16384,
    )
    return transformers.LlamaForCausalLM(config).eval()


class Chain(nn.Module):
    """Has no repeated block, so every op is captured."""

    def __init__(self, ops):
        super().__init__()
        self.ops = ops

    def forward(self, x):
        for step in range(self.ops // 2):
            x = (x + step % 7 / 7).sin() / 2
        return x


def functions(count):
    dims = {0: torch.export.Dim("rows"), 1: torch.export.Dim("columns")}
    return {
        "model": nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(),
        "args": (torch.rand(2, 3, 32),),
        "dynamic_shapes": (dims,),
        "sizes": {"rows": [2, 3], "columns": list(range(3, 3 + count // 2))},
    }


CONVERSIONS = {
    "layers": (8, lambda size: {"model": llama(size)}),
    "ops": (300, lambda size: {"model": Chain(size).eval(), "args": (torch.rand(64),)}),
    "functions": (12, functions),
    "context": (1024, lambda size: {"model": llama(4), "context": size}),
}


def seconds(arguments):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        pippin.convert(**arguments, path=f"{folder}/model.mlpackage")
        return round(time.perf_counter() - start, 2)


if __name__ == "__main__":
    figures = {}
    for name, (size, make) in CONVERSIONS.items():
        seconds(make(size))  # Pays for imports.
        figures[name] = {str(each): seconds(make(each)) for each in (size, 10 * size)}
    print(json.dumps(figures))
