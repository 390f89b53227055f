import json
import os
import shutil
import struct
import subprocess
import sys

import pytest

from pippin import PippinError
from pippin.package import layout, limits
from pippin.package.proto import Model_pb2
from pippin.package.reader import read, read_parts
from pippin.package.types import Target
from tests.package import models
from tests.package.models import SPEC, WEIGHTS, body, edit_spec, written


@pytest.fixture
def package(tmp_path):
    return written(models.linear(3), tmp_path)


def assert_intact(path):
    model = read(path)
    assert (model.constants()[0].array() == 3).all()
    assert model.attachments == {"fill": b"3"}


def assert_refused(path, message):
    with pytest.raises(PippinError, match=message):
        read(path)


def edit_item(package, name, **changes):
    manifest = json.loads((package / "Manifest.json").read_text())
    next(item for item in manifest["itemInfoEntries"].values() if item["name"] == name).update(
        changes
    )
    (package / "Manifest.json").write_text(json.dumps(manifest))


def blob(spec):
    return body(spec).operations[0].attributes["val"].blobFileValue


@pytest.mark.parametrize("given", ["~/mon modèle.mlpackage/", "~/mon modèle", "~/mon modèle/"])
def test_paths_as_users_type_them(given, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    package = written(models.linear(3), tmp_path, "mon modèle.mlpackage")
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / ".DS_Store").write_bytes(b"\0")
        (folder / "._model.mlmodel").write_bytes(b"\0")
    assert_intact(given)


@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/0f"])
def test_a_hub_cache(store, tmp_path):
    package = written(models.linear(3), tmp_path / "models--a--b/snapshots/0123/coreml")
    (tmp_path / store).mkdir(parents=True)
    for index, name in enumerate(models.files(package)):
        link, target = package / name, tmp_path / store / str(index)
        link.rename(target)
        link.symlink_to(os.path.relpath(target, link.parent))
    assert_intact(package)

    target.rename(tmp_path / "private")
    target.symlink_to(tmp_path / "private")
    assert_refused(package, "link that leads out")


def test_a_link_to_a_package(package, tmp_path):
    (tmp_path / "latest").symlink_to(package)
    assert_intact(tmp_path / "latest")


@pytest.mark.parametrize("name", ["Manifest.json", "Data", SPEC, WEIGHTS, "Data/pippin/fill"])
def test_links_that_lead_out(name, package, tmp_path):
    (package / name).rename(tmp_path / "outside")
    (package / name).symlink_to(tmp_path / "outside")
    assert_refused(package, "link that leads out")


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("name", ["model.mlmodel", "fill", "weight.bin"])
def test_paths_that_lead_out(name, absolute, package, tmp_path):
    shutil.copy(next(package.rglob(name)), tmp_path / name)
    if name == "weight.bin":
        path = str(tmp_path / name) if absolute else f"@model_path/../../../{name}"
        edit_spec(package, lambda spec: setattr(blob(spec), "fileName", path))
    else:
        edit_item(package, name, path=str(tmp_path / name) if absolute else f"../../{name}")
    assert_refused(package, "leads out")


@pytest.mark.parametrize("name", ["Manifest.json", SPEC, WEIGHTS, "Data/pippin/fill"])
def test_missing_files_and_pipes_in_their_place(name, package):
    (package / name).unlink()
    assert_refused(package, "is missing")
    os.mkfifo(package / name)
    assert_refused(package, "damaged")


@pytest.mark.parametrize("name", ["Manifest.json", SPEC, WEIGHTS])
def test_a_file_cut_at_any_length(name, package):
    whole = (package / name).read_bytes().rstrip(b"\n")
    for length in range(len(whole)):
        (package / name).write_bytes(whole[:length])
        assert_refused(package, "damaged")


def test_files_that_git_lfs_has_not_fetched(package):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64
    for name in (WEIGHTS, SPEC):
        (package / name).write_bytes(pointer)
        assert_refused(package, "git lfs pull")


@pytest.mark.parametrize("offset", [0, 65, 128, 1 << 20, (1 << 64) - 1])
def test_offsets_that_hold_no_blob(offset, package):
    edit_spec(package, lambda spec: setattr(blob(spec), "offset", offset))
    assert_refused(package, "damaged")


@pytest.mark.parametrize(
    ("place", "value"), [(68, 1), (72, 64), (76, 1 << 31), (80, 64), (80, 192), (84, 1 << 31)]
)
def test_records_that_disagree_with_the_program(place, value, package):
    data = bytearray((package / WEIGHTS).read_bytes())
    struct.pack_into("<I", data, place, value)
    (package / WEIGHTS).write_bytes(data)
    assert_refused(package, "damaged")


def test_junk_in_the_reserved_fields_of_old_files(package):
    data = bytearray((package / WEIGHTS).read_bytes())
    data[8:64], data[88:128] = b"\xaa" * 56, b"\xaa" * 40
    (package / WEIGHTS).write_bytes(data)
    assert_intact(package)


