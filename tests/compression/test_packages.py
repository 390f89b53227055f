"""`pippin compress` on packages that exist."""

import numpy as np
import pytest
import torch

import pippin
from pippin.compression.calls import CallWorkload
from pippin.compression.upgrade import upgraded
from pippin.package.reader import read
from pippin.package.types import Target
from pippin.package.writer import write
from pippin.runtime import from_model
from tests.compression.helpers import apple_decoded, correlated, formats, mlp, sqnr
from tests.support.apple import read_back
from tests.support.shared import shared
from tests.support.sketch import Sketch


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    path = tmp_path_factory.mktemp("floats") / "m.mlpackage"
    return pippin.convert(mlp(64, 128, 64), (torch.randn(16, 64),), path=path).path


def test_the_command_defaults_to_int8_and_keeps_the_signature(floats, tmp_path, cli):
    outcome = cli("compress", floats, "-o", tmp_path / "m")
    assert outcome.status == 0
    assert "int8: 2" in outcome.out
    x = torch.randn(16, 64)
    assert sqnr(pippin.load(floats)(x), pippin.load(tmp_path / "m.mlpackage")(x)) > 40


def test_the_command_takes_rules_and_files_of_inputs(floats, tmp_path, cli):
    files = [tmp_path / f"{seed}.npy" for seed in range(5)]
    for seed, file in enumerate(files):
        np.save(file, correlated(16, 64, seed))
    flags = ["--compress", "int4", "--block-size", 64, "--rule", "2=palette6", "--json"]
    flags += [f"--calibration={file}" for file in files]
    report = cli("compress", floats, "-o", tmp_path / "m", *flags).json["compression"]
    assert [weight["format"] for weight in report["weights"]] == ["int4/64", "palette6"]
    assert report["calibrated_on"] == "4 of the inputs given"


def test_verify_measures_a_compressed_package_and_still_tells_another_model(floats, tmp_path):
    path, args = pippin.compress(floats, tmp_path / "m", "int4").path, (torch.randn(16, 64),)
    assert 0.02 < pippin.verify(path, mlp(64, 128, 64), args).worst.error < 0.2
    with pytest.raises(pippin.Mismatch):
        pippin.verify(path, mlp(64, 96, 64), args)


@pytest.mark.parametrize(("first", "target"), [("int8", "ios18"), ("palette8", "ios17")])
def test_eight_bits_go_to_four(first, target, tmp_path):
    model, x = mlp(64, 128, 64), torch.randn(16, 64)
    eight = pippin.convert(model, (x,), path=tmp_path / "8", compress=first, target=target)
    four = pippin.compress(eight.path, tmp_path / "4", "int4")
    assert formats(four) == {"0.weight": "int4/32", "2.weight": "int4/32"}
    assert four.compression.float_bytes == eight.compression.bytes
    assert "beyond what it had lost before" in str(four)
    assert len(apple_decoded(four.path)) == 2
    assert sqnr(model(x), pippin.load(four.path)(x)) > 18


def test_a_weight_that_would_not_shrink_keeps_its_codes(floats, tmp_path):
    mixed = pippin.compress(floats, tmp_path / "mixed", pippin.Compression("int8", {"2": "int4"}))
    report = pippin.compress(mixed.path, tmp_path / "m", "palette4")
    assert [weight.reason for weight in report.compression.weights] == ["", "compressed already"]
    np.testing.assert_array_equal(apple_decoded(report.path)[1], apple_decoded(mixed.path)[1])


@pytest.mark.parametrize("kept", ["palette2", "sparse"])
def test_a_weight_that_stays_compressed_moves_to_a_newer_target(kept, tmp_path):
    model, options = mlp(64, 128, 64), pippin.Compression("int8", {"2": kept})
    model[2].weight.data *= torch.rand(64, 128) < (0.1 if kept == "sparse" else 1)
    args = (torch.randn(16, 64),)
    old = pippin.convert(model, args, path=tmp_path / "old", compress=options, target="ios17")
    new = pippin.compress(old.path, tmp_path / "new", "int4")
    assert (new.target, new.size_bytes < old.size_bytes) == ("ios18", True)
    np.testing.assert_array_equal(apple_decoded(new.path)[1], apple_decoded(old.path)[1])


