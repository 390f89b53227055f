"""Verifying on Core ML and from a recording. A stand-in takes the place of Core ML."""

import pytest
import torch
import transformers
from torch import nn

import pippin
from pippin import Mismatch, PippinError

UNITS = {"all", "cpu_only", "cpu_and_gpu", "cpu_and_ne"}


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.last = nn.Linear(8, 8), nn.Buffer(torch.zeros(1, 8))

    def push(self, x):
        return self.last.copy_(self.layer(x + self.last).tanh()) * 2

    def peek(self, x, mask):
        return {"best": (self.last + x).argmax(-1), "kept": x * mask}

    def entries(self):
        x = torch.randn(1, 8)
        return {"push": pippin.Entry(self.push, (x,)), "peek": pippin.Entry(self.peek, (x, x > 0))}


def small(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).eval(), torch.randn(2, 64)


def llama(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=128, num_hidden_layers=2, initializer_range=0.1, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A package with state and two entry points, and its recording."""
    folder = tmp_path_factory.mktemp("recorded")
    torch.manual_seed(0)
    entries = Stream().eval().entries()
    package, recording = folder / "stream.mlpackage", folder / "stream.safetensors"
    pippin.convert(entries, path=package)
    return package, recording, pippin.verify(package, entries, save=recording)


@pytest.mark.parametrize("compress", [None, "int8"])
def test_convert_also_runs_on_core_ml(compress, a_mac, tmp_path):
    model, x = small()
    report = pippin.convert(model, (x,), path=tmp_path / "m.mlpackage", compress=compress)
    (run,) = report.verification.native
    assert (run.compute_units, run.matches) == (report.compute_units, True)
    assert a_mac.loaded == [(report.compute_units.upper(), "")]
    assert f"On Core ML: {report.compute_units} (recommended): matches PyTorch" in str(report)
    assert "On Core ML" in str(pippin.verify(report.path, model, (x,)))


@pytest.mark.parametrize(("fault", "said"), [("spoils", "not match"), ("refuses", "not load")])
def test_a_package_that_fails_on_core_ml_is_not_kept(fault, said, a_mac, tmp_path, monkeypatch):
    setattr(a_mac, fault, {each.upper() for each in UNITS})
    model, x = small()
    with pytest.raises(Mismatch, match=f"(?s)fails on Core ML.*{said}"):
        pippin.convert(model, (x,), path=tmp_path / "m.mlpackage")
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setenv("PIPPIN_BACKEND", "portable")
    report = pippin.convert(model, (x,), path=tmp_path / "m.mlpackage")
    assert "not tried: Core ML, since PIPPIN_BACKEND is portable" in str(report)


def test_a_mac_that_is_too_old_says_so(a_mac, tmp_path):
    a_mac.version = (14, 0)
    model, x = small()
    report = pippin.convert(model, (x,), path=tmp_path / "m.mlpackage")
    assert "not tried: Core ML, since the package needs macOS 15" in str(report)
    assert pippin.convert(model, (x,), path=report.path, target="ios17").verification.native


def test_a_recording_repeats_the_trials_on_the_portable_runtime(saved, monkeypatch):
    monkeypatch.setenv("PIPPIN_BACKEND", "portable")
    package, recording, first = saved
    again = pippin.verify(package, recording)
    assert (again.differences, again.inputs) == (first.differences, first.inputs)
    assert again.calls > 20
    assert not again.native
    assert "not tried: Core ML itself, but the portable runtime" in str(again)


def test_on_a_mac_each_unit_is_reported(saved, a_mac, cli):
    a_mac.refuses, a_mac.spoils = {"CPU_AND_NE"}, {"CPU_ONLY"}
    outcome = cli("verify", *saved[:2], "--json")
    runs = {each["compute_units"]: each for each in outcome.json["verification"]["native"]}
    assert (outcome.status, runs.keys(), len(a_mac.compiled)) == (0, UNITS, 1)
    assert not runs["cpu_and_ne"]["loads"]
    assert (runs["cpu_only"]["loads"], runs["cpu_only"]["matches"]) == (True, False)
    assert runs["cpu_and_gpu"]["matches"]
    assert list(runs["cpu_and_gpu"]["ops"]) == ["GPU"]
    assert runs["cpu_and_gpu"]["call_seconds"].keys() == {"push", "peek"}

    a_mac.spoils = {each.upper() for each in UNITS}
    outcome = cli("verify", *saved[:2], "--compute-units", "cpu_only")
    assert (outcome.status, outcome.out.count("does not match")) == (1, 2)


def test_a_recording_fails_another_model(saved, tmp_path):
    torch.manual_seed(1)
    like = pippin.convert(Stream().eval().entries(), path=tmp_path / "a.mlpackage", verify=False)
    unlike = pippin.convert(*small(), path=tmp_path / "b.mlpackage", verify=False)
    for report in (like, unlike):
        with pytest.raises(Mismatch, match="saved for this package"):
            pippin.verify(report.path, saved[1])


def test_a_recording_excuses_the_same_near_ties(tmp_path):
    class Steps(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 64)

        def forward(self, x):
            return self.layer(x) > 0.3

    torch.manual_seed(0)
    model, x = Steps().eval(), torch.randn(512, 64)
    path = pippin.convert(model, (x,), path=tmp_path / "m", precision="float16", verify=False).path
    first = pippin.verify(path, model, (x,), save=tmp_path / "calls")
    assert first.differences[0].near_ties
    assert pippin.verify(path, tmp_path / "calls").matches


@pytest.mark.parametrize("how", [{"layout": "gpu"}, {"layout": "ane", "parts": 2}], ids=str)
def test_a_language_model(how, a_mac, saved, tmp_path):
    source, recording = llama(), tmp_path / "texts.safetensors"
    report = pippin.convert(source, path=tmp_path / "m.mlpackage", context=96, **how)
    assert report.verification.native[0].matches
    assert eval(report.usage).shape[-1] == 128
    first = pippin.verify(report.path, source, save=recording)
    again = pippin.verify(report.path, recording, compute_units=["cpu_only"])
    assert (again.tokens, again.mean_kl) == (first.tokens, pytest.approx(first.mean_kl))
    assert [run.matches for run in again.native] == [True, True]
    with pytest.raises(PippinError, match="another kind of model"):
        pippin.verify(saved[0], recording)
    pippin.convert(llama(1), path=report.path, context=96, verify=False, **how)
    with pytest.raises(Mismatch, match="mean KL"):
        pippin.verify(report.path, recording, compute_units=["cpu_only"])


def test_the_command_saves_beside_the_package_and_over_nothing_else(cli, tmp_path):
    model, x = small()
    source, notes = tmp_path / "m.pt2", tmp_path / "notes.txt"
    torch.export.save(torch.export.export(model, (x,)), source)
    package = pippin.convert(source, path=tmp_path / "m.mlpackage", verify=False).path
    notes.write_text("mine")
    for taken in (package / "calls", package, source, notes):
        assert cli("verify", package, source, "--save", taken).status == 2
    assert notes.read_text() == "mine"
    for _ in range(2):
        assert cli("verify", package, source, "--save", tmp_path / "calls").status == 0
    assert cli("verify", package, tmp_path / "calls").out.startswith("Verified: matches PyTorch")
    assert "its own inputs" in cli("verify", package, tmp_path / "calls", "--samples", notes).err


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9],
        lambda data: data.replace(b'format\\":1', b'format\\":2'),
        lambda data: data.replace(b'expected\\":{\\"0', b'expected\\":{\\"9'),
    ],
)
def test_a_damaged_recording_gets_one_error(damage, saved, tmp_path):
    (tmp_path / "calls").write_bytes(damage(saved[1].read_bytes()))
    with pytest.raises(PippinError, match="damaged"):
        pippin.verify(saved[0], tmp_path / "calls")
