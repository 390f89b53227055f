"""Random programs of layers, guards, reductions, integers and state, for testing precision.

A program is source text, so that a failure prints something that can be pasted. It is converted on
a tame example, and then compared with PyTorch on inputs that the converter never saw.
"""

import copy
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

WIDTH, LONGEST, LARGEST_BATCH, VOCABULARY = 16, 4096, 4, 30000

# Each keeps the shape (batch, length, WIDTH). {h} and {g} are earlier values, and {n} a new name.
LAYERS = (
    ("nn.Linear(W, W)", "self.{n}({h})"),
    ("nn.Linear(W, W)", "F.gelu(self.{n}({h}))"),
    ("nn.Linear(W, W)", "{h} + self.{n}({h}).relu()"),
    ("nn.Linear(W, W, bias=False)", "self.{n}({h})"),
    ("nn.Linear(W, 2 * W)", "F.glu(self.{n}({h}))"),
    ("nn.Linear(W, W)", "self.{n}({h}) * {g}"),
    ("nn.Conv1d(W, W, 3, padding=1)", "self.{n}({h}.mT).mT"),
    ("nn.Conv1d(W, W, 1, bias=False)", "self.{n}({h}.mT).mT.square()"),
    ("nn.LayerNorm(W)", "self.{n}({h})"),
    ("nn.LayerNorm(W, eps=1e-12)", "self.{n}({h})"),
    ("nn.Embedding(V, W)", "{h} + self.{n}(ids)"),
    ("nn.Embedding(V, W)", "{h} * self.{n}((ids * mask.float()).long())"),
)
GUARDS = (
    "{h}.square().clamp(min=1e-10).log10()",
    "({h}.abs() + 1e-6).log()",
    "torch.logit({h}.sigmoid(), 1e-6)",
    "(1 - {h}.tanh().abs()).clamp(min=1e-4).log()",
    "{h} * torch.rsqrt({h}.square().mean(-1, keepdim=True) + 1e-12)",
    "F.normalize({h}, dim=-1)",
    "({h} - {h}.mean(-1, keepdim=True)) / ({h}.std(-1, keepdim=True) + 1e-7)",
    "{h} / ({g}.abs() + 1e-3)",
    "{h} / ({h}.abs().amax((1, 2), keepdim=True) + 1e-9)",
    "({h}.square() + {g}.square() + 1e-12).sqrt()",
    "({h}.masked_fill(mask[..., None] == 0, -1e9) / 0.07).softmax(1)",
    "({h}.softmax(-1) + 1e-9).log()",
    "{h}.clamp(max=20).exp()",
    "F.softplus({h})",
    "{h}.sigmoid() * 640",
    "{h} * 1e3",
    "{h} * 1e-4",
    "{h} * {g}",
    "{h} - {g}",
    "({h} * 30).sin()",
)
REDUCTIONS = (
    "{h} + {g}.sum(1, keepdim=True) / x.shape[1]",
    "{h} * {g}.square().sum(1, keepdim=True)",
    "{h} / ({h}.square().sum((1, 2), keepdim=True) + 1).sqrt()",
    "{h}.abs().cumsum(1)",
    "{h} - {h}.logsumexp(1, keepdim=True)",
    "{h} @ ({g}.mT @ {g}) / x.shape[1]",
    "{h} + ({g} * mask[..., None]).sum(1, True) / mask.float().sum(1)[:, None, None].clamp(1e-9)",
    "{h} + {g}.var(-1, keepdim=True)",
)
INTEGERS = (
    "{h} + (torch.arange(x.shape[1])[:, None] * torch.logspace(0, -3, W)).sin()",
    "{h} * (ids[..., None] / V)",
    "{h} + (ids.float() % 7)[..., None]",
    "{h} + (mask.cumsum(1)[..., None] * 0.37).cos()",
    "{h} * (ids.float() - ids.float().roll(1, 1)).clamp(-2, 2)[..., None]",
)
# A buffer's first value, the statement that changes it, and an expression that reads it.
STATES = (
    ("torch.zeros(W)", "self.{n} += {h}.abs().mean((0, 1))", "{h} + self.{n}"),
    ("torch.zeros(W)", "self.{n} += {h}.square().sum((0, 1))", "{h} / (self.{n} + 1).sqrt()"),
    ("torch.zeros(W)", "self.{n}.lerp_({h}.mean((0, 1)), 0.001)", "{h} - self.{n}"),
    ("torch.tensor(0.0)", "self.{n} += 4", "{h} + (self.{n} * 0.3166).sin()"),
    ("torch.tensor(0)", "self.{n} += 1", "{h} * self.{n}"),
    ("torch.zeros(W)", "old = self.{n} + 0; self.{n}.copy_({h}[0, 0])", "{h} - old"),
    ("torch.zeros(4, W)", "self.{n} = torch.cat([self.{n}[1:], {h}[0, :1]])", "{h} * self.{n}[0]"),
)
# How the last value is returned. The test splits `joined` again, and judges each piece alone.
ENDINGS = (
    "{h}",
    "{h}",
    "{h}, {g}.mean(1)",
    "Joined({h}.sigmoid(), ids[..., None].float())",
    "Joined({h}.sigmoid() * 640, {g}.softmax(-1))",
)