def test_a_compressed_package_is_fitted_to_a_size(floats, tmp_path):
    eight = pippin.compress(floats, tmp_path / "8")
    limit = eight.size_bytes - 3000
    assert pippin.compress(eight.path, tmp_path / "m", max_size=limit).size_bytes <= limit


@pytest.mark.parametrize("name", ["int8", "float16", "sparse"])
def test_with_nothing_to_do_nothing_is_run(name, floats, tmp_path, monkeypatch):
    source = pippin.compress(floats, tmp_path / "8").path if name == "int8" else floats
    monkeypatch.delattr(CallWorkload, "__init__")
    with pytest.raises(pippin.PippinError, match="nothing to do"):
        pippin.compress(source, tmp_path / "m", name)


def test_equal_requests_give_equal_files(floats, tmp_path):
    paths = [pippin.compress(floats, tmp_path / name, "palette4").path for name in "ab"]
    assert len({next(path.rglob("weight.bin")).read_bytes() for path in paths}) == 1


def test_bad_usage(floats, tmp_path, cli):
    done = pippin.compress(floats, tmp_path / "done").path
    output = ["-o", tmp_path / "m"]
    for arguments, message in [
        ([floats, "-o", floats], "would replace the source"),
        ([done, *output], "compressed already"),
        ([tmp_path / "absent", *output], "absent"),
        ([floats, *output, "--compress", "w8a8"], "Give inputs to calibrate on"),
        ([floats, *output, "--rule", "int8"], "MODULE=FORMAT"),
        ([floats, *output, "--block-size=-1"], "whole number"),
        ([floats, *output, "--calibration", tmp_path / "absent.npy"], "absent.npy"),
    ]:
        outcome = cli("compress", *arguments)
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "m.mlpackage").exists()


@pytest.mark.parametrize(
    ("name", "target", "least_db"),
    [("int8", "ios16", 25), ("palette6", "ios16", 15), ("int4", "ios18", 8)],
)
def test_an_old_package_moves_to_the_first_target_with_the_format(name, target, least_db, tmp_path):
    source = shared("packages", "complete", "basic-pitch.mlpackage")
    report = pippin.compress(source, tmp_path / "m", name)
    read_back(report.path)
    assert report.target == target
    assert report.compression.loss.sqnr > least_db
    assert not [finding for finding in report.findings if finding.level == "error"]


def test_a_fourier_basis_stays_dense_and_an_lstm_does_not(tmp_path):
    report = pippin.compress(shared("packages", "complete", "silero-vad.mlpackage"), tmp_path / "m")
    read_back(report.path)
    by_shape = {weight.shape: weight.format for weight in report.compression.weights}
    assert (by_shape[258, 1, 256], by_shape[512, 128]) == ("none", "int8")


def test_rules_find_another_converters_weights_by_their_op_names(tmp_path):
    source = shared("packages", "complete", "silero-vad-encoder.mlpackage")
    report = pippin.compress(source, tmp_path / "m", {"layers.6": "int8"})
    (changed,) = (weight for weight in report.compression.weights if not weight.reason)
    assert "layers_6_weight" in changed.name


def test_negative_indices_survive_a_newer_opset(tmp_path):
    sketch, table = Sketch(Target.IOS15), np.arange(12, dtype=np.float32).reshape(4, 3)
    ids = sketch.input("int32[2]", "ids")
    model = sketch.returning(sketch.gather("fp32[2, 3]", x=table, indices=ids, axis=0))
    write(upgraded(model, Target.IOS18), tmp_path / "m.mlpackage")
    read_back(tmp_path / "m.mlpackage")
    (found,) = from_model(read(tmp_path / "m.mlpackage")).predict({"ids": [-1, 2]}).values()
    np.testing.assert_array_equal(found, table[[-1, 2]])
    assert not [each for each in pippin.check(tmp_path / "m.mlpackage") if each.level == "error"]


def test_an_op_that_a_newer_opset_redefines_is_refused():
    sketch = Sketch(Target.IOS16)
    x = sketch.input("fp32[2, 3, 4]")
    model = sketch.returning(sketch.reshape("fp32[2, 12]", x=x, shape=[0, -1]))
    with pytest.raises(pippin.PippinError, match=r"reshape op .* would mean something else"):
        upgraded(model, Target.IOS18)
