import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pippin.package import bits, constant
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.reader import read
from pippin.package.types import DType, Target
from pippin.package.weights import CODES, MappedConstant
from pippin.package.writer import write
from tests.package.models import WEIGHTS, holding, written

SUB_BYTE = [dtype for dtype in DType if dtype.bits < 8]


def random_array(dtype, shape):
    low = -(1 << dtype.bits - 1) if dtype.numpy.kind == "i" else 0
    span = 100 if dtype.is_float else 1 << dtype.bits
    return np.random.default_rng(0).integers(low, low + span, shape).astype(dtype.numpy)


def stored(package):
    return [op.operand("x") for op in read(package).functions["main"].block.operations[:-1]]


@pytest.mark.parametrize("dtype", SUB_BYTE, ids=str)
@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 101])
def test_packing_is_one_bit_stream(dtype, count):
    elements = random_array(dtype, count)
    stream = np.unpackbits(elements.view(np.uint8)[:, None], axis=1, bitorder="little")
    expected = np.packbits(stream[:, : dtype.bits], bitorder="little")
    np.testing.assert_array_equal(bits.pack(elements, dtype), expected, strict=True)
    np.testing.assert_array_equal(bits.unpack(expected, dtype, count), elements, strict=True)


@pytest.mark.parametrize(("dtype", "value"), [(DType.INT4, 8), (DType.INT4, -9), (DType.UINT3, 8)])
def test_packing_never_drops_bits(dtype, value):
    with pytest.raises(ValueError, match="do not fit"):
        bits.pack(np.array([value], dtype.numpy), dtype)


def test_the_file_is_byte_for_byte_what_apples_writer_makes(tmp_path):
    from pippin.apple import coremltools

    arrays = {dtype: random_array(dtype, 101) for dtype in CODES}
    theirs = coremltools.libmilstoragepython._BlobStorageWriter(str(tmp_path / "theirs.bin"))
    for dtype, array in arrays.items():
        method = getattr(theirs, f"write_{'float' if dtype is DType.FP32 else dtype}_data")
        method(array.view(np.uint16) if dtype is DType.FP16 else array)
    del theirs, method  # Closes the file.
    package = written(holding(*map(ArrayConstant, arrays.values(), arrays)), tmp_path)
    assert (package / WEIGHTS).read_bytes() == (tmp_path / "theirs.bin").read_bytes()


@pytest.mark.parametrize("dtype", CODES, ids=str)
def test_chunks_that_end_inside_a_byte(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(constant, "CHUNK_ELEMENTS", 4)
    array = random_array(dtype, (7, 5, 3)).transpose(2, 0, 1)
    (found,) = stored(written(holding(ArrayConstant(array, dtype)), tmp_path))
    np.testing.assert_array_equal(found.array(), array, strict=True)
    np.testing.assert_array_equal(np.concatenate(list(found.chunks())), array, strict=True)
    np.testing.assert_array_equal(found.packed(), ArrayConstant(array, dtype).packed())


@pytest.mark.parametrize("dtype", DType, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 3), (2, 5)])
@pytest.mark.parametrize("target", [Target.IOS17, Target.IOS18], ids=str)
def test_where_a_constant_is_stored(dtype, shape, target, tmp_path):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape) % 2
    original = ArrayConstant(array, dtype)
    (found,) = stored(written(holding(original, target=target), tmp_path))
    in_file = dtype.bits < 8 or str(dtype) in ("fp16", "fp32", "int8", "uint8")
    in_file |= target is Target.IOS18 and str(dtype) in ("int16", "uint16", "int32", "uint32")
    assert isinstance(found, MappedConstant) == (in_file and shape == (2, 5))
    assert found.type == original.type
    assert found.array().tolist() == original.array().tolist()
    assert found.array().flags.writeable, "or torch.from_numpy would warn"


def test_equal_weights_are_stored_once_and_nearly_equal_ones_are_not(tmp_path):
    plain = np.zeros(5000, np.float32)
    first, second = plain.copy(), plain.copy()
    first[700], second[701] = 1, 1
    arrays = [plain, first, plain, second, first, -plain, plain.view(np.int32), second]
    package = written(holding(*map(ArrayConstant, arrays)), tmp_path)
    found = stored(package)
    assert [found.index(each) for each in found] == [0, 1, 0, 3, 1, 5, 6, 3]
    assert [each.array().tobytes() for each in found] == [array.tobytes() for array in arrays]
    assert (package / WEIGHTS).stat().st_size == found[6].offset + 64 + plain.nbytes


def test_a_lazy_constant_is_streamed_once_with_progress(tmp_path):
    class Lazy(Constant):
        passes = 0

        def array(self):
            raise AssertionError("the whole array was asked for")

        def chunks(self):
            self.passes += 1
            yield from np.broadcast_to(np.float16(3), (4, 2, 10))

    lazy, calls = Lazy(DType.FP16, (8, 10)), []
    write(holding(lazy, lazy), tmp_path / "m.mlpackage", lambda *call: calls.append(call))
    assert lazy.passes == 1
    assert calls == [(40, 160), (80, 160), (120, 160), (160, 160)]
    assert (stored(tmp_path / "m.mlpackage")[0].array() == 3).all()


def test_changing_a_mapped_array_leaves_the_file_alone(tmp_path):
    package = written(holding(ArrayConstant(np.ones(16, np.float32))), tmp_path)
    stored(package)[0].array()[:] = 2
    assert (stored(package)[0].array() == 1).all()


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_a_file_larger_than_memory_is_mapped(tmp_path):
    package = written(holding(ArrayConstant(np.ones(16, np.float32))), tmp_path)
    os.truncate(package / WEIGHTS, 1 << 40)
    try:
        assert (stored(package)[0].array() == 1).all()
    finally:
        (package / WEIGHTS).unlink()


STREAM = """
import sys
import numpy as np
from pippin.package.constant import ArrayConstant
from pippin.package.reader import read
from pippin.package.writer import write
from tests.package.models import holding

def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10

before = peak()
rows = np.broadcast_to(np.float32(1), (1 << 14, 1 << 11))
one_row = np.broadcast_to(np.float32(2), (1, 1 << 14, 1 << 11))
write(holding(ArrayConstant(rows), ArrayConstant(one_row)), sys.argv[1] + "/a.mlpackage")
model = read(sys.argv[1] + "/a.mlpackage")
assert all(chunk.max() == 1 for chunk in model.constants()[0].chunks())
write(model, sys.argv[1] + "/b.mlpackage")
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_while_256_megabytes_stream_through(tmp_path):
    command = [sys.executable, "-c", STREAM, tmp_path]
    growth = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    assert int(growth) < 48
