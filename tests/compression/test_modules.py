"""`convert(compress=...)` on ordinary modules."""

import numpy as np
import pytest
import torch
from torch import nn

import pippin
from pippin import Compression
from pippin.compression.uniform import Uniform
from tests.compression.helpers import correlated, formats, mlp, operations, sqnr
from tests.support.apple import read_back


@pytest.fixture
def convert(tmp_path):
    def convert(model, *args, **options):
        return pippin.convert(model.eval(), args, path=tmp_path / "m.mlpackage", **options)

    return convert


def measured(report, model, x):
    return sqnr(model(x), pippin.load(report.path)(x))


@pytest.mark.parametrize("name", ["int4", "palette4"])
def test_calibration_beats_plain_rounding_on_other_inputs(name, convert):
    model, x = mlp(64, 128, 64), correlated(64, 64, seed=0)
    plain = measured(convert(model, x, compress=Compression(name, method="round")), model, x)
    report = convert(
        model, x, compress=name, calibration=[correlated(64, 64, n) for n in range(1, 9)]
    )
    assert measured(report, model, x) > plain + 6
    assert report.compression.loss.sqnr == pytest.approx(measured(report, model, x), abs=1)
    assert report.compression.calibrated_on == "7 of the inputs given"


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(32, 32, 3, stride=2),
        nn.Conv2d(32, 32, (3, 2), padding=(2, 0), dilation=(2, 1)),
        nn.Conv2d(32, 32, 3, padding="same"),
    ],
)
def test_calibration_sees_a_convolutions_patches(layer, convert):
    def image(seed):
        sizes = (12,) * len(layer.kernel_size)
        return correlated(np.prod(sizes), 32, seed).T.reshape(1, 32, *sizes)

    x = image(0)
    plain = measured(convert(layer, x, compress=Compression("int4", method="round")), layer, x)
    report = convert(layer, x, compress="int4", calibration=map(image, range(1, 60)))
    assert measured(report, layer, x) > plain + 3


def test_the_report_holds_for_fresh_inputs_when_only_an_example_is_given(convert):
    model = mlp(64, 128, 16)
    report = convert(model, torch.randn(1, 64), compress="int4")
    package, inputs = pippin.load(report.path), torch.randn(200, 1, 64)
    fresh = sqnr(model(inputs), torch.stack([package(x) for x in inputs]))
    assert report.compression.loss.sqnr == pytest.approx(fresh, abs=1.5)
    assert report.compression.loss.values >= 1024
    assert report.compression.saved_sqnr > 60
    assert "SQNR" in str(report)


def test_rules_override_the_default_in_order(convert):
    options = Compression("int4", rules={"0": "none", "[02]": "int8", "4.weight": "palette6"})
    report = convert(mlp(64, 64, 64, 64, 64), torch.randn(2, 64), compress=options)
    assert list(formats(report).values()) == ["none", "int8", "palette6", "int4/32"]
    read_back(report.path)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.proj_out = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.proj_out(self.proj(x).relu())


def test_a_rule_names_whole_modules_before_and_after_saving(convert, tmp_path):
    x, request = torch.randn(2, 64), Compression("int8", rules={"proj": "int4"})
    wanted = {"proj.weight": "int4/32", "proj_out.weight": "int8"}
    assert formats(convert(Heads(), x, compress=request)) == wanted
    assert formats(pippin.compress(convert(Heads(), x).path, tmp_path / "again", request)) == wanted


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_whose_inputs_and_state_differ_in_width(kind, convert):
    model, x = kind(96, 64, bidirectional=True), torch.randn(5, 1, 96)
    report = convert(model, x, compress="int4")
    read_back(report.path)
    assert list(formats(report).values()) == ["int4/32"] * 4
    assert sqnr(model(x)[0], pippin.load(report.path)(x)[0]) > 17


class WithTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(128, 64, padding_idx=0)
        angles = torch.arange(128)[:, None] / 1e6 ** torch.linspace(0, 1, 64)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.register_buffer("hidden", torch.full((128, 64), -1e4).triu())
        self.register_buffer("running", torch.ones(64, 64).triu())
        self.register_buffer("fourier", torch.fft.fft(torch.eye(64)).real * torch.hann_window(64))
        self.register_buffer("bands", torch.rand(64, 64).triu().tril(3))

    def forward(self, ids):
        x = self.embedding(ids) * self.cos[ids] + self.sin[ids]
        x = (x + self.hidden[ids]).softmax(-1) @ self.running
        return nn.functional.linear(x, self.fourier) @ self.bands


def test_masks_and_computed_tables_stay_dense(convert):
    report = convert(WithTables(), torch.arange(70, 90)[None], compress="int4")
    found = formats(report)
    assert found.pop("embedding.weight") == "int4/32"
    assert list(found.values()) == ["none"] * 6


def test_only_a_rule_for_the_table_itself_compresses_it(convert):
    rules = {"cos": "int8", "0": "int8"}
    report = convert(nn.Sequential(WithTables()), torch.arange(70, 90)[None], compress=rules)
    compressed = {name for name, format in formats(report).items() if format != "none"}
    assert compressed == {"0.embedding.weight", "0.cos"}


def test_a_vocabulary_that_opens_with_unused_tokens_is_no_table(convert):
    model = nn.Embedding(8192, 32)
    model.weight.data[:100] = model.weight.data[0]
    report = convert(model, torch.arange(90, 120)[None], compress="int8")
    assert formats(report) == {"weight": "int8"}


