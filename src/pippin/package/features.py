"""Interfaces to and from the protobuf model description."""

from typing import Any

from pippin.errors import PippinError
from pippin.package import limits
from pippin.package.interface import Feature, Interface
from pippin.package.limits import Unreadable, damaged
from pippin.package.proto import FeatureTypes_pb2, Message
from pippin.package.types import DType

_ARRAY = FeatureTypes_pb2.ArrayFeatureType
_ARRAY_CODES = {
    DType.FP16: _ARRAY.FLOAT16,
    DType.FP32: _ARRAY.FLOAT32,
    DType.FP64: _ARRAY.DOUBLE,
    DType.INT8: _ARRAY.INT8,
    DType.INT32: _ARRAY.INT32,
}
_ARRAY_DTYPES = {code: dtype for dtype, code in _ARRAY_CODES.items()}
_COLOR_CODES = dict(FeatureTypes_pb2.ImageFeatureType.ColorSpace.items())
_COLORS = {code: color for color, code in _COLOR_CODES.items() if code}
_SCALAR_FIELDS = {DType.INT64: "int64Type", DType.FP64: "doubleType", DType.STRING: "stringType"}
_SCALAR_DTYPES = {field: dtype for dtype, field in _SCALAR_FIELDS.items()}


def decode_interface(description: Message) -> Interface:
    """From a `ModelDescription` or a `FunctionDescription`."""
    lists = description.input, description.output, description.state
    limits.require_within(sum(map(len, lists)), limits.FEATURES, "the number of features")
    inputs, outputs, states = ([_decode(feature) for feature in each] for each in lists)
    return Interface(
        inputs,
        outputs,
        states,
        description.predictedFeatureName,
        description.predictedProbabilitiesName,
    )


def _decode(message: Message) -> Feature:
    name, described = message.name, message.type
    fields: dict[str, Any]
    match kind := described.WhichOneof("Type"):
        case "multiArrayType":
            fields = _decode_array(name, described.multiArrayType)
        case "stateType":
            fields = _decode_array(name, described.stateType.arrayType)
        case "imageType":
            fields = _decode_image(name, described.imageType)
        case "dictionaryType":
            numbered = described.dictionaryType.HasField("int64KeyType")
            fields = {"kind": "dictionary", "dtype": DType.INT64 if numbered else DType.STRING}
        case "int64Type" | "doubleType" | "stringType":
            fields = {"kind": "scalar", "dtype": _SCALAR_DTYPES[kind]}
        case None:
            raise damaged(f"feature {name!r} has no type")
        case _:
            raise Unreadable(f"feature {name!r} is a {kind}, which no ML Program takes or gives.")
    feature = Feature(
        name, optional=described.isOptional, description=message.shortDescription, **fields
    )
    for shape in (feature.shape, *(feature.enumerated or ())):
        if any(size < 0 for size in shape):
            raise damaged(f"feature {name!r} has a negative size")
        limits.require_shape(shape)
    return feature


def _decode_array(name: str, array: Message) -> dict[str, Any]:
    if array.dataType not in _ARRAY_DTYPES:
        raise damaged(f"feature {name!r} has the unknown element type {array.dataType}")
    fields: dict[str, Any] = {"dtype": _ARRAY_DTYPES[array.dataType], "shape": tuple(array.shape)}
    if array.HasField("shapeRange"):
        fields["ranges"] = tuple(map(_bounds, array.shapeRange.sizeRanges))
    if array.HasField("enumeratedShapes"):
        fields["enumerated"] = tuple(tuple(each.shape) for each in array.enumeratedShapes.shapes)
    if default := array.WhichOneof("defaultOptionalValue"):
        fields["default"] = getattr(array, default)
    return fields


def _decode_image(name: str, image: Message) -> dict[str, Any]:
    if image.colorSpace not in _COLORS:
        raise damaged(f"image {name!r} has the unknown color space {image.colorSpace}")
    color = _COLORS[image.colorSpace]
    channels = 3 if color in ("RGB", "BGR") else 1
    fields: dict[str, Any] = {
        "kind": "image",
        "color": color,
        "dtype": DType.FP16 if color == "GRAYSCALE_FLOAT16" else DType.FP32,
        "shape": (1, channels, image.height, image.width),
    }
    if image.HasField("imageSizeRange"):
        height, width = image.imageSizeRange.heightRange, image.imageSizeRange.widthRange
        fields["ranges"] = ((1, 1), (channels, channels), _bounds(height), _bounds(width))
    if image.HasField("enumeratedSizes"):
        sizes = image.enumeratedSizes.sizes
        fields["enumerated"] = tuple((1, channels, size.height, size.width) for size in sizes)
    return fields


def _bounds(size_range: Message) -> tuple[int, int]:
    return size_range.lowerBound, size_range.upperBound


def encode_interface(interface: Interface, description: Message) -> None:
    """Into a `ModelDescription` or a `FunctionDescription`."""
    for features, messages in (
        (interface.inputs, description.input),
        (interface.outputs, description.output),
        (interface.states, description.state),
    ):
        for feature in features:
            messages.add(
                name=feature.name,
                shortDescription=feature.description,
                type={"isOptional": feature.optional}
                | _encode_type(feature, is_state=features is interface.states),
            )
    description.predictedFeatureName = interface.predicted_label
    description.predictedProbabilitiesName = interface.predicted_probabilities


def _encode_type(feature: Feature, is_state: bool) -> dict[str, Any]:
    match feature.kind:
        case "image":
            return {"imageType": _encode_image(feature)}
        case "scalar":
            return {_SCALAR_FIELDS[feature.dtype]: {}}
        case "dictionary":
            key = "stringKeyType" if feature.dtype is DType.STRING else "int64KeyType"
            return {"dictionaryType": {key: {}}}
    array = _encode_array(feature)
    return {"stateType": {"arrayType": array}} if is_state else {"multiArrayType": array}


def _encode_array(feature: Feature) -> dict[str, Any]:
    if feature.dtype not in _ARRAY_CODES:
        raise PippinError(
            f"{feature.name!r} is {feature.dtype}, which Core ML cannot take or give. Cast it to"
            " fp16, fp32 or int32."
        )
    array = {"shape": feature.shape, "dataType": _ARRAY_CODES[feature.dtype]}
    if feature.ranges is not None:
        array["shapeRange"] = {"sizeRanges": [_size_range(*bounds) for bounds in feature.ranges]}
    if feature.enumerated is not None:
        array["enumeratedShapes"] = {"shapes": [{"shape": shape} for shape in feature.enumerated]}
    if feature.default is not None:
        # Core ML's validator wants the field that matches the element type.
        if feature.dtype.is_integer:
            array["intDefaultValue"] = int(feature.default)
        else:
            wide = feature.dtype is DType.FP64
            array["doubleDefaultValue" if wide else "floatDefaultValue"] = feature.default
    return array


def _encode_image(feature: Feature) -> dict[str, Any]:
    image = {"colorSpace": _COLOR_CODES[feature.color], **_image_size(feature.shape)}
    if feature.ranges is not None:
        height, width = (_size_range(*bounds) for bounds in feature.ranges[-2:])
        image["imageSizeRange"] = {"heightRange": height, "widthRange": width}
    if feature.enumerated is not None:
        image["enumeratedSizes"] = {"sizes": [_image_size(shape) for shape in feature.enumerated]}
    return image


def _image_size(shape: tuple[int, ...]) -> dict[str, int]:
    return {"height": shape[-2], "width": shape[-1]}


def _size_range(lower: int, upper: int) -> dict[str, int]:
    return {"lowerBound": lower, "upperBound": upper}
