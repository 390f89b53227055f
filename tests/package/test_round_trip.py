"""Other people's packages, read and written again, must say the same thing in the same form."""

import numpy as np
import pytest

from pippin.package.proto import MIL_pb2
from pippin.package.reader import read, read_spec
from pippin.package.text import program_text
from pippin.package.writer import write
from tests.package.models import files
from tests.support.apple import read_back
from tests.support.conformance import conformance_cases
from tests.support.shared import shared


def block_form(block, constants):
    """A block's ops, with each const op in the place of its name and without blob offsets."""

    def value_form(value):
        value = MIL_pb2.Value.FromString(value.SerializeToString())
        if value.HasField("blobFileValue"):
            value.blobFileValue.offset = 0
        return value

    def binding_form(binding):
        if binding.HasField("value"):
            return "literal", value_form(binding.value)
        return constants.get(binding.name, binding.name)

    form = [list(block.inputs)]
    for op in block.operations:
        attributes = {key: value_form(op.attributes[key]) for key in op.attributes}
        assert attributes.pop("name").immediateValue.tensor.strings.values[0]
        if op.type == "const":
            constants[op.outputs[0].name] = attributes["val"], op.outputs[0].type
            continue
        inputs = {key: list(map(binding_form, op.inputs[key].arguments)) for key in op.inputs}
        blocks = [block_form(nested, dict(constants)) for nested in op.blocks]
        form.append((op.type, inputs, attributes, list(op.outputs), blocks))
    return [*form, [constants.get(name, name) for name in block.outputs]]


def program_form(spec):
    return {
        (name, function.opset, opset): (list(function.inputs), block_form(block, {}))
        for name, function in spec.mlProgram.functions.items()
        for opset, block in function.block_specializations.items()
    }


def values(model):
    return [
        operand.array().tobytes()
        for function in model.functions.values()
        for op in function.block.walk()
        for operand in op.operands()
        if hasattr(operand, "array")
    ]


def assert_round_trip(original, folder):
    copy, second = (folder / f"{original.stem}.{name}.mlpackage" for name in ("copy", "second"))
    write(read(original), copy)
    theirs, ours = read_spec(original), read_spec(copy)
    assert ours.specificationVersion == theirs.specificationVersion
    theirs.description.metadata.SetInParent()
    assert ours.description == theirs.description
    assert program_form(ours) == program_form(theirs)
    assert values(read(copy)) == values(read(original))
    write(read(original), second)
    assert files(second) == files(copy)
    return copy


def one_case_of_each_form():
    special = ("constexpr_", "reshape_like", "while_loop", "cond", "list_", "write_state", "quant")
    cases = conformance_cases()
    chosen = {(case.op, case.target): case for case in cases if case.op.startswith(special)}
    return dict.fromkeys([*chosen.values(), *cases[::40]])


@pytest.mark.parametrize(
    "cases", [one_case_of_each_form, pytest.param(conformance_cases, marks=pytest.mark.sweep)]
)
def test_apples_op_tests(cases, tmp_path):
    for case in cases():
        copy = assert_round_trip(case.materialise(tmp_path), tmp_path)
        # coremltools writes tensors of unknown rank, but cannot load them.
        if "[...]" not in program_text(read(copy)):
            read_back(copy)


@pytest.mark.parametrize(
    "pattern", ["*-pruned-int8", "*-6bit", pytest.param("*", marks=pytest.mark.sweep)]
)
def test_published_packages(pattern, tmp_path):
    packages = list(shared("packages", "complete").glob(f"{pattern}.mlpackage"))
    assert packages
    for package in packages:
        read_back(package)
        read_back(assert_round_trip(package, tmp_path))


@pytest.fixture(scope="module")
def ct():
    from pippin.apple import coremltools

    return coremltools


def converted(ct, folder, shapes, name="theirs", **options):
    """What coremltools writes for a small program, with None for each flexible size."""
    from coremltools.converters.mil import Builder as mb
    from coremltools.converters.mil.mil import get_new_symbol

    shape = [size or get_new_symbol() for size in shapes]

    @mb.program([mb.TensorSpec(shape)], opset_version=ct.target.iOS18)
    def program(x):
        return mb.mul(x=x, y=np.full((1, 3, 1, 1)[: len(shape)], 2, np.float32), name="y")

    model = ct.convert(
        program,
        minimum_deployment_target=ct.target.iOS18,
        pass_pipeline=ct.PassPipeline.EMPTY,
        **options,
    )
    model.save(str(folder / f"{name}.mlpackage"))
    return folder / f"{name}.mlpackage"


@pytest.mark.parametrize("labels", [["cat", "élan", "dog"], [5, 6, 1 << 40]])
def test_classifier(ct, labels, tmp_path):
    package = converted(ct, tmp_path, (1, 3), classifier_config=ct.ClassifierConfig(labels))
    read_back(assert_round_trip(package, tmp_path))
    main = read(package).functions["main"]
    assert main.block.operations[-1].literal("classes") == labels
    assert [feature.kind for feature in main.interface.outputs] == ["scalar", "dictionary"]


@pytest.mark.parametrize("kind", ["ImageType", "TensorType"])
@pytest.mark.parametrize("flexibility", ["ranges", "enumerated"])
def test_flexible_inputs(ct, kind, flexibility, tmp_path):
    if flexibility == "ranges":
        expected = ((1, 1), (3, 3), (4, 9), (6, 6))
        shape = (1, 3, ct.RangeDim(4, 9), 6)
    else:
        expected = ((1, 3, 4, 6), (1, 3, 8, 6))
        shape = ct.EnumeratedShapes(list(expected))
    inputs = [getattr(ct, kind)("x", shape)]
    package = converted(ct, tmp_path, (1, 3, None, 6), inputs=inputs)
    read_back(assert_round_trip(package, tmp_path))
    (feature,) = read(package).functions["main"].interface.inputs
    assert (feature.shape, getattr(feature, flexibility)) == ((1, 3, 4, 6), expected)


def test_several_functions(ct, tmp_path):
    functions = ct.utils.MultiFunctionDescriptor()
    for name, rows in {"wide": 4, "narrow": 1}.items():
        functions.add_function(str(converted(ct, tmp_path, (rows, 3), name)), "main", name)
    functions.default_function_name = "narrow"
    package = tmp_path / "both.mlpackage"
    ct.utils.save_multifunction(functions, str(package))
    assert set(read_back(assert_round_trip(package, tmp_path)).functions) == {"wide", "narrow"}
    assert read(package).default_function == "narrow"
