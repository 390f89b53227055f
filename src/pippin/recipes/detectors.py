"""An object detector, as the network that Core ML's suppression stage can follow."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from types import MethodType
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import ExportedProgram

from pippin.capture import nesting
from pippin.capture.api import trace_input
from pippin.capture.entries import Entry
from pippin.capture.state.unchanged import unchanged
from pippin.capture.trace_input import Method, owner_of, require_evaluation_mode, signature_of
from pippin.errors import PippinError, require_choice, summary
from pippin.options import BoxFormat, Labels
from pippin.package.suppression import CLASS_MULTIPLE

SCORES, BOXES = "confidence", "coordinates"

_DECODE = "Pass pippin.Detector(labels, decode=lambda result: (scores, boxes))."
_FEWEST_CANDIDATES = 1000
# Fewer boxes than this may all look like corners by chance.
_MANY = 16


@dataclass(frozen=True)
class Detector:
    """How to read a detector's result. What is left out is as the model's own library has it.

    Args:
        labels: The name of each class.
        decode: From the model's result to its scores, from 0 to 1 and of shape (N, classes), and
            its boxes, of shape (N, 4) or (N, classes, 4). They may have a batch axis of one. It
            is not needed if they are the model's outputs, apart or joined as YOLO joins them, or
            for a dict of boxes, scores and labels.
        box_format: Centre and size (the default), two corners, or the top left corner and size.
        in_pixels: Whether boxes are in pixels, and not in fractions of the image.
        iou_threshold: A box that overlaps a better one by more is dropped. By default 0.45.
        confidence_threshold: A box with a lower score is dropped. By default 0.25.
        per_class: Whether only boxes of one class suppress each other. By default they do.
        top_k: Take this many of the best pairs of box and class, so that a box may be found under
            several labels. By default each box is taken once, under its best.
    """

    labels: Labels | None = None
    _: KW_ONLY
    decode: Callable[[Any], tuple[Tensor, Tensor]] | None = None
    box_format: BoxFormat | None = None
    in_pixels: bool | None = None
    iou_threshold: float | None = None
    confidence_threshold: float | None = None
    per_class: bool | None = None
    top_k: int | None = None

    def __post_init__(self) -> None:
        if self.box_format is not None:
            require_choice("box_format", self.box_format, get_args(BoxFormat))
        for name in ("iou_threshold", "confidence_threshold"):
            value: Any = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise PippinError(f"{name} must be a number from 0 to 1, not {value!r}.")
        if self.top_k is not None and not (isinstance(self.top_k, int) and self.top_k > 0):
            raise PippinError(f"top_k must be a whole number from 1, not {self.top_k!r}.")

    def over(self, defaults: "Detector") -> "Detector":
        given = {name: value for name, value in vars(self).items() if value is not None}
        return Detector(**vars(defaults) | given)


@dataclass(frozen=True)
class DetectorEntry(Entry):
    """Its model gives the candidates, and PyTorch's reference gives every score of every box."""

    reference: Any = None
    classes: int = 0

    def runnable(self) -> nn.Module:
        return Method(self.reference)


def detector_entry(entry: Entry, detector: Detector) -> DetectorEntry:
    """Runs the example once, to check that its result reads as `detector` says."""
    (args, kwargs), module = entry.example(), entry.runnable()
    model = module if isinstance(entry.model, nn.Module | ExportedProgram) else entry.model
    image = only_image(args, kwargs)
    require_evaluation_mode(trace_input(entry.model, args, kwargs, None), {})

    def read(result: Any, image: Tensor) -> dict[str, Tensor]:
        scores, boxes = _decoded(result, detector)
        return {SCORES: scores, BOXES: _as_centres(boxes, detector, *image.shape[-2:])}

    with unchanged(module), torch.no_grad():
        try:
            result = model(*nesting.cloned(args), **kwargs)
            scores, boxes = _decoded(result, detector)
        except PippinError:
            raise
        except Exception as error:  # The user's code may fail in any way.
            raise PippinError(f"PyTorch itself fails on the example ({summary(error)}).") from error
    _require_readable(scores, boxes, detector, max(image.shape[-2:]))
    if not detector.decode and (objects := _objects_in(result)):
        _require_described(objects["labels"], detector)
    rows, classes = scores.shape
    has_box_per_class = len(boxes) != rows

    def select(result: Any, image: Tensor) -> dict[str, Tensor]:
        scores, boxes = read(result, image).values()
        return _candidates(scores, boxes, detector.top_k, rows, has_box_per_class)

    return DetectorEntry(
        followed(model, select),
        args,
        kwargs,
        entry.dynamic_shapes,
        followed(model, read),
        classes,
    )


