"""The metadata with which Xcode previews a segmenter or a depth estimator."""

import json

from pippin.conversion.classifier import class_names
from pippin.errors import PippinError
from pippin.options import Labels, Preview
from pippin.package.metadata import PREVIEW_PARAMETERS, PREVIEW_TYPE, PREVIEW_TYPES
from pippin.package.program import Function, Model, tensor_type


def segments(function: Function) -> bool:
    """Whether the first output has a class, or a score for each class, at each pixel."""
    found = tensor_type(function.block.outputs[0])
    is_map = len(found.shape) >= 2 and 1 not in found.shape[-2:]
    is_image = function.interface.outputs[0].kind == "image"
    takes_image = any(each.kind == "image" for each in function.interface.inputs)
    is_of_classes = len(found.shape) >= 3 or not found.dtype.is_float
    return is_map and (is_image or (takes_image and is_of_classes))


def add_preview(model: Model, preview: Preview, labels: Labels | None) -> None:
    function = model.functions[model.default_function]
    if not any(each.kind == "image" for each in function.interface.inputs):
        raise PippinError("Xcode previews only a model that takes an image. Pass images too.")
    model.user_metadata.setdefault(PREVIEW_TYPE, PREVIEW_TYPES[preview])
    if preview == "depth":
        if labels is not None:
            raise PippinError("Leave out labels: depth has none.")
        return
    if labels is None:
        raise PippinError("A segmenter's preview needs the names of its classes. Pass labels too.")
    names = list(map(str, class_names(labels).array().tolist()))
    found = tensor_type(function.block.outputs[0])
    channels = found.shape[-3] if len(found.shape) > 2 and found.dtype.is_float else 1
    if channels not in (1, len(names)):
        name = function.interface.outputs[0].name
        raise PippinError(f"There are {len(names)} labels, and {name} scores {channels} classes.")
    model.user_metadata.setdefault(PREVIEW_PARAMETERS, json.dumps({"labels": names}))
