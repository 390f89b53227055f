"""What float16 gets wrong on inputs unlike the example, in each place that the code can stand."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from pippin.package.reader import read
from pippin.package.types import DType
from tests.support.compare import Fn, rand


def assert_right(path, model, example, *others, tolerance=0.02, **options):
    report = pippin.convert(model.eval(), example, path=path, **options)
    package = pippin.load(path)
    with torch.no_grad():
        for call in others:
            torch.testing.assert_close(package(*call), model(*call), rtol=tolerance, atol=tolerance)
    return report


class Between(nn.Module):
    """A function between two layers that pass their values on, and can be made large."""

    def __init__(self, function, width=8):
        super().__init__()
        self.first, self.last = (nn.Linear(width, width, bias=False) for _ in range(2))
        for layer in (self.first, self.last):
            nn.init.eye_(layer.weight)
        self.function = function

    def forward(self, x):
        return self.last(self.function(self.first(x)))


GUARDS = {
    "a floor under a logarithm": (lambda x: x.clamp(min=1e-10).log10(), 0),
    "logit": (lambda x: torch.logit(x, 1e-6), 1),
    "inverse sigmoid": (lambda x: (x.clamp(min=1e-5) / (1 - x).clamp(min=1e-5)).log(), 1),
    "a ceiling under one": (lambda x: (1 - x.clamp(max=1 - 1e-6)).log(), 1),
    "an epsilon under a root": (lambda x: x * torch.rsqrt(x.sum(-1, keepdim=True) + 1e-12), 0),
    "a small threshold": (lambda x: (x + 1e-8 > 1e-9).float(), 0),
}


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("place", [Fn, Between])
@pytest.mark.parametrize("name", GUARDS)
def test_guards_keep_working(path, name, place, verify):
    function, value = GUARDS[name]
    example, guarded = torch.rand(2, 8) * 0.8 + 0.1, torch.full((2, 8), float(value))
    assert_right(path, place(function), (example,), (guarded,), verify=verify)


@pytest.mark.parametrize(
    "function",
    [
        lambda h, k: (h * k).sum(1) / k.float().sum(1).clamp(min=1e-9),
        lambda h, k: (h.masked_fill(k == 0, -1e9) / 0.07).softmax(-1),
        lambda h, k: (h.masked_fill(k == 0, -1e9) * 14).softmax(-1),
    ],
)
def test_a_row_of_padding(path, function):
    h, mask = rand(2, 8), torch.tensor([[1] * 8, [0] * 8])
    assert_right(path, Fn(function), (h, torch.ones_like(mask)), (h, mask))


class Ranks(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 21843)

    def forward(self, x):
        return torch.cat([each.float() for each in self.score(x).softmax(-1).topk(1)], -1)


def test_a_class_beside_its_score_is_exact(path):
    model, x = Ranks(), rand(1, 4)
    model.score.bias.data[20617] = 12
    assert_right(path, model, (x,), (x,), verify=False)
    assert pippin.load(path)(x)[0, 1] == 20617


def test_ids_pass_through_a_float_mask_exactly(path):
    table, mask = nn.Embedding(30000, 8), torch.ones(1, 2)
    model = Fn(lambda ids, mask: (ids * mask, table((ids * mask).long())))
    calls = (torch.tensor([[101, 102]]), mask), (torch.tensor([[28239, 14933]]), mask)
    assert_right(path, model, *calls)
    assert pippin.load(path)(*calls[1])[0].tolist() == [[28239, 14933]]


def iou(a, b):
    def area(x):
        return (x[:, 2] - x[:, 0]) * (x[:, 3] - x[:, 1])

    both = (torch.min(a[:, 2:], b[:, 2:]) - torch.max(a[:, :2], b[:, :2])).clamp(min=0).prod(-1)
    return both / (area(a) + area(b) - both)


def test_boxes_larger_than_the_examples(path):
    small = torch.tensor([[[10.0, 10, 100, 120]], [[20.0, 30, 140, 150]]])
    large = torch.tensor([[[10.0, 10, 210, 210]], [[110.0, 110, 310, 310]]])
    assert_right(path, Fn(iou), tuple(small), tuple(large), tolerance=1e-4)


def test_audio_far_quieter_and_louder(path):
    wave = torch.randn(1, 16000)
    model = Fn(lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-7))
    assert_right(path, model, (wave,), (wave * 1e-4,), (wave * 3000,))


def test_a_late_time_step(path):
    embed = Fn(lambda t: (t[:, None] * torch.exp(-torch.arange(160) / 160 * 9.2)).sin())
    model = nn.Sequential(embed, nn.Linear(160, 8))
    assert_right(path, model, (torch.tensor([1.0]),), (torch.tensor([999.0]),), tolerance=3e-3)


class LogMel(nn.Module):
    """The transform is a convolution, as in front ends written for export."""

    def __init__(self):
        super().__init__()
        basis = torch.view_as_real(torch.fft.rfft(torch.hann_window(400).diag()))
        self.register_buffer("basis", basis.permute(2, 1, 0).reshape(-1, 1, 400).contiguous())
        self.register_buffer("filters", torch.eye(201)[::3] / 50)
        self.encoder = nn.Conv1d(67, 16, 3)

    def forward(self, wave):
        power = torch.conv1d(wave, self.basis, stride=160).unflatten(1, (2, -1)).square().sum(1)
        decibels = 10 * (self.filters @ power).clamp(min=1e-10).log10()
        return decibels, self.encoder(decibels / 40)


def test_a_log_mel_front_end_on_silence_and_on_a_tone(path):
    model, tone = LogMel().eval(), torch.arange(4000.0).mul(0.3).sin().view(1, 1, -1)
    pippin.convert(model, (torch.randn(1, 1, 4000) / 10,), path=path)
    for wave in (tone * 0, tone * 1e-4, tone + torch.randn(4000) * 1e-3):
        assert (pippin.load(path)(wave)[0] - model(wave)[0]).abs().max() < 0.1
    convolutions = [op for op in read(path).functions["main"].block.walk() if op.type == "conv"]
    assert [op.outputs[0].tensor.dtype for op in convolutions] == [DType.FP32, DType.FP16]


@pytest.mark.parametrize("place", [Fn, lambda function: Between(function, 3)])
def test_both_sides_at_their_largest(path, place):
    def mean(x):
        return x.sum((0, 1)) / (x.shape[0] * x.shape[1])

    shapes = ({0: Dim("h", min=32, max=512), 1: Dim("w", min=32, max=512)},)
    calls = (torch.rand(64, 48, 3),), (torch.rand(400, 400, 3),)
    assert_right(path, place(mean), *calls, dynamic_shapes=shapes)


class Stream(nn.Module):
    def __init__(self, step, **buffers):
        super().__init__()
        self.step, self.head = step, nn.Linear(4, 4)
        self.head.weight.data /= 32 if step is counted else 1
        for name, value in buffers.items():
            self.register_buffer(name, value.clone())

    def forward(self, x):
        return self.head(self.step(self, x))


def position(self, x):
    angles = (self.position + torch.arange(4.0)) * 0.3166
    self.position += 4
    return x + angles.sin()


def interval(self, x):
    self.count += 1
    elapsed = self.count.float() - self.last
    self.last.copy_(self.count.float())
    return x * elapsed


def energy(self, x):
    self.count += 1
    self.total += x * x
    return (self.total / self.count).sqrt()


def total(self, x):
    self.total += 10 * x
    return self.total


def counted(self, x):
    self.count += 1
    return self.head(x * self.count).square()


@pytest.mark.parametrize("step", [position, interval, energy, total, counted])
def test_the_3000th_step(path, step):
    buffers = {"position": torch.tensor(0.0), "count": torch.tensor([0]), "last": torch.zeros(1)}
    model, x = Stream(step, total=torch.zeros(4), **buffers).eval(), torch.full((4,), 3.0)
    pippin.convert(model, (x,), path=path)
    package = pippin.load(path)
    with torch.no_grad():
        got, expected = (torch.stack([each(x) for _ in range(3000)]) for each in (package, model))
    torch.testing.assert_close(got, expected, rtol=0.01, atol=0.01)


class Grows(nn.Module):
    """Like T5, whose residual stream outgrows float16, and only norms read it."""

    def __init__(self, gain):
        super().__init__()
        self.up, self.down = nn.Linear(512, 1024), nn.Linear(1024, 512)
        self.norm, self.head = nn.RMSNorm(512), nn.Linear(512, 512)
        self.up.weight.data *= 100
        self.down.weight.data *= gain

    def forward(self, x):
        return self.head(self.norm(x + self.down(self.up(self.norm(x)).relu())))


@pytest.mark.parametrize("gain", [250, 5000])
@pytest.mark.parametrize("suffix", [".mlpackage", ".pte"])
def test_a_layer_that_nears_or_passes_the_limit_is_scaled_and_stays_float16(tmp_path, gain, suffix):
    model, path = Grows(gain).eval(), tmp_path / f"model{suffix}"
    report = pippin.convert(model, (rand(16, 512),), path=path)
    assert any("in down" in call for call in report.kept_in_float32)
    assert report.float32_share < 0.01
    assert report.size_bytes < 2.1 * sum(weight.numel() for weight in model.parameters())
    x = rand(16, 512)
    got = pippin.executorch.Program(path)(x)[0] if suffix == ".pte" else pippin.load(path)(x)
    torch.testing.assert_close(got, model(x), rtol=0.01, atol=0.01)


def test_a_layer_in_float32_keeps_its_weights_in_16_bits(path):
    model = Between(torch.tanh, width=1024)
    model.first.weight.data *= 1e-4
    model.last.weight.data *= 1e4
    x = rand(4, 1024, scale=1e-3)
    report = assert_right(path, model, (x,), (x * 2,), tolerance=1e-3)
    assert any("in first" in call for call in report.kept_in_float32)
    assert report.size_bytes < 2.1 * 2 * 1024**2


@pytest.mark.hub
def test_flan_t5_on_other_sentences(path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    model = transformers.T5EncoderModel.from_pretrained("google/flan-t5-small").eval()
    example, *others = (
        dict(tokenizer([text], return_tensors="pt"))
        for text in (
            "translate English to German: The house is wonderful.",
            "Write a short poem about the sea.",
            "What is 7919 times 15838?",
        )
    )
    length = Dim("length", max=64)
    shapes = {name: {1: length} for name in example}
    report = pippin.convert(model, kwargs=example, dynamic_shapes=shapes, path=path)
    assert report.float32_bytes < 1e5
    for call in others:
        got, expected = pippin.load(path)(**call)[0], model(**call)[0]
        assert (got - expected).norm() / expected.norm() < 0.01


def test_an_input_is_not_rounded_before_it_decides_something(path):
    edges, table = torch.linspace(1000, 9000, 500), nn.Embedding(501, 8)
    model = Fn(lambda x: table(torch.bucketize(x, edges)))
    assert_right(path, model, (torch.rand(64) * 100,), (torch.rand(64) * 9000,), verify=False)