@dataclass
class Program:
    source: str
    module: nn.Module
    pieces: list[int] | None
    """The widths of the pieces of a joined result."""
    has_state: bool
    is_flexible: bool

    @property
    def dynamic_shapes(self):
        dims = {0: Dim("batch", max=LARGEST_BATCH), 1: Dim("length", max=LONGEST)}
        return (dims, dims, dims) if self.is_flexible else None

    def fresh(self, dtype=torch.float32):
        return copy.deepcopy(self.module).to(dtype)

    def split(self, result):
        if self.pieces:
            return list(result.split(self.pieces, -1))
        return list(result) if isinstance(result, tuple) else [result]


def numeric_program(seed):
    draw = random.Random(seed)
    setup, body, values, has_state = [], [], ["x"], draw.random() < 0.25
    kinds = draw.choices((LAYERS, GUARDS, REDUCTIONS, INTEGERS), (9, 6, 2, 2), k=draw.randint(2, 7))
    if has_state:
        kinds.insert(draw.randint(0, len(kinds)), STATES)
    for number, kind in enumerate(kinds):
        names = {"h": values[-1], "g": draw.choice(values), "n": f"m{number}"}
        form = draw.choice(kind)
        if kind is LAYERS:
            setup.append(f"self.m{number} = {form[0]}")
        elif kind is STATES:
            setup.append(f"self.register_buffer('m{number}', {form[0]})")
            body.append(form[1].format(**names))
        values.append(f"v{number}")
        body.append(f"v{number} = {(form if isinstance(form, str) else form[-1]).format(**names)}")
    ending = draw.choice(ENDINGS)
    body.append(f"return {ending.format(h=values[-1], g=draw.choice(values))}")
    source = "\n".join(
        [
            "class Model(nn.Module):\n    def __init__(self):\n        super().__init__()",
            *(f"        {line}" for line in setup),
            "    def forward(self, x, ids, mask):",
            *(f"        {line}" for line in body),
        ]
    )
    scope = {"torch": torch, "nn": nn, "F": F, "W": WIDTH, "V": VOCABULARY}
    scope["Joined"] = lambda *pieces: torch.cat(pieces, -1)
    exec(source, scope)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = scope["Model"]().eval().requires_grad_(False)
    pieces = [WIDTH, 1 if "ids" in ending else WIDTH] if "Joined" in ending else None
    return Program(source, module, pieces, has_state, not has_state and draw.random() < 0.4)


def inputs(generator, batch=2, length=6, scale=1.0, vocabulary=VOCABULARY, kept=0.8):
    x = torch.randn(batch, length, WIDTH, generator=generator) * scale
    ids = torch.randint(vocabulary, (batch, length), generator=generator)
    return x, ids, (torch.rand(batch, length, generator=generator) < kept).long()


def tame_example(generator):
    return inputs(generator, scale=0.5, vocabulary=200, kept=1)


def unseen_inputs(program, generator):
    """By name. Each is tried from a fresh state."""
    calls = {
        "ordinary": inputs(generator, scale=0.5),
        "zeros": inputs(generator, scale=0),
        "10,000 times quieter": inputs(generator, scale=0.5e-4),
        "4 times larger": inputs(generator, scale=2),
        "all padding": inputs(generator, scale=0.5, kept=0),
    }
    if program.is_flexible:
        for batch, length in ((1, 1), (LARGEST_BATCH, 1), (LARGEST_BATCH, LONGEST)):
            calls[f"batch {batch}, length {length}"] = inputs(generator, batch, length, 0.5)
    return calls
