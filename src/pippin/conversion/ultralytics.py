"""An Ultralytics model with no example: it takes an image, and gives what its predictor reads."""

from dataclasses import replace

from pippin.capture.entries import Entry
from pippin.conversion.examples import made_up_picture, with_shapes
from pippin.conversion.images import Image
from pippin.conversion.options import Options
from pippin.recipes.detectors import followed
from pippin.sources.ultralytics import image_size, swift_metadata


def ultralytics_entry(entry: Entry, options: Options) -> tuple[Entry, Options]:
    model, image = entry.model, next(iter((options.images or {}).values()), Image())
    # What follows the first result is for training.
    first = followed(model, lambda result, _: result[0] if isinstance(result, tuple) else result)
    example = made_up_picture((1, 3, *image_size(model)), image)
    entry, options = with_shapes(
        Entry(first, (example,), None, entry.dynamic_shapes), options, image
    )
    metadata = swift_metadata(model, entry.args[0].shape[-2:])
    names_classes = type(model).__name__.startswith(("Classification", "SemanticSegmentation"))
    return entry, replace(
        options,
        inputs=options.inputs or {"x": "image"},
        images=options.images or {"x": image},
        labels=model.names if names_classes and options.labels is None else options.labels,  # type: ignore[union-attr]
        metadata=metadata | dict(options.metadata or {}),
    )
