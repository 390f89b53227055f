"""A test of flexible sizes is proved over their ranges, or refused with a cure that works."""

import contextlib
import itertools
import math
import random
import re
import types
from pathlib import Path
from typing import get_args

import pytest
import sympy
import torch
from torch.export import Dim

import pippin
from pippin.capture.api import capture
from pippin.capture.sizes.dims import between
from pippin.capture.sizes.prover import counterexample
from pippin.capture.trace.internals import FloorDiv, Max, Min, PythonMod
from pippin.errors import RefusalCode
from tests.support.compare import assert_converts, rand


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


def branching(test):
    return lambda x: x * 2 if test(*x.shape) else x + 0


def dims(**ranges):
    return [Dim(name, min=least, max=most) for name, (least, most) in ranges.items()]


def cured(declared, refusal):
    """The Dims that a refusal asks for."""
    named = {dim.__name__: dim for dim in declared}
    for text, name in re.findall(r'((?:\d+ \* )?Dim\("(\w+)"[^)]*\))', refusal.cure):
        named[name] = eval(text)
    return list((named | dict.fromkeys(re.findall(r"no Dim for (\w+)", refusal.cure))).values())


@pytest.mark.parametrize(
    ("test", "example", "declared"),
    [
        (lambda h, w: (h // 16) * (w // 16) == 196, (64, 48), dims(h=(32, 512), w=(32, 512))),
        (lambda h, w: h * w == 224 * 224, (64, 48), dims(h=(1, 512), w=(1, 512))),
        (lambda h, w: h * w == 3001 * 4001, (64, 48), dims(h=(2, 4096), w=(2, 4096))),
        (lambda n: n * 7 % 100_003 == 12_345, (4,), dims(n=(2, 100_000))),
        (lambda n: n % 8 != 0, (16,), dims(n=(8, 64))),
        (lambda h, w: h % 16 or w % 4, (32, 8), dims(h=(2, 128), w=(2, 128))),
        (lambda h, w: max(h, w, 9) == 77, (4, 5), dims(h=(2, 90), w=(2, 90))),
        (lambda h, w: 1.33 < w / h < 1.34, (100, 100), dims(h=(100, 400), w=(100, 400))),
        (lambda n: math.sqrt(n) == 150, (4,), dims(n=(2, 30_000))),
        (
            lambda b, h, w: b == 1 and h > 32 and w > 32,
            (2, 40, 48),
            dims(b=(1, 8), h=(16, 128), w=(16, 128)),
        ),
        (lambda b, n: b == 1 and n == 37, (2, 4), dims(b=(1, 8), n=(2, 64))),
    ],
)
def test_a_branch_is_found_wherever_it_lies(test, example, declared):
    model, x = branching(test), rand(*example)
    refusal, *_ = pippin.explain(model, x, dynamic_shapes=(declared,))
    assert refusal.code == "flexible-size"
    assert not pippin.explain(model, x, dynamic_shapes=(cured(declared, refusal),))


def after_an_op_that_tests_for_one(x):
    y = x.t().reshape(-1).view(2, -1).t().contiguous()
    return -y if x.shape[0] == 1 else y


def where_ops_take_no_size_for_one(x):
    """The broadcast is traced only if `x` has at least two rows."""
    return -x if x.shape[0] == 1 else x[1:2] * x


@pytest.mark.parametrize(
    "model",
    [
        after_an_op_that_tests_for_one,
        where_ops_take_no_size_for_one,
        lambda x: x.clamp(max=10) if x.shape[0] == 1 else x + 0,
        lambda x: x[0] if x.shape[0] == 1 else x + 0,
        lambda x: (x + 0, "long" if x.shape[0] > 5 else "short"),
        lambda x: torch.cond(x.sum() > 0, lambda x: -x if x.shape[0] == 1 else x + 0, abs, (x,)),
    ],
)
def test_branches_that_pytorch_keeps_no_guard_for(model):
    refusal, *_ = pippin.explain(model, rand(4, 2), dynamic_shapes=({0: Dim("n", max=8)},))
    assert "does something else" in refusal.reason


def falls_back(attempt):
    def model(x):
        try:
            return attempt(x)
        except (IndexError, RuntimeError):
            return -x

    return model


def suppresses(attempt):
    def model(x):
        with contextlib.suppress(RuntimeError):
            return attempt(x)
        return -x

    return model


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (falls_back(lambda x: x.view(-1, 4).flatten()), 8),
        (falls_back(lambda x: x.view(-1, 4).flatten()), 7),
        (suppresses(lambda x: x.view(-1, 4).flatten()), 7),
        (falls_back(lambda x: x + x[1]), 4),
    ],
)
def test_a_branch_by_catching_what_an_op_raises_for_some_sizes(model, size):
    refusal, *_ = pippin.explain(model, rand(size), dynamic_shapes=(dims(n=(1, 16)),))
    assert "does something else" in refusal.reason


