import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from tests.support.compare import assert_converts, assert_same, rand

LAYERS = {
    "lstm": lambda **options: nn.LSTM(3, 4, **options),
    "projected": lambda **options: nn.LSTM(3, 4, proj_size=2, **options),
    "gru": lambda **options: nn.GRU(3, 4, **options),
    "tanh": lambda **options: nn.RNN(3, 4, **options),
    "relu": lambda **options: nn.RNN(3, 4, nonlinearity="relu", **options),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.mark.parametrize("kind", LAYERS)
def test_stacked_and_bidirectional_with_flexible_sizes(kind):
    layer = LAYERS[kind](num_layers=2, bidirectional=True, batch_first=True)
    flexible = ({0: Dim("batch", max=3), 1: Dim("length", max=9)},)
    others = [(rand(1, 1, 3),), (rand(3, 9, 3),)]
    ops = assert_converts(layer, rand(2, 5, 3), dynamic_shapes=flexible, others=others)
    assert ("while_loop" in ops) == (kind in ("projected", "gru"))


@pytest.mark.parametrize("kind", LAYERS)
def test_one_unbatched_step_from_a_given_state(kind):
    state = {"lstm": (rand(1, 4), rand(1, 4)), "projected": (rand(1, 2), rand(1, 4))}
    arguments = rand(1, 3), state.get(kind, rand(1, 4))
    assert "while_loop" not in assert_converts(LAYERS[kind](bias=False), *arguments)


@pytest.mark.parametrize("length", [3, 7])
def test_gru_resets_its_hidden_bias(length):
    layer = nn.GRU(3, 4, bidirectional=True)
    nn.init.uniform_(layer.bias_hh_l0, 1, 2)
    assert_converts(layer, rand(length, 2, 3), rand(2, 2, 4), precision="float16")


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(cell):
    state = (rand(2, 4), rand(2, 4)) if cell is nn.LSTMCell else rand(2, 4)
    assert_converts(cell(3, 4), rand(2, 3), state)


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_program_exported_by_the_user(tmp_path):
    layer, x = nn.LSTM(3, 4).eval(), rand(5, 2, 3)
    pippin.convert(torch.export.export(layer, (x,)), path=tmp_path / "m.mlpackage")
    assert_same(pippin.load(tmp_path / "m.mlpackage")(x), layer(x), 1e-2)
