"""TorchScript modules, functions and files, and eager models with parts that are."""

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim

import pippin
from tests.support.compare import assert_converts, assert_same, needs_torchscript, rand

pytestmark = [needs_torchscript, pytest.mark.filterwarnings("ignore:.*torch.jit")]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.GELU(), nn.Dropout())
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        y = self.block(self.lstm(self.conv(x).transpose(1, 2))[0])
        rows = y.reshape(x.size(0) * 2, y.size(1) * y.size(2) // 2) / x.size(2)
        return {"rows": rows + torch.arange(x.size(0) * 2)[:, None], "best": y.argmax(-1).int()}


class Stream(nn.Module):
    history: list[Tensor]
    last: Tensor | None

    def __init__(self):
        super().__init__()
        self.history, self.last = [torch.zeros(3), torch.zeros(3)], None

    def forward(self, x: Tensor, gain: float = 2.0) -> tuple[Tensor, Tensor]:
        if x.dim() != 1 or x.size(0) not in [3, 6]:
            raise ValueError(f"{x.size()} is no frame")
        last, total = self.last, torch.tensor([0.0, 1.0, 2.0])
        for at, frame in enumerate(self.history):
            total += frame * (at + 1)
        self.history.append(x * gain)
        self.history.pop(0)
        self.last = x
        chosen = x[x > 0]
        return total if last is None else total + last, chosen.sum() if len(chosen) else x.min()


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    return x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)


MAKERS = {
    "traced": lambda net: torch.jit.trace(net, rand(2, 2, 7), strict=False, check_trace=False),
    "scripted": lambda net: torch.jit.script(net),
    "frozen": lambda net: torch.jit.freeze(torch.jit.script(net)),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_file_at_flexible_sizes(make, tmp_path):
    net, file, path = Net().eval(), tmp_path / "net.pt", tmp_path / "net.mlpackage"
    make(net).save(file)
    shapes = ({0: Dim("batch", max=4), 2: Dim("length", min=4, max=12)},)
    pippin.convert(file, rand(2, 2, 7), path=path, dynamic_shapes=shapes, precision="float32")
    for x in (rand(2, 2, 7), rand(3, 2, 12)):
        assert_same(pippin.load(path)(x), net(x), 1e-4)


def test_attributes_become_state(tmp_path):
    model, scripted = Stream().eval(), torch.jit.script(Stream().eval())
    pippin.convert(scripted, rand(3), path=tmp_path / "m.mlpackage", precision="float32")
    assert scripted.last is None and not torch.stack(scripted.history).any()
    package = pippin.load(tmp_path / "m.mlpackage")
    for x in (rand(3), -rand(3).abs(), rand(3), rand(3)):
        assert_same(package(x), model(x), 1e-4)


def test_parts_of_an_eager_model():
    function, alpha = torch.jit.script(snake), rand(4).abs() + 1
    model = nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.LayerNorm(4)))
    model.register_forward_hook(lambda module, args, result: function(result, alpha))
    assert_converts(model, rand(2, 4), others=[(rand(2, 4),)])


def test_a_function(tmp_path):
    args = rand(4), rand(4).abs() + 1
    pippin.convert(torch.jit.script(snake), args, path=tmp_path / "m.mlpackage")
    assert_same(pippin.load(tmp_path / "m.mlpackage")(args[0], alpha=args[1]), snake(*args), 1e-2)


def test_a_file_that_writes_files_is_loaded_only_on_request(tmp_path):
    class Saves(nn.Module):
        def __init__(self):
            super().__init__()
            self.file = str(tmp_path / "written")

        def forward(self, x):
            torch.save(x, self.file)
            return x

    torch.jit.script(Saves()).save(tmp_path / "net.pt")
    with pytest.raises(pippin.PippinError, match="allow_pickle"):
        pippin.explain(tmp_path / "net.pt", rand(2))
    assert not (tmp_path / "written").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_file(tmp_path):
    from torch.ao import quantization as q

    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 4)
    model, x = nn.Sequential(q.QuantStub(), *layers, q.DeQuantStub()).eval(), rand(1, 3, 4, 4)
    model.qconfig = q.get_default_qconfig()
    (model := q.prepare(model))(torch.cat([x, rand(8, 3, 4, 4)]))
    torch.jit.trace(model := q.convert(model), x).save(tmp_path / "net.pt")
    pippin.convert(tmp_path / "net.pt", x, path=tmp_path / "m.mlpackage")
    assert_same(pippin.load(tmp_path / "m.mlpackage")(x), model(x), 0.05)


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.svdvals(x)


@pytest.mark.parametrize("make", [MAKERS["scripted"], lambda net: torch.jit.trace(net, rand(2, 2))])
def test_a_refusal_names_the_line_that_was_compiled(make, tmp_path):
    make(Spectrum().eval()).save(tmp_path / "net.pt")
    (refusal,) = pippin.explain(tmp_path / "net.pt", rand(2, 2))
    assert refusal.site == f"{__file__}:{Spectrum.forward.__code__.co_firstlineno + 1}"