def test_a_convolution_is_traced_once_whichever_kernel_its_sizes_would_choose():
    calls = types.ModuleType("calls")  # Tracing puts back what a model changes in other objects.
    calls.count, layer = 0, torch.nn.Conv2d(3, 3, 1)

    def model(x):
        calls.count += 1
        return layer(x)

    flexible = [*dims(b=(1, 64)), None, *dims(h=(8, 512), w=(8, 512))]
    capture(model, (rand(2, 3, 8, 8),), None, (flexible,))
    assert calls.count == 1


def test_each_code_of_a_refusal_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "converting.md").read_text()
    assert [code for code in get_args(RefusalCode) if f"| `{code}` |" not in page] == []


def test_listed_sizes_cure_a_branch_on_a_size_of_one():
    options = {"dynamic_shapes": (dims(n=(1, 8)),), "sizes": {"n": [1, 4]}}
    assert_converts(branching(lambda n: n == 1), rand(4), others=[(rand(1),)], **options)


def test_automatic_sizes_are_not_tied_by_a_branch():
    def model(x, y):
        return x.sum() if x.shape == y.shape else y.sum()

    flexible = ([Dim.DYNAMIC(max=8)],) * 2
    (refusal,) = pippin.explain(model, (rand(3), rand(3)), dynamic_shapes=flexible)
    assert "Give x_0 and y_0 one Dim" in refusal.cure


def test_a_branch_beyond_a_failure_is_still_found():
    def model(x):
        h, w = x.shape
        if h <= w:
            return x + 0
        if h < 30:
            raise ValueError
        return x * 2

    (refusal,) = pippin.explain(model, rand(3, 4), dynamic_shapes=(dims(h=(2, 40), w=(2, 40)),))
    assert "does something else for h=30" in refusal.reason


def test_a_side_that_only_tracing_fails_on_is_refused():
    def model(x):
        return x + 0 if x.shape[0] <= x.shape[1] or x.sum() > 0 else -x

    assert pippin.explain(model, rand(3, 4), dynamic_shapes=(dims(h=(2, 9), w=(2, 9)),))


def test_sizes_that_the_model_rejects_together_give_nan(path):
    def model(x):
        if x.numel() > 20:
            raise ValueError
        return x + 1

    pippin.convert(model, rand(3, 4), path=path, dynamic_shapes=(dims(h=(2, 9), w=(2, 9)),))
    assert pippin.load(path)(torch.zeros(2, 9)).eq(1).all()
    assert pippin.load(path)(torch.zeros(3, 7)).isnan().all()


def test_sizes_that_the_model_rejects_raise_in_a_partitioned_package(path):
    def model(x):
        if x.shape[0] > x.shape[1] or x.shape[0] == 1:
            raise ValueError
        return torch.special.bessel_j0(x + 1) * 2

    flexible = (dims(h=(1, 9), w=(2, 9)),)
    pippin.convert(model, rand(3, 4), path=path, dynamic_shapes=flexible, fallback=True)
    torch.testing.assert_close(pippin.load(path)(x := rand(2, 9)), model(x), rtol=0.02, atol=0.02)
    with pytest.raises(pippin.PippinError, match="assertion"):
        pippin.load(path)(rand(5, 4))


