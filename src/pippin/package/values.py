"""Types and inline values to and from `MIL.proto`."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from pippin.package import bits, limits
from pippin.package.constant import Constant
from pippin.package.limits import Unreadable, damaged
from pippin.package.proto import Message, MIL_pb2
from pippin.package.types import DictType, DType, ListType, StateType, TensorType, Type

_CODES = {dtype: MIL_pb2.DataType.Value(dtype.name.replace("FP", "FLOAT")) for dtype in DType}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}

# Every other element type is stored in the field "bytes".
_FIELDS = {
    DType.BOOL: "bools",
    DType.STRING: "strings",
    DType.FP32: "floats",
    DType.FP64: "doubles",
    DType.INT16: "ints",
    DType.UINT16: "ints",
    DType.INT32: "ints",
    DType.INT64: "longInts",
    DType.UINT64: "longInts",
}
_KINDS = {"bools": "b", "floats": "f", "doubles": "f", "ints": "iu", "longInts": "iu"}


def decode_type(message: Message) -> Type:
    match kind := message.WhichOneof("type"):
        case "tensorType":
            return _decode_tensor_type(message)
        case "stateType":
            return StateType(_decode_tensor_type(message.stateType.wrappedType))
        case "listType":
            length = _decode_size(message.listType.length)
            limits.require_shape([length])
            return ListType(_decode_tensor_type(message.listType.type), length)
        case "dictionaryType":
            entry = message.dictionaryType
            return DictType(*map(_decode_tensor_type, (entry.keyType, entry.valueType)))
        case None:
            raise damaged("a value has no type")
    raise Unreadable(f"it has a value of {kind}, which no Core ML op takes or gives.")


def _decode_tensor_type(message: Message) -> TensorType:
    tensor = message.tensorType
    if tensor.dataType not in _DTYPES:
        if tensor.dataType and tensor.dataType in MIL_pb2.DataType.values():
            name = MIL_pb2.DataType.Name(tensor.dataType).lower()
            raise Unreadable(f"it has a tensor of {name}, which no Core ML op takes or gives.")
        raise damaged(f"a tensor has the unknown element type {tensor.dataType}")
    dtype, dimensions = _DTYPES[tensor.dataType], tensor.dimensions
    limits.require_within(len(dimensions), limits.RANK, "the rank of a tensor")
    if tensor.rank < 0 or any(dimension.unknown.variadic for dimension in dimensions):
        return TensorType(dtype, (), ranked=False)
    if tensor.rank != len(dimensions):
        raise damaged(f"a tensor of rank {tensor.rank} has {len(dimensions)} sizes")
    shape = tuple(map(_decode_size, dimensions))
    limits.require_shape(shape)
    return TensorType(dtype, shape)


def _decode_size(dimension: Message) -> int | None:
    return dimension.constant.size if dimension.HasField("constant") else None


def decode_elements(tensor: Message, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
    """The array that a `TensorValue` of any type but string holds."""
    count = math.prod(shape)
    field = tensor.WhichOneof("value")
    stored = getattr(tensor, field).values if field else ()
    if field == "bytes" and dtype is not DType.BOOL:
        fits = len(stored) == (count * dtype.bits + 7) // 8
    else:
        fits = len(stored) == count and (not count or dtype.numpy.kind in _KINDS.get(field, ""))
    if not fits:
        raise damaged(f"a constant of type {TensorType(dtype, shape)} holds other data")
    if field != "bytes":
        try:
            with np.errstate(over="raise"):
                return np.fromiter(stored, dtype.numpy, count).reshape(shape)
        except (OverflowError, FloatingPointError):
            raise damaged(f"a constant holds a number that does not fit {dtype}") from None
    packed = np.frombuffer(bytearray(stored), np.uint8)
    flat = bits.unpack(packed, dtype, count) if dtype.bits < 8 else packed.view(dtype.numpy)
    return flat.reshape(shape)


@lru_cache(maxsize=4096)
def encode_type(value_type: Type) -> Message:
    """A shared `ValueType`: copy it, never change it."""
    match value_type:
        case TensorType(dtype, shape, ranked):
            sizes = list(map(_encode_size, shape)) if ranked else [{"unknown": {"variadic": True}}]
            tensor = {"dataType": _CODES[dtype], "rank": len(sizes), "dimensions": sizes}
            return MIL_pb2.ValueType(tensorType=tensor)
        case StateType(wrapped):
            return MIL_pb2.ValueType(stateType={"wrappedType": encode_type(wrapped)})
        case ListType(element, length):
            fields = {"type": encode_type(element), "length": _encode_size(length)}
            return MIL_pb2.ValueType(listType=fields)
        case DictType(key, value):
            fields = {"keyType": encode_type(key), "valueType": encode_type(value)}
            return MIL_pb2.ValueType(dictionaryType=fields)


def _encode_size(size: int | None) -> dict[str, Any]:
    return {"unknown": {}} if size is None else {"constant": {"size": size}}


def encode_inline(constant: Constant, value: Message) -> None:
    value.type.CopyFrom(encode_type(constant.type))
    tensor = value.immediateValue.tensor
    if constant.dtype in _FIELDS:
        field = getattr(tensor, _FIELDS[constant.dtype])
        field.SetInParent()
        field.values.extend(constant.array().ravel().tolist())
    else:
        tensor.bytes.values = constant.packed().tobytes()


def encode_list(constant: Constant, value: Message) -> None:
    """A vector as a list of scalars."""
    element = TensorType(constant.dtype, ())
    value.type.CopyFrom(encode_type(ListType(element, constant.size)))
    for item in constant.array().tolist():
        tensor = {_FIELDS[constant.dtype]: {"values": [item]}}
        value.immediateValue.list.values.add(
            type=encode_type(element), immediateValue={"tensor": tensor}
        )


_STRING_TYPE = encode_type(TensorType(DType.STRING, ()))


def encode_string(text: str, value: Message) -> None:
    value.type.CopyFrom(_STRING_TYPE)
    value.immediateValue.tensor.strings.values.append(text)