def test_narrow_convolutions_keep_eight_bits(convert):
    model = nn.Sequential(
        nn.Conv2d(3, 128, 3), nn.Conv2d(128, 128, 3, groups=128), nn.Conv2d(128, 16, 1)
    )
    report = convert(model, torch.randn(1, 3, 8, 8), compress="int4")
    assert list(formats(report).values()) == ["int8", "int8", "int4/32"]


def test_functions_share_one_copy(convert):
    model, rows = mlp(64, 64), torch.export.Dim("rows", max=8)
    report = convert(
        model,
        torch.randn(2, 64),
        dynamic_shapes=({0: rows},),
        sizes={"rows": [2, 4]},
        compress="int4",
    )
    assert len({op.operand("data") for op in operations(report.path, "constexpr")}) == 1
    assert measured(report, model, torch.randn(4, 64)) > 18


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return torch.cond(x.sum() > 0, self.one, self.other, (x,))


def test_weights_inside_branches(convert):
    model, x = Branches(), torch.randn(4, 64)
    report = convert(model, x, compress="int8")
    read_back(report.path)
    assert set(formats(report).values()) == {"int8"}
    assert min(measured(report, model, x), measured(report, model, -x)) > 40


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("total", torch.zeros(1, 64))

    def forward(self, x):
        self.total.mul_(0.9).add_(x)
        return self.layer(self.total)


def test_w8a8_follows_a_state_through_calibration(convert):
    model, inputs = Running(), [torch.rand(1, 64) for _ in range(40)]
    report = convert(model, inputs[0], compress="w8a8", calibration=inputs)
    read_back(report.path)
    (quantize,) = operations(report.path, "quantize")
    assert quantize.literal("scale") * 255 > 5
    package = pippin.load(report.path)
    assert min(sqnr(model(x), package(x)) for x in inputs[:30]) > 25


def test_w8a8_leaves_an_input_with_outliers_float(convert):
    inputs = torch.randn(10, 8, 64)
    inputs[..., 0] *= 200
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    report = convert(model, inputs[0], compress="w8a8", calibration=list(inputs), target="ios17")
    assert (report.compression.quantized_activations, report.compression.float_activations) == (
        1,
        1,
    )


class Lopsided(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud, self.faint = nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, x):
        return self.loud(x) + self.faint(x) / 100


def test_max_size_spends_bits_where_they_matter(convert):
    report = convert(Lopsided(), torch.randn(8, 256), max_size="105kB")
    assert 85_000 < report.size_bytes <= 105_000
    assert formats(report)["loud.weight"] == "int8"
    assert report.compression.loss.sqnr > 40


@pytest.mark.parametrize("family", [None, "w8a8"])
def test_max_size_is_never_passed(family, convert, tmp_path):
    floats, calls = convert(mlp(*[64] * 13), torch.randn(8, 64)), list(torch.randn(5, 8, 64))
    for limit in (82_000, 90_000) if family else (40_000, 48_000):
        request = Compression(family, method="round", max_size=limit, calibration=calls)
        report = pippin.compress(floats.path, tmp_path / "fit", request, verify=False)
        assert 0.85 * limit < report.size_bytes <= limit


def test_a_collapse_is_an_error_and_saves_nothing(convert, tmp_path):
    # Large weights that cancel: rounding leaves nothing of their small difference.
    model = mlp(64, 64)
    with torch.no_grad():
        model[0].weight[:, :32] = 20 * torch.rand(64, 32)
        model[0].weight[:, 32:] -= model[0].weight[:, :32]
    x = torch.randn(1, 32).repeat(1, 2)
    options = Compression("int4", method="round", calibration=[x, x])
    with pytest.raises(pippin.Mismatch, match=r"collapses.*SQNR.*calibrated"):
        convert(model, x, compress=options, precision="float32")
    assert not any(tmp_path.iterdir())


def test_a_package_that_decodes_to_other_weights_is_caught(convert, monkeypatch):
    right = Uniform.operation
    monkeypatch.setattr(
        Uniform,
        "operation",
        lambda self, weight, codes, tables: right(self, weight, codes, {"scale": tables["scale"]}),
    )
    with pytest.raises(
        pippin.Mismatch, match="does not compute what its compressed weights should"
    ):
        convert(mlp(64, 64), torch.randn(2, 64), compress="int4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compress": "int5"}, "no format 'int5'. Use one of int8"),
        ({"compress": {"haed": "int8"}}, "rule 'haed' names no weight"),
        ({"compress": {0: "int8"}}, "by module name"),
        ({"compress": "int4", "calibration": [torch.full((2, 64), torch.nan)]}, "holds NaN"),
        ({"compress": "int4", "target": "ios17"}, "only from ios18"),
        ({"max_size": "lots"}, "such as 80MB"),
        ({"max_size": "1kB"}, "cannot be made smaller than"),
        ({"calibration": [torch.ones(2, 64)]}, "Name a format"),
        ({"compress": "int4", "calibration": "words"}, "not a language model"),
        ({"compress": "int4", "calibration": []}, "no calibration inputs"),
        ({"compress": "int4", "calibration": [torch.ones(3, 9)]}, r"does not fit.*\(3, 9\)"),
    ],
)
def test_bad_requests(options, message, convert):
    with pytest.raises(pippin.PippinError, match=message):
        convert(mlp(64, 64), torch.randn(2, 64), **options)
