"""A package that is verified on a tame example is right on inputs that the converter never saw."""

import pytest
import torch

import pippin
from tests.support.numeric_programs import inputs, numeric_program, tame_example, unseen_inputs

TOLERANCE = 0.05
STEPS = 2250


def errors(got, expected):
    """Of each element, over its own size plus the root mean square of all."""
    got, expected = got.double(), expected.double()
    scale = expected.nan_to_num(0, 0, 0).square().mean().sqrt().clamp(min=1e-7)
    found = ((got - expected).abs() / (expected.abs() + scale)).nan_to_num(torch.inf)
    return found.where((got != expected) & expected.isfinite(), 0)


def wrong_elements(program, got, expected, exact):
    """A description of them, or None. Where float32 is far from float64, there is no answer."""
    for mine, single, double in zip(*map(program.split, (got, expected, exact)), strict=True):
        if not single.isfinite().all() or errors(single, double).max() > TOLERANCE / 50:
            continue
        found = errors(mine, single)
        are_ids = single.shape[-1] == 1 and program.pieces
        if found.max() > (0 if are_ids else TOLERANCE):
            at = found.argmax()
            return f"{mine.flatten()[at]:.6g} should be {single.flatten()[at]:.6g}"
    return None


def outcome(seed, path):
    """ "right", "refused", or what was silently wrong."""
    program, generator = numeric_program(seed), torch.Generator().manual_seed(seed)
    example = tame_example(generator)
    try:
        pippin.convert(program.fresh(), example, dynamic_shapes=program.dynamic_shapes, path=path)
    except (pippin.Refused, pippin.Mismatch):
        return "refused"
    package = pippin.load(path)
    runs = {name: [call] for name, call in unseen_inputs(program, generator).items()}
    if program.has_state:
        runs = {name: calls * 3 for name, calls in runs.items()}
        runs["a long run"] = [inputs(generator, scale=0.5) for _ in range(STEPS)]
    for name, calls in runs.items():
        single, double = program.fresh(), program.fresh(torch.float64)
        package.reset_state()
        for step, (x, *others) in enumerate(calls, 1):
            results = package(x, *others), single(x, *others), double(x.double(), *others)
            if (step < 4 or step % 250 == 0) and (wrong := wrong_elements(program, *results)):
                return f"seed {seed}, {name}, call {step}: {wrong}\n{program.source}"
    return "right"


@pytest.mark.parametrize(
    "seeds",
    [
        range(24),
        # Steep ops, counters, tiny outputs, large ids at a corner, and logarithms near one.
        (129, 190, 518, 781, 878, 1059, 1411),
        *(pytest.param(range(n, n + 100), marks=pytest.mark.sweep) for n in range(100, 2100, 100)),
    ],
    ids=str,
)
def test_no_random_program_is_silently_wrong(seeds, path):
    outcomes = [outcome(seed, path) for seed in seeds]
    assert [each for each in outcomes if each not in ("right", "refused")] == []
    assert outcomes.count("right") >= 0.9 * len(seeds)