def only_image(args: Any, kwargs: Any) -> Tensor:
    tensors = [leaf for leaf in nesting.leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if len(tensors) != 1 or tensors[0].ndim < 2:
        raise PippinError(
            "A detector takes one image and no other tensor, since that is all that Vision gives"
            f" it. The example has {[tuple(each.shape) for each in tensors]}."
        )
    return tensors[0]


def padded_classes(classes: int) -> int:
    return classes + -classes % CLASS_MULTIPLE


def followed(model: Any, after: Callable[[Any, Tensor], Any]) -> Callable[..., Any]:
    """The model and then `after`, with the model's own names for its arguments and weights."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return after(model(*args, **kwargs), only_image(args, kwargs))

    own = signature_of(model.forward if isinstance(model, nn.Module) else model)
    first = inspect.Parameter("_owner", inspect.Parameter.POSITIONAL_ONLY)
    if not isinstance(owner := owner_of(model), nn.Module):
        forward.__signature__ = own  # type: ignore[attr-defined]
        return forward

    def method(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    method.__signature__ = own.replace(parameters=[first, *own.parameters.values()])  # type: ignore[attr-defined]
    return MethodType(method, owner)


def _decoded(result: Any, detector: Detector) -> tuple[Tensor, Tensor]:
    """Scores of shape (N, classes), and a row of four numbers for each box."""
    pair = detector.decode(result) if detector.decode else _by_shape(result, detector)
    if not isinstance(pair, tuple | list) or [isinstance(x, Tensor) for x in pair] != [True] * 2:
        raise PippinError("A Detector's decode must return two tensors: scores, and then boxes.")
    scores, boxes = pair
    if scores.ndim < 2 or boxes.ndim < 2 or boxes.shape[-1] != 4:
        raise _misshapen(scores, boxes)
    return scores.float().flatten(0, -2), boxes.float().flatten(0, -2)


def _by_shape(result: Any, detector: Detector) -> tuple[Tensor, Tensor]:
    classes = len(detector.labels or ())
    if found := _objects_in(result):
        numbers = torch.arange(classes, device=found["labels"].device)
        return (found["labels"][..., None] == numbers) * found["scores"][..., None], found["boxes"]
    tensors = [x for x in nesting.leaves(result) if isinstance(x, Tensor) and x.ndim >= 2]
    scores, boxes = ([x for x in tensors if x.shape[-1] == width] for width in (classes, 4))
    if classes == 4 and isinstance(result, Mapping):
        boxes = [x for name, x in result.items() if "box" in str(name)]
        scores = [x for x in scores if not any(x is each for each in boxes)]
    if len(scores) == len(boxes) == 1 and scores[0] is not boxes[0]:
        return scores[0], boxes[0]
    if len(tensors) == 1 and tensors[0].shape[-2] == 4 + classes:
        joined = tensors[0].mT
        return joined[..., 4:], joined[..., :4]
    raise PippinError(
        f"Pippin cannot tell which of the model's outputs, {[tuple(x.shape) for x in tensors]}, are"
        f" scores for {classes} labels, and which are boxes. {_DECODE}"
    )


def _objects_in(result: Any) -> Mapping[str, Tensor] | None:
    """A box, a score and a class for each object, as torchvision's detectors give them."""
    held = nesting.children(result) or {}
    if held.keys() >= {"boxes", "scores", "labels"}:
        return held if held["scores"].ndim == held["labels"].ndim else None
    return next(filter(None, map(_objects_in, held.values())), None)


def _misshapen(scores: Tensor, boxes: Tensor) -> PippinError:
    return PippinError(
        f"The scores have shape {tuple(scores.shape)} and the boxes {tuple(boxes.shape)}. They must"
        " be (N, classes) and (N, 4), or (N, classes, 4)."
    )


def _require_readable(scores: Tensor, boxes: Tensor, detector: Detector, side: int) -> None:
    if len(boxes) not in (len(scores), scores.numel()):
        raise _misshapen(scores, boxes)
    if ((scores < 0) | (scores > 1.001)).any():
        raise PippinError(
            f"The scores go from {scores.min():.3g} to {scores.max():.3g}, and must be from 0 to 1."
            f" Logits need a sigmoid or a softmax. {_DECODE}"
        )
    if detector.in_pixels is None and len(boxes) and boxes.abs().median() > min(2, side / 4):
        raise PippinError(
            f"The boxes reach {boxes.max():.3g}, so they are not fractions of the image. Pass"
            " pippin.Detector(labels, in_pixels=True) (--boxes-in-pixels)."
        )
    are_ordered = len(boxes) >= _MANY and (boxes[:, 2:] >= boxes[:, :2]).all()
    if detector.box_format is None and are_ordered:
        raise PippinError(
            'The boxes look like pairs of corners. Say which they are: box_format="xyxy" or'
            ' "cxcywh", in pippin.Detector (--box-format).'
        )


def _require_described(classes: Tensor, detector: Detector) -> None:
    """The example may have no object, and then shows nothing of how boxes are written."""
    if detector.box_format is None:
        raise PippinError(
            "Say how the model writes its boxes. torchvision's are pippin.Detector(labels,"
            ' box_format="xyxy", in_pixels=True) (--box-format xyxy --boxes-in-pixels).'
        )
    if (classes >= (count := len(detector.labels or ()))).any():
        raise PippinError(
            f"There are {count} labels, from 0, and the model gives class {classes.max()}."
        )


def _as_centres(boxes: Tensor, detector: Detector, height: int, width: int) -> Tensor:
    if detector.in_pixels:
        ones = boxes.new_ones(1)
        boxes = boxes / torch.cat([ones * width, ones * height] * 2)
    if detector.box_format in (None, "cxcywh"):
        return boxes
    corner, rest = boxes.split(2, 1)
    size = rest - corner if detector.box_format == "xyxy" else rest
    return torch.cat([corner + size / 2, size], 1)


def _candidates(
    scores: Tensor, boxes: Tensor, top_k: int | None, usual_rows: int, has_box_per_class: bool
) -> dict[str, Tensor]:
    """A fixed number of rows, each with one score: Vision takes a row's sum for its confidence."""
    rows, classes = scores.shape
    if not isinstance(rows, int):
        spare = top_k or max(usual_rows, _FEWEST_CANDIDATES)
        scores = F.pad(scores, (0, 0, 0, spare))
        boxes = F.pad(boxes, (0, 0, 0, spare * classes if has_box_per_class else spare))
        rows = spare
    elif top_k:
        rows = min(rows, top_k)
    places = torch.arange(rows, device=scores.device)
    if is_cut := not isinstance(scores.shape[0], int) or rows < len(scores):
        places = scores.amax(1).topk(rows).indices
        scores = scores.index_select(0, places)
    if top_k:
        best, pairs = scores.flatten().topk(min(top_k, rows * classes))
        places, labels = places.index_select(0, pairs // classes), pairs % classes
    else:
        best, labels = (each[:, 0] for each in scores.topk(1))
    if is_cut or top_k or has_box_per_class:
        boxes = boxes.index_select(0, places * classes + labels if has_box_per_class else places)
    is_own = labels[:, None] == torch.arange(padded_classes(classes), device=scores.device)
    return {SCORES: is_own.float() * best[:, None], BOXES: boxes}
