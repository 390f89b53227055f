"""Checkpoints of random weights in the shapes of well-known language models.

python -m benchmarks.checkpoints NAME FOLDER
"""

import json
import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers

SHAPES = {
    "llama-1b": transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    "mistral-7b": transformers.MistralConfig(sliding_window=None),
}
_SHARD_BYTES = 1 << 30


def make(config, folder):
    """Writes bf16 shards, one at a time. A folder that is complete already is kept."""
    if (folder / "config.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    parameters, shard, homes = list(outline.named_parameters()), {}, {}
    for name, like in parameters:
        weight = torch.empty(like.shape, dtype=torch.bfloat16)
        shard[name] = weight.normal_(std=0.02) if weight.ndim > 1 else weight.fill_(1)
        if name == parameters[-1][0] or sum(each.nbytes for each in shard.values()) > _SHARD_BYTES:
            file = f"model-{len(set(homes.values())):05}.safetensors"
            safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
            homes |= dict.fromkeys(shard, file)
            shard.clear()
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.architectures = [type(outline).__name__]
    config.save_pretrained(folder)


if __name__ == "__main__":
    make(SHAPES[sys.argv[1]], Path(sys.argv[2]))
