"""An Ultralytics model with no example: it takes an image, and gives what its predictor reads."""

from dataclasses import replace
from typing import Any

from pippin.capture.entries import Entry
from pippin.conversion.examples import picture_for, with_shapes
from pippin.conversion.images import Image
from pippin.conversion.options import Options
from pippin.recipes.detectors import followed
from pippin.sources.ultralytics import image_size, swift_metadata


def ultralytics_entry(entry: Entry, options: Options) -> tuple[Entry, Options]:
    model: Any = entry.model
    inputs, images = options.inputs or {"x": "image"}, dict(options.images or {})
    image = images.pop("x", None) or images.pop(inputs.get("x", ""), None) or Image()
    # What follows the first result is for training.
    first = followed(model, lambda result, _: result[0] if isinstance(result, tuple) else result)
    example = picture_for(model, image_size(model), image)
    entry, options = with_shapes(
        Entry(first, (example,), None, entry.dynamic_shapes), options, image
    )
    metadata = swift_metadata(model, entry.args[0].shape[-2:])
    names_classes = type(model).__name__.startswith(("Classification", "SemanticSegmentation"))
    return entry, replace(
        options,
        inputs=inputs,
        images={"x": image, **images},
        labels=model.names if names_classes and options.labels is None else options.labels,
        metadata=metadata | dict(options.metadata or {}),
    )
