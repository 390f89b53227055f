"""Every format, on every kind of weight, decoded by coremltools and by the runtime."""

import numpy as np
import pytest
import torch

import pippin
from pippin.apple import coremltools
from pippin.compression import Compressed, Compression
from pippin.compression.encoded import Calibrated, Encoded
from pippin.compression.kmeans import cluster_rows
from pippin.compression.storage import Scratch
from pippin.compression.weights import find_weights
from pippin.package.constant import CHUNK_ELEMENTS, ArrayConstant, Constant
from pippin.package.reader import read
from pippin.package.types import DType, Target
from pippin.package.writer import write
from tests.compression.helpers import apple_decoded, decompressed, mlp, sqnr
from tests.support.sketch import Sketch

LEAST_DB = {"int8": 40, "int4": 18, "palette8": 38, "palette6": 29, "palette4": 18, "palette2": 8}


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def users_of(weights, target=Target.IOS18):
    """A model whose ops take these weights. Only the weights need make sense."""
    sketch = Sketch(target)
    x = sketch.input("fp16[1, 64]")
    for op_type, parameter, values, others in weights:
        operands = {"x": x, **others, parameter: ArrayConstant(values)}
        getattr(sketch, op_type)("fp16[1, 64]", **operands)
    return sketch.returning(sketch.relu("fp16[1, 64]", x=x))


def encoded(values, name, kind=Encoded, **options):
    (weight,) = find_weights([users_of([("linear", "weight", values, {})])])
    format = Compression(name, **options).resolve(name).sized_for(weight)
    return kind(weight, format, Scratch(), *[None] * (kind is Calibrated))


def apple_op(weight, target):
    """The op as coremltools' builder makes it, which checks its types and shapes."""
    mil = pippin.apple.mil
    op_type, inputs = weight.operation

    def value(constant):
        builtin = mil.types.string_to_builtin(constant.dtype.value)
        return constant.array().astype(mil.types.nptype_from_builtin(builtin))[()]

    with mil.Function({}, opset_version=coremltools.target(target)):
        return getattr(mil.Builder, op_type)(**{k: value(v) for k, v in inputs.items()}).op


KINDS = [
    ("linear", "weight", normal(48, 64), {}),
    ("linear", "weight", normal(37, 101, dtype=np.float32), {}),
    ("conv", "weight", normal(32, 64, 3, 2), {}),
    ("conv", "weight", normal(16, 64, 3, 1, 2), {}),
    ("conv_transpose", "weight", normal(64, 32, 3), {}),
    ("matmul", "y", normal(64, 48), {}),
    ("matmul", "y", normal(3, 64, 48), {}),
    ("matmul", "y", normal(3, 48, 64), {"transpose_y": True}),
    ("matmul", "x", normal(64, 48), {"transpose_x": True}),
    ("gather", "x", normal(4, 32, 64), {}),
]


@pytest.mark.parametrize("name", LEAST_DB)
@pytest.mark.parametrize("target", [Target.IOS17, Target.IOS18], ids=str)
def test_coremltools_decodes_the_values_that_we_mean(name, target):
    format = Compression(name).resolve(name)
    weights = find_weights([users_of(KINDS, max(target, format.first_target))])
    assert len(weights) == len(KINDS)
    for weight in weights:
        sized = format.sized_for(weight)
        for each in (Encoded(weight, sized, Scratch()), Calibrated(weight, sized, Scratch(), None)):
            meant = each.dense.array()
            decoded = apple_op(each, weight.target).materialized_val_inference()
            np.testing.assert_array_equal(decoded, meant)
            assert sqnr(weight.constant.array(), meant) > LEAST_DB[name]


@pytest.mark.parametrize("name", ["int8", "int4", "palette4", "palette6"])
def test_decompress_weights_reads_our_packages(name, tmp_path):
    model, x = mlp(64, 96, 32), torch.randn(4, 64)
    report = pippin.convert(model, (x,), path=tmp_path / "small", compress=name)
    copy = decompressed(report.path, tmp_path / "dense.mlpackage")
    dense = [weight.constant.array() for weight in find_weights([read(copy)])]
    for theirs, decoded, layer in zip(dense, apple_decoded(report.path), model[::2], strict=True):
        np.testing.assert_array_equal(theirs, decoded)
        assert sqnr(layer.weight, theirs) > LEAST_DB[name] - 2
    outputs = [pippin.load(path, "portable")(x) for path in (report.path, copy)]
    assert sqnr(*outputs) > 60


@pytest.mark.parametrize("kind", [Encoded, Calibrated])
@pytest.mark.parametrize("name", ["int8", "int4", "palette4"])
def test_zeros_stay_zeros(name, kind):
    values = normal(64, 64)
    values[:16] = 0
    values[20, :32] = 1e-7
    decoded = encoded(values, name, kind).dense.array()
    assert not decoded[:16].any()
    assert sqnr(values, decoded) > LEAST_DB[name]


@pytest.mark.parametrize(("width", "block"), [(64, 32), (80, 40), (101, 101), (24, 24)])
def test_blocks_grow_until_they_divide_the_width(width, block):
    assert encoded(normal(64, width), "int4").format.name == f"int4/{block}"


def test_int4_takes_a_scale_and_an_offset_for_each_block():
    weight = encoded(normal(64, 256), "int4", block_size=64)
    _, inputs = weight.operation
    assert [str(each.type) for each in inputs.values()] == [
        "int4[64, 256]",
        "fp16[64, 4]",
        "int4[64, 4]",
    ]
    assert weight.format.nbytes(weight.weight) == sum(each.nbytes for each in inputs.values())


def test_k_means_comes_close_to_the_optimum_with_heavy_tails():
    from coremltools._deps import _kmeans1d

    values = torch.from_numpy(np.random.default_rng(0).standard_t(4, (12, 4000))).float()
    errors = torch.zeros(2)
    for row, centres in zip(values, cluster_rows(values, 16, None), strict=True):
        best = torch.tensor(_kmeans1d.cluster(row.numpy(), 16).centroids)
        errors += (row[:, None, None] - torch.stack([centres, best])).square().amin(2).sum(0)
    assert errors[0] < 1.04 * errors[1]


class StreamOnly(Constant):
    def array(self):
        raise AssertionError("the whole weight was asked for")

    def chunks(self):
        for rows in self.row_ranges():
            yield normal(rows.stop - rows.start, self.shape[1])


@pytest.mark.parametrize("name", ["int4", "palette4"])
def test_plain_rounding_streams(name, tmp_path):
    weight = StreamOnly(DType.FP16, (3 * CHUNK_ELEMENTS // 2000, 1000))
    sketch = Sketch()
    x, rows = sketch.input("fp16[1, 1000]"), weight.shape[0]
    result = sketch.linear(f"fp16[1, {rows}]", x=x, weight=weight, bias=normal(rows))
    (model,) = Compressed([sketch.returning(result)], Compression(name, method="round")).models
    write(model, tmp_path / "m.mlpackage")

    codes = max(model.constants(), key=lambda constant: constant.size)
    assert max(chunk.size for chunk in codes.chunks()) <= CHUNK_ELEMENTS
    (decoded,) = apple_decoded(tmp_path / "m.mlpackage")
    assert sqnr(np.concatenate(list(weight.chunks())), decoded) > LEAST_DB[name]


def test_a_late_infinity_is_named():
    values = normal(600, 64)
    values[-1, 0] = np.inf
    with pytest.raises(pippin.PippinError, match="infinite or NaN"):
        encoded(values, "int4").dense.array()