def test_what_cannot_be_proved_is_refused():
    never = branching(lambda a, b, c: (a * a + b * b + 4 * c) % 4 == 3)
    small, large = (dims(**dict.fromkeys("abc", (2, most))) for most in (100, 2000))
    assert not pippin.explain(never, rand(2, 3, 4), dynamic_shapes=(small,))
    (refusal,) = pippin.explain(never, rand(2, 3, 4), dynamic_shapes=(large,))
    assert "too large to prove" in refusal.reason


def random_term(draw, depth):
    if not depth:
        return draw.choice("hw")
    left, right = random_term(draw, depth - 1), random_term(draw, draw.randrange(depth))
    number = draw.randint(2, 9)
    forms = ["({0} + {1})", "({0} - {1})", "({0} * {1})", "({0} * {2})", "({0} - {2})"]
    forms += ["({0} // {2})", "({0} % {2})", "({0} // h)", "({0} % w)"]
    return draw.choice([*forms, "min({0}, {1})", "max({0}, {2})"]).format(left, right, number)


def random_comparison(draw, points):
    """It compares a term with a value that the term takes, or nearly."""
    term = random_term(draw, draw.randint(0, 3))
    value = eval(term, dict(zip("hw", draw.choice(points), strict=True))) + draw.choice([0, 0, 1])
    return term, draw.choice(["==", "==", "!=", "<", ">="]), value


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 1500), marks=pytest.mark.sweep)], ids=str
)
def test_random_branches_against_brute_force(seeds):
    refused_needlessly = []
    for seed in seeds:
        draw = random.Random(seed)
        ranges = {name: (draw.choice([1, 1, 2, 7]), draw.randint(9, 60)) for name in "hw"}
        points = list(itertools.product(*(range(a, b + 1) for a, b in ranges.values())))
        parts = ["{} {} {}".format(*random_comparison(draw, points)) for _ in range(3)]
        text = draw.choice([" and ", " or "]).join(parts[: draw.randint(1, 3)])
        test = eval(f"lambda h, w: {text}")
        example = draw.choice([point for point in points if min(point) > 1])
        is_constant = all(test(*point) == test(*example) for point in points)
        try:
            capture(branching(test), (rand(*example),), None, (dims(**ranges),))
        except pippin.Refused:
            refused_needlessly += [text] * is_constant
        else:
            assert is_constant, (seed, text)
    # A test for equality that holds of the example fixes the size, even if nothing follows from it.
    assert len(refused_needlessly) <= len(seeds) // 50, refused_needlessly


def test_the_prover_against_brute_force():
    """The ranges are too large for one table, so that boxes are bounded and halved."""
    h, w = sympy.symbols("h w", integer=True, positive=True)
    grid = dict(zip("hw", torch.meshgrid([torch.arange(1, 1025)] * 2, indexing="ij"), strict=True))
    relations = {"==": sympy.Eq, "!=": sympy.Ne, "<": sympy.Lt, ">=": sympy.Ge}

    class Term:
        def __init__(self, value):
            self.value = getattr(value, "value", value)

    for name, op in {"add": sympy.Add, "mul": sympy.Mul, "sub": lambda x, y: x - y}.items():
        setattr(Term, f"__{name}__", lambda x, y, op=op: Term(op(x.value, Term(y).value)))
    for name, op in {"floordiv": FloorDiv, "mod": PythonMod, "min": Min, "max": Max}.items():
        setattr(Term, f"__{name}__", lambda x, y, op=op: Term(op(x.value, Term(y).value)))
    symbolic = {"h": Term(h), "w": Term(w), "min": Term.__min__, "max": Term.__max__}
    numeric = grid | {"min": torch.minimum, "max": torch.clamp_min}

    for seed in range(100):
        draw = random.Random(seed)
        term, relation, value = random_comparison(draw, [(1, 1024), (1024, 1), (777, 901)])
        truth = eval(f"{term} {relation} {value}", dict(numeric))
        condition = relations[relation](eval(term, dict(symbolic)).value, value)
        found = counterexample(condition, dict.fromkeys((h, w), between(1, 1024)))
        is_right = (
            truth.all() if found is None else not truth[found.get(h, 1) - 1, found.get(w, 1) - 1]
        )
        assert is_right, (term, relation, value)
