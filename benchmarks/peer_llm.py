"""The baseline: a causal language model converted to a stateful package by coremltools alone.

    python -m benchmarks.peer_llm SOURCE OUT.mlpackage [--int4]

It takes the faster of coremltools' two routes, torch.jit.trace, and needs coremltools 9.1.
"""

import sys

import coremltools as ct
import numpy as np
import torch
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from benchmarks.measure import measured

CONTEXT = 2048


def cached_attention(module, query, key, value, _mask, scaling=None, owner=None, **_):
    layer, mask = module.layer_idx, owner.mask
    end = mask.shape[-1]
    begin = end - query.shape[2]
    owner.keyCache[layer, :, :, begin:end] = key
    owner.valueCache[layer, :, :, begin:end] = value
    group = int(query.shape[1]) // int(key.shape[1])
    keys = modeling_llama.repeat_kv(owner.keyCache[layer, :, :, :end], group)
    values = modeling_llama.repeat_kv(owner.valueCache[layer, :, :, :end], group)
    attended = torch.nn.functional.scaled_dot_product_attention(query, keys, values, mask)
    return attended.transpose(1, 2), None


class Stateful(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        self.model = model
        self.shape = (config.num_hidden_layers, 1, heads, CONTEXT, width)
        self.register_buffer("keyCache", torch.zeros(self.shape))
        self.register_buffer("valueCache", torch.zeros(self.shape))

    def forward(self, ids, mask):
        self.mask = mask
        end = mask.shape[-1]
        positions = torch.arange(end - ids.shape[1], end)[None]
        return self.model(
            ids, attention_mask=mask, position_ids=positions, use_cache=False, owner=self
        ).logits


def convert(source, out, int4):
    AttentionInterface.register("cached", cached_attention)
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="cached"
    )
    stateful = Stateful(model).eval()
    example = (torch.zeros(1, 2, dtype=torch.int32), torch.zeros(1, 1, 2, 5))
    with torch.no_grad():
        traced = torch.jit.trace(stateful, example, check_trace=False)
    query, end = ct.RangeDim(1, CONTEXT, default=1), ct.RangeDim(1, CONTEXT, default=1)
    cache = ct.TensorType(shape=stateful.shape, dtype=np.float16)
    package = ct.convert(
        traced,
        inputs=[
            ct.TensorType("inputIds", (1, query), np.int32),
            ct.TensorType("causalMask", (1, 1, query, end), np.float16),
        ],
        outputs=[ct.TensorType("logits", dtype=np.float16)],
        states=[ct.StateType(cache, name=name) for name in ("keyCache", "valueCache")],
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    )
    if int4:
        from coremltools.optimize import coreml as optimize

        config = optimize.OpLinearQuantizerConfig(
            dtype="int4", granularity="per_block", block_size=32
        )
        package = optimize.linear_quantize_weights(package, optimize.OptimizationConfig(config))
    package.save(out)
    (block,) = package.get_spec().mlProgram.functions["main"].block_specializations.values()
    return sum(op.type != "const" for op in block.operations)


if __name__ == "__main__":
    with measured() as figures:
        figures["ops"] = convert(sys.argv[1], sys.argv[2], "--int4" in sys.argv)
