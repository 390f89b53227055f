import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from tests.support.compare import Fn, assert_same, rand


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


def test_a_comparison_of_nothing_is_no_pass(path):
    x = torch.rand(4)
    pippin.convert(nn.Tanh().eval(), (x,), path=path)
    with pytest.raises(pippin.Mismatch, match="Nothing could be compared"):
        pippin.verify(path, Fn(lambda input: (input - 5).log()).eval(), (x,))

    detector = Fn(lambda scores: scores[scores > 100]).eval()
    with pytest.raises(pippin.Mismatch, match=r"Nothing could be compared.*samples"):
        pippin.convert(detector, (x,), path=path)
    assert pippin.convert(detector, (x,), path=path, samples=[x * 1000]).verification.matches


class Head(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.box, self.score, self.join = nn.Conv1d(16, 4, 1), nn.Conv1d(16, 8, 1), join

    def forward(self, x):
        return self.join(self.box(x).sigmoid(), self.score(x).sigmoid())


JOINS = {
    "concatenated": lambda boxes, scores: torch.cat([boxes * 640, scores], 1),
    "transposed": lambda boxes, scores: torch.cat([boxes * 640, scores], 1).mT,
    "scaled by channel": lambda boxes, scores: (
        torch.cat([boxes, scores], 1) * torch.tensor([640.0] * 4 + [1] * 8)[:, None]
    ),
    "one detection": lambda boxes, scores: torch.cat([boxes[0, :, 0] * 640, scores[0, :, 0]]),
}


@pytest.mark.parametrize("join", JOINS)
def test_scores_beside_boxes_have_their_own_scale(path, join):
    model, x = Head(JOINS[join]).eval().requires_grad_(False), rand(1, 16, 100)
    pippin.convert(model, (x,), path=path)
    assert pippin.verify(path, model, (x,)).matches
    model.score.weight.neg_()
    with pytest.raises(pippin.Mismatch):
        pippin.verify(path, model, (x,))


def test_a_class_that_travels_as_a_float_must_be_exact(path):
    def detect(offset):
        return Fn(lambda x: torch.stack([x.amax(1), x.argmax(1) + offset], 1)).eval()

    x = rand(3, 900)
    pippin.convert(detect(1000.0), (x,), path=path)
    with pytest.raises(pippin.Mismatch):
        pippin.verify(path, detect(1001.0), (x,))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.topk(3).indices,
        lambda x: x.median(-1).indices,
        lambda x: x.kthvalue(2).indices,
        lambda x: x.gather(1, x.abs().argsort(-1)),
        lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-12),
    ],
)
def test_ties_in_made_up_inputs_are_no_mismatch(path, function):
    shapes = ({0: Dim("rows", max=64)},)
    x = torch.randn(2, 23)
    report = pippin.convert(Fn(function).eval(), (x,), path=path, dynamic_shapes=shapes)
    assert "zeros" in report.verification.inputs


def test_all_sizes_are_tried_at_their_largest_together(path):
    def function(x):
        return x * (3 if not torch.compiler.is_exporting() and x.shape == (90, 70) else 2)

    shapes = ({0: Dim("h", max=90), 1: Dim("w", max=70)},)
    with pytest.raises(pippin.Mismatch, match=r"x \[90, 70\]"):
        pippin.convert(Fn(function).eval(), (rand(4, 5),), path=path, dynamic_shapes=shapes)


def test_samples_show_what_the_example_does_not(path, tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).eval(), rand(2, 8)
    np.save(file := tmp_path / "loud.npy", (x * 1e6).numpy())
    for samples in ([x * 1e6], x * 1e6, [(x * 1e6,)], [{"input": x * 1e6}], [file]):
        report = pippin.convert(model, (x,), path=path, samples=samples)
        assert "the samples" in str(report)
        assert_same(pippin.load(path)(x * 1e6), model(x * 1e6), 1e-2)
    with pytest.raises(pippin.PippinError, match=r"Sample 2 does not fit.*shape"):
        pippin.convert(model, (x,), path=path, samples=[x, rand(3, 8)])


def test_the_tolerance_is_the_users(path):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).eval(), rand(4, 64)
    assert "(limit 0.01)" in str(pippin.convert(model, (x,), path=path))
    assert "(limit 1e-05)" in str(pippin.convert(model, (x,), path=path, tolerance=1e-5))
    assert_same(pippin.load(path)(x), model(x), 1e-5)
    for options in (
        {"precision": "float16", "tolerance": 1e-5},
        {"compress": "int4", "tolerance": 0.01},
    ):
        with pytest.raises(pippin.Mismatch, match="the limit is"):
            pippin.convert(model, (x,), path=path, **options)
    assert pippin.convert(model, (x,), path=path, compress="int4", tolerance=0.3).compression
    for wrong in (0, -1, "1%", float("nan")):
        with pytest.raises(pippin.PippinError, match="tolerance must be"):
            pippin.convert(model, (x,), path=path, tolerance=wrong)


@pytest.mark.parametrize(
    "probabilities",
    [
        lambda x: (x.softmax(-1) + (2 * x).softmax(-1)) / 2,
        lambda x: x.log_softmax(-1).exp(),
        lambda x: x.square() / x.square().sum(-1, keepdim=True),
        lambda x: x.sigmoid() * (x / 2).sigmoid(),
    ],
)
def test_probabilities_get_no_second_softmax(path, probabilities):
    x = torch.tensor([[0.5, 6.0, 1.0]])
    pippin.convert(Fn(probabilities).eval(), (x,), path=path, labels={0: "a", 1: "b", 2: "c"})
    found = pippin.load(path).predict({"x": x})["classLabel_probs"]
    assert list(found) == ["a", "b", "c"]
    assert list(found.values()) == pytest.approx(probabilities(x)[0].tolist(), abs=1e-3)


def test_the_op_whose_nan_reaches_an_output_is_named(path):
    def function(x):
        hidden = torch.where(x > 0, x, -torch.inf).softmax(-1)
        return hidden + (x * x).tanh() + (x - 5).sqrt()

    pippin.convert(Fn(function).eval(), (rand(4) + 9,), path=path, precision="float32")
    package = pippin.load(path, backend="portable")
    assert package.first_non_finite({"x": [1e30, -1, 6, 7]}).operation.type == "sqrt"
    assert package.first_non_finite({"x": [5, 6, 7, 8]}) is None


class Magnifies(nn.Module):
    """A large model in which one row of fifty depends steeply on a layer's result."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 64))
        self.register_buffer("gain", torch.ones(50, 1).index_fill(0, torch.tensor(7), 600))

    def forward(self, x):
        return (self.layers(x) * self.gain).sin()


def test_a_large_models_sensitive_elements_are_named_and_excuse_no_others(path):
    model, x = Magnifies().eval().requires_grad_(False), rand(50, 1024)
    report = pippin.convert(model, (x,), path=path)
    assert "that rounding moves most, in PyTorch too" in str(report)
    assert report.float32_share < 0.01
    model.gain[20] = -1
    with pytest.raises(pippin.Mismatch):
        pippin.verify(path, model, (x,))

    assert "moves most" not in str(pippin.convert(model, (x,), path=path, tolerance=0.01))
    assert_same(pippin.load(path)(x), model(x), 5e-2)
