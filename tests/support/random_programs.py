"""Random straight-line programs of views, in-place writes, indexing, reductions and casts.

A program is source text, so that a failure prints something that can be pasted. Each line is run on
every call's inputs as it is drawn, and is kept only if eager PyTorch gives it a defined result.
"""

import random
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.export import Dim

DTYPES = ("float32", "float32", "float64", "int64", "int32", "uint8", "int8", "bool")
BATCHES = (3, 1, 2, 5)
# Small whole numbers and halves are exact in every dtype here, so that no comparison can flip.
LARGEST = 1000
MOST_ENTRIES = 2000

# {x} and {y} are tensors, {d} and {e} axes of x, {i} an index into {d}, {k} a small number.
VIEWS = (
    "{x}[{slices}]",
    "{x}[{slices}]",
    "{x}[{slices}]",
    "{x}.transpose({d}, {e})",
    "{x}.permute({order})",
    "{x}.select({d}, {k} % 2 - 1)",
    "{x}.unsqueeze({d})",
    "{x}[None, ..., None]",
    "{x}.narrow({d}, 0, 1).squeeze({d})",
    "{x}.unflatten({d}, (2, -1))",
    "{x}.diagonal({k} - 2, {d}, {e})",
    "{x}.chunk(2, {d})[-1]",
    "{x}.unfold({d}, 2, {k})",
    "{x}.unsqueeze({d}).expand_as(torch.stack([{x}, {x}], {d}))",
)
COPIES = (
    "{x}.flatten({d}).clone()",
    "{x}.reshape(-1, 2).clone()",
    "{x}.flip({d})",
    "{x}.roll({k} - 3, {d})",
    "{x}.repeat_interleave(2, {d})",
    "{x}.tile(2, 1)",
    "{x}.tril({k} - 2)",
    "torch.cat([{x}, {y}], {d})",
    "torch.stack([{x}, {y}], {d})",
    "F.pad({x}, (1, {k} - 2))",
    "{x}.to(torch.{dtype}, copy=True)",
    "{x} + {y}",
    "{x} * {y}",
    "{x} - {k}",
    "{x} / 2",
    "{x} // 2",
    "{x} % {k}",
    "{x} > {y}",
    "{x} == {k}",
    "{x} + {x}.shape[{d}]",
    "torch.maximum({x}, {y})",
    "torch.where({x} > 0, {y}, {k})",
    "{x}.clamp(max={k})",
    "{x}.sum({d})",
    "{x}.sum(({d}, {e}), keepdim=True)",
    "{x}.amax({d}, keepdim=True)",
    "{x}.min({d}).values",
    "{x}.any({d})",
    "{x}.cumsum({d})",
    "{x}.argsort(dim={d}, stable=True)",
    "{x}.topk(1, {d}).values",
)
READS = (
    "{x}[{before}{i}]",
    "{x}[{before}{i}[:, None], {j}]",
    "{x}[{before}{i}, :, -1]",
    "{x}[{before}[0, -1]]",
    "{x}.index_select({d}, {i} % {x}.shape[{d}])",
    "{x}.gather({d}, {places})",
    "{x}.scatter_add({d}, {places}, {x})",
    "{x}.scatter_reduce({d}, {places}, {x}, 'amax', include_self=False)",
    "{x}.masked_scatter({x} > 0, {x}.flip({d}))",
    "{x}[{x} > 0].sum()",
)
WRITES = (
    "{x}[{slices}] = {k}",
    "{x}[{slices}] = {y}.clone()",
    "{x}[{slices}] += {y}.clone()",
    "{x}[{slices}].mul_({k})",
    "{x}.add_({k})",
    "{x}.neg_()",
    "{x}.zero_()",
    "{x}.copy_({y}.clone())",
    "{x}.clamp_(min={k})",
    "{x}.masked_fill_({y} > 0, {k})",
    "{x}[{x} > {k}] = 0",
    "{x}[{x} > 0] += 1",
    "{x}[{before}{x}.movedim({d}, 0).reshape({x}.shape[{d}], -1)[:, 0] > 0] = {k}",
    "{x}[{before}{i}] = {k}",
    "{x}[{before}{i}[:1]] = {y}.clone()",
    "{x}[{before}{i}, {j}] += 1",
    "{x}.index_put_(({i} * 0,), {x}[:1].clone(), accumulate=True)",
    "{x}.index_fill_({d}, {i}, {k})",
    "{x}.scatter_({d}, {places}, {k})",
    "{x}.triu_({k} - 2)",
)


