import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from tests.support.compare import Fn, rand


@torch.library.custom_op("pippin_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


@triple.register_fake
def _(x):
    return torch.empty_like(x)


@pippin.lowers(triple)
def _(b, x):
    return x * 2


class Triple(nn.Module):
    def forward(self, x):
        return triple(x)


class WrongWhenExported(nn.Module):
    def forward(self, x):
        return x + 1 if torch.compiler.is_exporting() else x - 1


@pytest.mark.parametrize("precision", ["auto", "float16", "float32"])
@pytest.mark.parametrize("faulty", [Triple, WrongWhenExported])
def test_mismatch_names_the_first_module_that_differs_and_keeps_the_old_package(
    path, faulty, precision
):
    pippin.convert(nn.Linear(8, 8).eval(), (rand(2, 8),), path=path)
    before = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    inner = nn.Sequential(nn.Tanh(), faulty(), nn.Linear(8, 8))
    model = nn.Sequential(nn.Linear(8, 8), inner).eval()

    with pytest.raises(pippin.Mismatch, match=r"first part in 1\.1\."):
        pippin.convert(model, (rand(2, 8),), path=path, precision=precision)

    assert {file: file.read_bytes() for file in path.rglob("*") if file.is_file()} == before
    assert list(path.parent.iterdir()) == [path]


def test_a_fault_that_the_example_hides_is_found_on_other_inputs(path):
    with pytest.raises(pippin.Mismatch, match="sample"):
        pippin.convert(Triple().eval(), (torch.zeros(4),), path=path)


@pytest.mark.parametrize("faulty_length", [1, 9])
def test_both_ends_of_a_range_are_tried(path, faulty_length):
    def function(x):
        is_faulty = not torch.compiler.is_exporting() and len(x) == faulty_length
        return x * (3 if is_faulty else 2)

    shapes = ({0: Dim("n", min=1, max=9)},)
    with pytest.raises(pippin.Mismatch, match=rf"x \[{faulty_length}\]"):
        pippin.convert(Fn(function).eval(), (rand(4),), path=path, dynamic_shapes=shapes)


def test_masked_entries_do_not_hide_an_error_in_the_rest(path):
    def function(x):
        return triple(x).masked_fill(torch.arange(8) > 5, -1e9)

    with pytest.raises(pippin.Mismatch):
        pippin.convert(Fn(function).eval(), (rand(8),), path=path)


class Decide(nn.Module):
    def __init__(self, decide):
        super().__init__()
        self.linear, self.decide = nn.Linear(32, 64), decide

    def forward(self, x):
        return self.decide(self.linear(x))


@pytest.mark.parametrize(
    "decide",
    [lambda y: y > 0.1, lambda y: y.argmax(-1), lambda y: (y * 2).floor(), lambda y: y * (y < 0.3)],
)
def test_near_ties_neither_fail_nor_force_float32(path, decide):
    report = pippin.convert(Decide(decide).eval(), (rand(4096, 32),), path=path)

    assert sum(found.near_ties for found in report.verification.differences) > 0
    assert report.kept_in_float32 == []


def test_the_module_and_its_arguments_are_left_as_they_were(path):
    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(4))
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            before = self.last + 0
            self.last.copy_(x)
            return before + x

    model, x = Remembers().eval(), rand(4)
    buffer, given = model.last, x.clone()
    pippin.convert(model, (x,), path=path)

    assert model.calls == 0
    assert model.last is buffer
    assert not buffer.any()
    assert torch.equal(x, given)


def test_a_ranking_excuses_no_error_in_its_values(path):
    def function(x):
        largest = (x * 1.1).amax(-1) if torch.compiler.is_exporting() else (x * 1.1).max(-1).values
        offset = torch.arange(100) == 0 if torch.compiler.is_exporting() else 0
        return (largest * 100).sin() + offset / 2

    with pytest.raises(pippin.Mismatch):
        pippin.convert(Fn(function).eval(), (rand(100, 4),), path=path)


@pytest.mark.parametrize("edges", [torch.linspace(-1, 1, 20), torch.arange(-10, 10) * 3])
def test_a_sequence_that_is_searched_stays_sorted(path, edges):
    values = (rand(50) * 9).to(edges.dtype)
    shapes = ({0: Dim("edges", max=40)}, None)
    model = Fn(lambda edges, x: torch.searchsorted(edges, x)).eval()
    report = pippin.convert(model, (edges, values), path=path, dynamic_shapes=shapes)
    assert report.verification.matches


def test_a_mask_of_ones_is_also_tried_with_padding(path):
    def function(x, mask):
        return x + 0 * mask if torch.compiler.is_exporting() else x * mask

    with pytest.raises(pippin.Mismatch):
        mask = torch.ones(1, 8, dtype=torch.int64)
        pippin.convert(Fn(function).eval(), (rand(1, 8), mask), path=path)


def test_an_output_of_nothing_but_nan_is_reported_as_not_tried(path):
    report = pippin.convert(Fn(torch.log).eval(), (-1 - rand(4).abs(),), path=path)
    assert "not tried: output on the example, where PyTorch gives only NaN" in str(report)
