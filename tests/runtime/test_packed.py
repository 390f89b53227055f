"""Weights that stay packed give what their decoded values would."""

import numpy as np
import pytest
import torch

from pippin.errors import PippinError
from pippin.package.constant import ArrayConstant
from pippin.package.types import DType
from pippin.runtime import from_model, packed
from pippin.runtime.weights import Store
from tests.support.sketch import Sketch

pytestmark = pytest.mark.skipif(not packed._HAS_KERNELS, reason="this PyTorch lacks the kernels")
OUTPUTS, INPUTS = 300, 256
FORMATS = [
    (code, grid, has_offset)
    for code in ("int4", "uint4", "int8", "uint8")
    for grid, has_offset in [((OUTPUTS, 8), True), ((OUTPUTS, 1), False), ((1, 4), False)]
]


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    monkeypatch.setattr(packed, "_PIECE_OUTPUTS", 128)
    monkeypatch.setattr("pippin.package.constant.CHUNK_ELEMENTS", 50 * INPUTS)


@pytest.fixture
def never_decoded(monkeypatch):
    decoded = Store.decoded
    monkeypatch.setattr(Store, "decoded", lambda *given: decoded(*given[:3], pytest.fail))


def quantized(sketch, code, grid, has_offset, trailing=(), size=0.02):
    """The op's result, and its exact values."""
    random, dtype = np.random.default_rng(0), DType(code)
    lowest = -(1 << dtype.bits - 1) if code[0] == "i" else 0
    data, offset = (
        random.integers(lowest, lowest + (1 << dtype.bits), shape).astype(dtype.numpy)
        for shape in ((OUTPUTS, INPUTS), grid)
    )
    scale = (random.uniform(-size, size, grid)).astype(np.float16)

    def spread(table):
        return np.kron(table, np.ones((OUTPUTS // grid[0], INPUTS // grid[1])))

    def constant(array, dtype=None):
        return ArrayConstant(array.reshape(*array.shape, *trailing), dtype)

    result = sketch.constexpr_blockwise_shift_scale(
        f"fp16{[OUTPUTS, INPUTS, *trailing]}",
        data=constant(data, dtype),
        scale=constant(scale),
        offset=constant(offset, dtype) if has_offset else None,
    )
    return result, torch.from_numpy((data - spread(offset) * has_offset) * spread(scale))


def run(sketch, output, x):
    return from_model(sketch.returning(output)).run({"input0": x})[output.name]


def assert_near(found, wanted):
    torch.testing.assert_close(found.double(), wanted, rtol=1e-3, atol=1e-5 * wanted.std().item())


@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_products(format, rows, never_decoded):
    torch.manual_seed(0)
    sketch, x, bias = Sketch(), torch.randn(1, rows, INPUTS).half(), torch.randn(OUTPUTS).half()
    weight, values = quantized(sketch, *format)
    y = sketch.linear(
        f"fp16[1, {rows}, {OUTPUTS}]", x=f"fp16{list(x.shape)}", weight=weight, bias=bias.numpy()
    )
    values = values.half().double() if rows == 20 else values
    assert_near(run(sketch, y, x), x.double() @ values.T + bias.double())


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_rows_are_gathered_exactly(format, never_decoded):
    sketch, places = Sketch(), torch.tensor([[299, 0, 1], [128, 127, 1]])
    weight, values = quantized(sketch, *format)
    y = sketch.gather(f"fp16[2, 3, {INPUTS}]", x=weight, indices="int32[2, 3]")
    assert torch.equal(run(sketch, y, places), values.half()[places])
    with pytest.raises(PippinError, match="index 300 is out of range"):
        run(sketch, y, places + 1)


@pytest.mark.parametrize("stride", [1, 2])
def test_convolutions(stride, never_decoded):
    torch.manual_seed(0)
    sketch, x = Sketch(), torch.randn(1, INPUTS, 2, 4).half()
    weight, values = quantized(sketch, *FORMATS[0], trailing=(1, 1))
    wanted = torch.conv2d(x.double(), values.half().double()[..., None, None], stride=stride)
    geometry = {"strides": [stride] * 2, "pad": [0] * 4, "dilations": [1, 1]}
    y = sketch.conv(
        f"fp16{list(wanted.shape)}", x=f"fp16{list(x.shape)}", weight=weight, **geometry
    )
    assert_near(run(sketch, y, x), wanted)


def test_the_older_op_with_a_zero_point_for_each_row(never_decoded):
    sketch, random = Sketch(), np.random.default_rng(0)
    data, zeros = (random.integers(-128, 128, n, np.int8) for n in ((OUTPUTS, INPUTS), OUTPUTS))
    weight = sketch.constexpr_affine_dequantize(
        f"fp16[{OUTPUTS}, {INPUTS}]", quantized_data=data, zero_point=zeros, scale=0.125, axis=0
    )
    y = sketch.linear(f"fp16[1, {OUTPUTS}]", x=f"fp16[1, {INPUTS}]", weight=weight, bias=None)
    wanted = (data.astype(float) - zeros[:, None]).sum(1) / 8
    assert_near(run(sketch, y, torch.ones(1, INPUTS))[0], torch.from_numpy(wanted))


def test_a_weight_that_overflows_when_decoded_still_does():
    sketch = Sketch()
    weight, values = quantized(sketch, "int8", (OUTPUTS, 1), False, size=2000)
    y = sketch.linear(f"fp16[1, {OUTPUTS}]", x=f"fp16[1, {INPUTS}]", weight=weight, bias=None)
    found = run(sketch, y, torch.full((1, INPUTS), 1e-3))
    assert torch.equal(found[0].isfinite(), values.half().isfinite().all(1))


def test_an_input_of_another_width_is_refused():
    sketch = Sketch()
    weight, _ = quantized(sketch, *FORMATS[0])
    y = sketch.linear(f"fp16[?, {OUTPUTS}]", x=f"fp16[1, {2 * INPUTS}]", weight=weight, bias=None)
    with pytest.raises(PippinError, match=r"x has shape \(1, 512\)"):
        run(sketch, y, torch.ones(1, 2 * INPUTS))
