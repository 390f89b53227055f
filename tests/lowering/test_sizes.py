import math

import torch
from torch.export import Dim

from tests.support.compare import assert_converts, rand
from tests.support.tables import assert_all_convert

ARITHMETIC = {
    "integers": lambda n: (n * n - 3 * n) // 4 % 5,
    "ceiling": lambda n: math.ceil(n / 3),
    "floor": lambda n: math.floor(n * 1.25),
    # 0.7 * 90 is just under 63 in float64, and 63 in float32.
    "inexact_factor": lambda n: torch.sym_int(n * 0.7),
    "halves_round_to_even": lambda n: round(n / 2),
    "negative_truncates_to_zero": lambda n: torch.sym_int((5 - n) / 4),
    "root": lambda n: n**-0.5 + torch.sym_sqrt(n),
    "extremes": lambda n: torch.sym_max(torch.sym_min(n, 10), 3),
    "power_of_two": lambda n: 2 ** (n % 8),
    "choice": lambda n: torch.sym_ite(n > 4, n, -n),
}


def test_arithmetic_on_a_flexible_size_is_pythons():
    table = {name: lambda x, f=f: x[:1] * 0 + f(x.shape[0]) for name, f in ARITHMETIC.items()}
    assert_all_convert(
        table,
        rand(12),
        others=[(rand(length),) for length in (2, 3, 5, 7, 10, 90)],
        dynamic_shapes=({0: Dim("length", min=2, max=100)},),
    )


def test_a_derived_size_gives_its_root():
    half = Dim("half", min=2, max=8)
    assert_converts(
        lambda x: x[:, 1:].reshape(-1, 2, x.shape[1] // 2),
        rand(3, 9),
        others=[(rand(3, 5),), (rand(3, 17),)],
        dynamic_shapes=({1: 2 * half + 1},),
    )


def test_an_inputs_own_shape_is_not_put_together_again():
    flexible = {0: Dim("rows", max=4), 1: Dim("columns", max=4)}
    op_types = assert_converts(lambda x: torch.ones_like(x), rand(2, 3), dynamic_shapes=(flexible,))
    assert op_types == ["shape", "fill"]
