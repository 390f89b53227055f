"""The habits of ExecuTorch's Core ML delegate: the stand-in has them, and programs survive them."""

import pytest
import torch
from torch import nn

import pippin
from tests.support.compare import Fn, assert_same, rand

pytest.importorskip("executorch")

from executorch.exir import to_edge, to_edge_transform_and_lower

from pippin.executorch import Partitioner, Program

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

LAST = {"memory_format": torch.channels_last}


class Convolutions(nn.Module):
    def __init__(self, between=torch.relu):
        super().__init__()
        self.first, self.second, self.between = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 3), between

    def forward(self, x):
        return self.second(self.between(self.first(x)))


def viewed(x):
    return x.permute(0, 2, 3, 1).view(-1, 8).softmax(-1).view(1, 6, 6, 8).permute(0, 3, 1, 2)


def written(x):
    copy = x.contiguous(**LAST)
    copy.add_(1)
    return copy * x


CHANNELS_LAST = {
    "einsum": lambda x: (Fn(lambda y: torch.einsum("abcd,abed->eacb", y, y)), x),
    "fourier": lambda x: (Fn(lambda y: torch.fft.rfft(y, dim=2).abs()), x),
    "write": lambda x: (Convolutions(written), x),
    "input": lambda x: (Convolutions(), x.to(**LAST)),
    "weights": lambda x: (Convolutions().to(**LAST), x),
    "cast": lambda x: (Convolutions(lambda y: y.to(**LAST)), x),
    "view": lambda x: (Convolutions(lambda y: viewed(y.contiguous(**LAST))), x),
}


def doubling():
    def double(x):
        return torch.while_loop(lambda y: y.abs().sum() < 100, lambda y: (y * 2,), (x,))[0] + 1

    return Fn(double).eval()


def program_of(edge, folder):
    (folder / "m.pte").write_bytes(edge.to_executorch().buffer)
    return Program(folder / "m.pte")


@pytest.mark.parametrize("case", CHANNELS_LAST)
def test_channels_last_stays_in_one_segment(case, tmp_path):
    model, x = CHANNELS_LAST[case](rand(1, 3, 8, 8))
    report = pippin.convert(model.eval(), (x,), path=tmp_path / "m.pte", fallback=False)
    assert_same(Program(report.path)(x), model(x), 1e-2)


def test_channels_last_state(tmp_path):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.last = nn.Buffer(torch.zeros(1, 3, 8, 8))

        def forward(self, x):
            return self.last.mul_(0.5).add_(x) * 2

    model, x = Running().to(**LAST).eval(), rand(1, 3, 8, 8).to(**LAST)
    program = Program(pippin.convert(model, (x,), path=tmp_path / "m.pte").path)
    for _ in range(2):
        assert_same(program(x), model(x), 1e-2)


def test_channels_last_across_a_gap(tmp_path):
    model, x = Convolutions().to(**LAST).eval(), rand(1, 3, 8, 8).to(**LAST)
    partitioner = Partitioner(skip_ops_for_coreml_delegation=["aten.relu.default"])
    edge = to_edge_transform_and_lower(torch.export.export(model, (x,)), None, [partitioner])
    program = program_of(edge, tmp_path)
    assert len(program.segments) == 2
    assert_same(program(x), model(x), 1e-2)


def test_unprepared_channels_last_stays_on_the_cpu_or_would_be_scrambled(tmp_path, monkeypatch):
    model, x = Fn(lambda x: x.relu() * 2).eval(), rand(1, 3, 8, 8).to(**LAST)

    def run():
        edge = to_edge(torch.export.export(model, (x,))).to_backend(Partitioner())
        return program_of(edge, tmp_path)(x)[0]

    assert_same(run(), model(x), 1e-2)
    monkeypatch.setattr("pippin.executorch.host.is_in_plain_order", lambda _: True)
    assert_same(run().permute(0, 2, 3, 1).flatten(), model(x).flatten(), 1e-2)


def test_a_loop_that_never_ends_on_zeros(tmp_path):
    model, x = doubling(), rand(4)
    report = pippin.convert(model, (x,), path=tmp_path / "m.pte", fallback=False)
    program = Program(report.path)
    for each in (x, x / 64):
        assert_same(program(each), model(each), 1e-2)


def test_two_loops_with_weights_and_a_count(tmp_path):
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.full([4], 2.0))

        def forward(self, x):
            for limit in (50, 500):
                count, x = torch.while_loop(
                    lambda _, y: y.abs().sum() < limit,  # noqa: B023
                    lambda n, y: (n + 1, y * self.gain),
                    (torch.tensor(0), x),
                )
            return count, x

    model, x = Growing().eval(), rand(4)
    program = Program(pippin.convert(model, (x,), path=tmp_path / "m.pte").path)
    with torch.no_grad():
        assert_same(program(x), model(x), 1e-2)


def test_unprepared_such_a_loop_is_refused():
    with pytest.raises(pippin.PippinError, match="would hang"):
        to_edge(torch.export.export(doubling(), (rand(4),))).to_backend(Partitioner())
