"""Bytes, transfers and peak memory, against counts made by hand."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from pippin.checker import traffic
from pippin.package.reader import read
from pippin.package.weights import WeightsFile
from tests.support.language import converted, tiny


@pytest.fixture
def convert(tmp_path):
    def convert(model, *args, precision="float16", **options):
        options |= {"path": tmp_path / "m.mlpackage", "verify": False, "precision": precision}
        return pippin.convert(model, args, **options)

    return convert


def test_a_layer(convert):
    report = convert(nn.Linear(64, 32).eval(), torch.randn(4, 64))
    (call,) = report.traffic
    weights, activations = 2 * (64 * 32 + 32), 2 * 4 * (64 + 32)
    assert (call.weights, call.state, call.activations) == (weights, 0, activations)
    assert (call.moved, call.peak_memory) == (weights + activations,) * 2
    assert (call.transfers, call.transferred, call.is_exact) == (2, activations, True)
    assert "moves 4.9 kB" in str(report)
    assert traffic(read(report.path), compute_units="cpu_and_gpu").transfers == 0


def test_compressed_weights_count_as_stored(convert, monkeypatch):
    path = convert(nn.Linear(256, 256).eval(), torch.randn(1, 256), compress="int8").path
    monkeypatch.delattr(WeightsFile, "view")
    assert traffic(read(path)).weights == 256 * 256 + 2 * (256 + 256)  # With scales and biases.


def test_a_gather_reads_only_its_rows(convert):
    (call,) = convert(nn.Embedding(1000, 16).eval(), torch.tensor([[1, 2, 3]])).traffic
    assert call.weights == 2 * 3 * 16
    assert call.peak_memory > 2 * 1000 * 16


def test_a_repeat_counts_and_a_view_does_not(convert):
    (call,) = convert(lambda x: x[:2].T.repeat(5, 1), torch.randn(4, 8)).traffic
    assert call.moved == 2 * (16 + 80)


def test_an_op_for_the_cpu_costs_two_more_transfers(convert):
    def model(x, order):
        return (x @ x).gather(1, order) @ x

    (call,) = convert(model, torch.randn(8, 8), torch.randint(8, (8, 8))).traffic
    assert call.transfers == 4


def test_flexible_shapes_at_the_command_line(convert, cli):
    def model(x):
        return x.flatten()[: x.shape[0] * 10] + 1

    path = convert(model, torch.ones(2, 100).int(), dynamic_shapes=({0: Dim("n", max=64)},)).path
    (call,) = cli("inspect", path, "--shape", "x=50,100", "--json").json["traffic"]
    assert call["is_exact"]
    assert call["moved"] == pytest.approx(4 * (500 + 500), abs=100)
    assert "at x [2, 100]" in cli("inspect", path).out
    for shape, words in {"x=65,100": "(64, 100)", "y=1": "Use x", "x=a": "like x=1,128"}.items():
        result = cli("inspect", path, "--shape", shape)
        assert (result.status, words in result.err) == (2, True)


def test_decoding_reads_the_live_cache(tmp_path):
    converted(tiny(), tmp_path, context=48)
    model = read(tmp_path / "model.mlpackage")
    states = model.functions["main"].interface.states
    whole = sum(2 * torch.Size(state.shape).numel() for state in states)
    for end in (8, 20, 48):
        call = traffic(model, "main", {"inputIds": (1, 1), "causalMask": (1, 1, 1, end)})
        assert call.is_exact
        assert call.state == whole // 48 * (end + 1)
        assert call.peak_memory > whole