def test_no_weights_and_no_folder_for_them(tmp_path):
    package = written(models.holding(), tmp_path)
    shutil.rmtree((package / WEIGHTS).parent)
    assert list(read(package).functions) == ["main"]


def test_a_bare_specification(package):
    (weight,) = read(package / SPEC).constants()
    assert (weight.name, weight.shape) == ("layer_weight", (4, 8))
    with pytest.raises(PippinError, match="without its weights"):
        weight.array()


def test_what_is_not_an_ml_program_is_named(tmp_path):
    (tmp_path / "old.mlmodel").write_bytes(Model_pb2.Model(neuralNetwork={}).SerializeToString())
    (tmp_path / "compiled.mlmodelc").mkdir()
    (tmp_path / "model.pt").touch()
    assert_refused(tmp_path / "old.mlmodel", "older NeuralNetwork format")
    assert_refused(tmp_path / "compiled.mlmodelc", "compiled model")
    assert_refused(tmp_path / "model.pt", "not a Core ML package")
    assert_refused(tmp_path / "absent", "does not exist")
    assert_refused(tmp_path / ("long" * 100), "too long")


def test_a_newer_format(package):
    edit_spec(package, lambda spec: setattr(spec, "specificationVersion", max(Target) + 1))
    assert_refused(package, "Upgrade Pippin")


def test_parts_are_read_in_order(tmp_path):
    folder = tmp_path / "split.mlpackage"
    for number in (10, 2, 1):
        written(models.linear(number), folder, layout.part_path(folder, number).name)
    (folder / "._part1.mlpackage").touch()
    assert [model.version for model in read_parts(folder).values()] == ["1", "2", "10"]
    assert_refused(folder, "folder of packages")


def test_faults_that_are_for_check_to_report_pass_through(tmp_path):
    x, y = models.variable("0 bad", (1,) * 6), models.variable("state", (1,) * 6)
    model = models.holding()
    model.functions["main"] = models.function([x], [models.op("unheard_of", y, x=x)], [y])
    model.functions["main"].interface.inputs = []
    package = written(model, tmp_path)
    edit_spec(package, lambda spec: setattr(spec.mlProgram.functions["main"], "opset", "ios18"))
    main = read(package).functions["main"]
    assert (main.opset, main.inputs[0].name, main.inputs[0].type) == ("ios18", x.name, x.type)


def huge_tensor(spec):
    for dimension in body(spec).operations[-1].outputs[0].type.tensorType.dimensions:
        dimension.constant.size = 1 << 30


def huge_state(spec):
    array = {"shape": [1 << 30] * 2, "dataType": "FLOAT16"}
    spec.description.state.add(name="s", type={"stateType": {"arrayType": array}})


def deep_blocks(spec):
    block = body(spec)
    for _ in range(limits.NESTING + 1):
        block = block.operations.add(type="cond").blocks.add()


def deep_pipelines(spec):
    for _ in range(limits.NESTING + 1):
        spec = spec.pipeline.models.add()


def many_ops(spec):
    body(spec).MergeFromString(b"\x1a\x00" * limits.OPERATIONS)


def padded_strings(spec):
    value = body(spec).operations[0].attributes["val"]
    value.type.tensorType.dataType = "STRING"
    for dimension in value.type.tensorType.dimensions:
        dimension.constant.size = 300
    value.immediateValue.tensor.strings.values.extend(["a" * 100_000] + [""] * (300 * 300 - 1))


UNDER_A_CAP = """
import resource, sys
from pippin import PippinError
from pippin.package.reader import read

resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))
for path in sys.argv[1:]:
    try:
        read(path)
    except PippinError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_limits_hold_under_a_memory_cap(tmp_path):
    packages = []
    for edit in huge_tensor, huge_state, deep_blocks, deep_pipelines, many_ops, padded_strings:
        packages.append(written(models.linear(), tmp_path, edit.__name__))
        edit_spec(packages[-1], edit)
    for index, name in enumerate(["Manifest.json", SPEC, "Data/pippin/fill"]):
        packages.append(written(models.linear(), tmp_path, f"sparse{index}"))
        os.truncate(packages[-1] / name, 1 << 32)
    errors = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP, *packages], text=True)
    assert ["Pippin's limit is" in line for line in errors.splitlines()] == [True] * len(packages)


IMPORTS = """
import sys
{}
from pippin.package import proto, reader, summary, writer
assert {} or not {{"torch", "coremltools"}} & set(sys.modules)
from pippin.apple import coremltools
assert coremltools.proto.Model_pb2.Model is proto.Model_pb2.Model
coremltools.models.MLModel(reader.read_spec(sys.argv[1]), weights_dir=sys.argv[2])
"""


@pytest.mark.parametrize("first", ["", pytest.param("import coremltools", marks=pytest.mark.sweep)])
def test_the_protobuf_classes_load_alone_and_beside_coremltools(first, package):
    script = IMPORTS.format(first, bool(first))
    subprocess.run([sys.executable, "-c", script, package, (package / WEIGHTS).parent], check=True)