@dataclass
class Program:
    lines: list[str]
    results: list[str]
    calls: list[tuple]
    dynamic_shapes: tuple | None

    @property
    def source(self):
        body = [*self.lines, f"return {', '.join(self.results)},"]
        return "def forward(a, b, picks):\n" + "".join(f"    {line}\n" for line in body)

    def function(self):
        namespace = {"torch": torch, "F": F}
        exec(self.source, namespace)
        return namespace["forward"]


def random_program(seed, length=10):
    """Odd seeds have a flexible first axis."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    is_flexible = seed % 2 == 1
    shape = [draw.choice((1, 2, 3, 4)) for _ in range(draw.randint(1, 4))]
    other_dtype = getattr(torch, draw.choice(DTYPES))

    def inputs(batch):
        a, b = (torch.randint(-6, 7, (batch, *shape), generator=generator) for _ in range(2))
        return a / 2, b.to(other_dtype), torch.randint(-9, 10, (3,), generator=generator)

    calls = [inputs(batch) for batch in (BATCHES if is_flexible else BATCHES[:1] * 2)]
    lines, names = ["v0 = a.clone()", "v1 = b.clone()"], ["v0", "v1"]
    states = _run(lines, calls)
    while len(lines) < length + 2:
        name = f"v{len(names)}"
        template = draw.choice(draw.choice((VIEWS, COPIES, COPIES, READS, WRITES, WRITES)))
        x = draw.choice(names[-3:] if draw.random() < 0.6 else names)
        text = template.format(**_blanks(draw, x, draw.choice(names), states[0][x].ndim))
        is_write = template in WRITES
        if is_write and any(_overlaps_itself(state[x]) for state in states):
            continue
        line = text if is_write else f"{name} = {text}"
        if found := _run([*lines, line], calls):
            lines, states = [*lines, line], found
            names += [] if is_write else [name]

    results = [f"{name}.flatten()" if states[0][name].ndim > 5 else name for name in names]
    batch = {0: Dim("batch", min=min(BATCHES), max=max(BATCHES))}
    return Program(lines, results, calls, (batch, batch, None) if is_flexible else None)


def _blanks(draw, x, y, rank):
    axes = range(max(rank, 1))
    d = draw.choice(axes)
    slices = (":", ":", ":", "1:", ":-1", "::2", "1::2", ":2", "-2:", "1:3", "0", "-1", "None")
    return {
        "x": x,
        "y": draw.choice((y, x, f"{y}.flatten()[0]")),
        "d": d - draw.choice((0, rank)),
        "e": draw.choice(axes),
        "k": draw.randint(1, 3),
        "dtype": draw.choice(DTYPES),
        "order": draw.sample(range(rank), rank),
        "slices": ", ".join(draw.choice(slices) for _ in range(draw.choice(axes) + 1)),
        "before": ":, " * d,
        "i": f"(picks % (2 * {x}.shape[{d}]) - {x}.shape[{d}])",
        "j": "(picks % 2 - 1)",
        "places": f"{x}.long() % {x}.shape[{d}]",
    }


def _overlaps_itself(x):
    addresses = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return addresses.unique().numel() < x.numel()


def _run(lines, calls):
    """The variables after each call, or None if the lines are not a program worth keeping."""
    states = []
    for a, b, picks in calls:
        state = {"a": a, "b": b, "picks": picks}
        try:
            with warnings.catch_warnings(action="error"):
                exec("\n".join(lines), {"torch": torch, "F": F}, state)
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError, Warning):
            return None
        if any(
            x.numel() > MOST_ENTRIES or (x.double().abs() > LARGEST).any() for x in state.values()
        ):
            return None
        states.append(state)
    return states if all(x.numel() for x in states[0].values()) else None
