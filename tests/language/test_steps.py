"""A step graph runs in PyTorch, on the reference code of its ops, before any MIL exists."""

import numpy as np
import pytest
import torch
from torch import fx

from pippin.layouts.build import steps
from pippin.layouts.layout import LAYOUTS
from pippin.layouts.parts import whole
from pippin.package.language_model import MASKED
from pippin.recipes.causal import trace
from tests.support.causal_types import tiny_of
from tests.support.language import random_tokens, reference_logits, token_errors

CONTEXT = 256


def run(capture, values):
    """Reads the inputs and states from `values`, and puts the results back."""
    known = {node: weight.tensor for node, weight in capture.weights.items()}
    named = capture.inputs | {state.name: state.before for state in capture.states}
    for name, node in named.items():
        like = node.meta["val"]
        known[node] = values[name] if name in values else torch.zeros(like.shape, dtype=like.dtype)
    with torch.no_grad():
        results = fx.Interpreter(capture.module).run(initial_env=known, enable_io_processing=False)
    names = [*capture.outputs, *(state.name for state in capture.states)]
    values |= {name.removesuffix("Out"): x for name, x in zip(names, results, strict=True)}


@pytest.mark.parametrize("layout", ["gpu", "ane"])
@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_next", "jamba", "inkling_text", "bloom"])
def test_a_step_graph_gives_pytorchs_logits(model_type, layout):
    model, chosen = tiny_of(model_type), LAYOUTS[layout]
    decoder = trace(model, CONTEXT)
    for rewrite in chosen.passes:
        rewrite(decoder)
    graphs = list(steps(decoder, *whole(decoder), chosen).values())
    tokens, values, rows = random_tokens(112), {}, []
    for start, stop in ((0, 50), (50, 110), (110, 111), (111, 112)):
        step = graphs[0 if stop - start > 1 else -1]
        length = step.lengths[0] if chosen.has_fixed_shapes else stop - start
        width = CONTEXT if chosen.has_fixed_shapes else stop
        values |= {
            "inputIds": torch.tensor([(tokens[start:stop] + [0] * length)[:length]]),
            "causalMask": torch.full((1, 1, length, width), MASKED).triu(start + 1),
            "position": torch.tensor([start]),
            "tokenCount": torch.tensor([stop - start]),
        }
        run(step.capture, values)
        rows.append(values["logits"][0, : stop - start])
    assert token_errors(np.concatenate(rows), reference_logits(model, tokens)).max() < 1e-3
