"""Makes a detector the pipeline that Vision turns into recognized objects."""

from dataclasses import replace

from pippin.capture.entries import Entry
from pippin.conversion.classifier import class_names
from pippin.conversion.edits import Chain
from pippin.conversion.examples import picture_for, with_shapes
from pippin.conversion.images import IMAGENET, Image
from pippin.conversion.options import Options
from pippin.errors import PippinError
from pippin.package.pipelines import add_suppression
from pippin.package.program import Model, Variable
from pippin.package.suppression import Suppression
from pippin.package.types import DType
from pippin.recipes.detector_libraries import known_detector
from pippin.recipes.detectors import (
    BOXES,
    SCORES,
    Detector,
    detector_entry,
    only_image,
    padded_classes,
)
from pippin.sources.ultralytics import is_ultralytics, swift_metadata

INPUT = "image"

_USUAL = Detector(iou_threshold=0.45, confidence_threshold=0.25, per_class=True)


def as_detector(entry: Entry, options: Options) -> tuple[Entry, Options]:
    """The network that gives candidates, and options whose `detector` leaves nothing out."""
    options.forbid(("outputs", "preview"), "Vision reads a detector's own two outputs")
    chosen = options.detector if isinstance(options.detector, Detector) else Detector()
    chosen = chosen.over(Detector(options.labels))
    known = None if chosen.decode else known_detector(entry.model)
    if known is None and chosen.labels is None:
        raise PippinError(
            f"Pippin does not know {type(entry.model).__name__} as a detector. Describe it with"
            " detector=pippin.Detector(labels, ...), or give the command --labels."
        )
    image = IMAGENET if known and known.is_normalized else Image()
    image = next(iter(options.images.values())) if options.images else image
    args, kwargs = entry.example()
    if known:
        chosen = chosen.over(known.detector)
        # An image processor adds this mask, which hides nothing.
        kwargs = {k: x for k, x in kwargs.items() if not (k == "pixel_mask" and x.all())}
        args = args if args or kwargs else (picture_for(known.model, known.size, image),)
        entry = replace(entry, model=known.model, args=args, kwargs=kwargs)
    entry, options = with_shapes(entry, options, image)
    example = only_image(*entry.example())
    found = detector_entry(entry, chosen)
    labels = _labels(chosen, found.classes, bool(known and known.has_background))
    metadata = {}
    if is_ultralytics(entry.model):
        metadata = swift_metadata(entry.model, example.shape[-2:]) | {"task": "detect"}
    return found, replace(
        options,
        detector=replace(chosen.over(_USUAL), labels=labels),
        labels=None,
        images={INPUT: image} if known or options.images else None,
        metadata=metadata | dict(options.metadata or {}),
    )


def detector_image(entry: Entry, options: Options) -> Image:
    """The one that was chosen, or else the default if the example bears it out."""
    if options.images:
        return options.images[INPUT]
    example = only_image(*entry.example())
    if example.is_floating_point() and ((example < 0) | (example > 1)).any():
        raise PippinError(
            f"The example goes from {example.min():.3g} to {example.max():.3g}, so the model may"
            ' not take pixels from 0 to 1. Say how it scales them: images={"image": '
            "pippin.Image(scale, bias)} (--image)."
        )
    return Image()


def _labels(detector: Detector, classes: int, has_background: bool) -> list[str]:
    given = range(classes) if detector.labels is None else detector.labels
    labels = list(map(str, class_names(given).array().tolist()))
    if has_background and len(labels) == classes - 1:
        labels.insert(0, "__background__")
    if len(labels) != classes:
        raise PippinError(
            f"There are {len(labels)} labels, and the model scores {classes} classes."
        )
    return labels


def add_detector(model: Model, detector: Detector) -> None:
    """Makes the finished network the first stage of a pipeline."""
    if list(model.functions) != ["main"] or model.functions["main"].interface.states:
        raise PippinError(
            "A detector's pipeline has one function and no state, and this model needs"
            f" {'state' if len(model.functions) == 1 else 'a function for each size'}. Convert it"
            " for one size at a time, or leave out detector."
        )
    function = model.functions["main"]
    for index, output in enumerate(function.block.outputs):
        assert isinstance(output, Variable)
        chain = Chain(function, output)
        chain.cast(DType.FP32)
        name = chain.names.claim(f"raw_{output.name}")
        chain.end_as_output(index, name)
        feature = function.interface.outputs[index]
        function.interface.outputs[index] = replace(feature, name=name, dtype=DType.FP32)
    labels = list(map(str, detector.labels or ()))
    spare = class_names([*labels, *map(str, range(len(labels), padded_classes(len(labels))))])
    scores, boxes = (feature.name for feature in function.interface.outputs)
    suppression = Suppression(
        scores,
        boxes,
        SCORES,
        BOXES,
        "iouThreshold",
        "confidenceThreshold",
        float(detector.iou_threshold or 0),
        float(detector.confidence_threshold or 0),
        bool(detector.per_class),
        tuple(spare.array().tolist()),
    )
    add_suppression(model, suppression)
    # Apps split this at its commas.
    classes = ",".join(label.replace(",", ";") for label in labels)
    model.user_metadata.setdefault("classes", classes)
