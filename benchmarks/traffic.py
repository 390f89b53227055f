"""Counts the bytes that a language model moves for a token, and for a prompt. Prints JSON.

    python -m benchmarks.traffic SOURCE PACKAGE ...

The first line is the lower bound for SOURCE, and each of the others is for a package. A package
with no contract is called as coremltools' recipe is.
"""

import json
import sys

import torch
import transformers

from pippin.checker.traffic import traffic
from pippin.package.language_model import CAUSAL_MASK, INPUT_IDS, LanguageModel
from pippin.package.layout import packages_at
from pippin.package.reader import read

LENGTHS = (128, 512, 2048)
PROMPT = 512
CASES = {f"Token {end:,}": (1, end) for end in LENGTHS} | {f"Prompt of {PROMPT}": (PROMPT, PROMPT)}
"""The new tokens, and the length of the text with them."""


def lower_bound(config, end):
    """Each weight and each live key and value, once, in fp16. The embedding must be tied."""
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    cache = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * end
    return 2 * (weights + cache)


def moved(model, tokens, end):
    about = LanguageModel.read(model)
    contract = about and about.contract_of(model)
    if not contract or not contract.padded:
        rows = 1 if contract else tokens
        return traffic(model, None, {INPUT_IDS: (1, tokens), CAUSAL_MASK: (1, 1, rows, end)}).moved
    block = min(tokens, contract.block)
    calls = [
        contract.cheapest(stage, 1 if stage == "head" else block, stop)
        for stop in range(end - tokens + block, end + 1, block)
        for stage in contract.stages
        if stage != "head" or stop == end
    ]
    names = [call.name for call in calls]
    return sum(traffic(model, name).moved * names.count(name) for name in set(names))


if __name__ == "__main__":
    source, *paths = sys.argv[1:]
    config = transformers.AutoConfig.from_pretrained(source)
    print(json.dumps({case: lower_bound(config, end) for case, (_, end) in CASES.items()}))
    for path in paths:
        parts = [read(each) for each in packages_at(path)]
        counts = {case: sum(moved(part, *size) for part in parts) for case, size in CASES.items()}
        print(json.dumps(counts))
