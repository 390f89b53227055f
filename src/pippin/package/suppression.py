"""Core ML's NonMaximumSuppression model, which is the last stage of a detector's pipeline."""

from dataclasses import dataclass

from pippin.package.proto import Message

_FIELDS = {
    "scores": "confidenceInputFeatureName",
    "boxes": "coordinatesInputFeatureName",
    "kept_scores": "confidenceOutputFeatureName",
    "kept_boxes": "coordinatesOutputFeatureName",
    "iou_input": "iouThresholdInputFeatureName",
    "confidence_input": "confidenceThresholdInputFeatureName",
    "iou_threshold": "iouThreshold",
    "confidence_threshold": "confidenceThreshold",
}
CLASS_MULTIPLE = 80
"""After an ML Program, other numbers of classes have given wrong boxes (W-NMS-CLASSES)."""


@dataclass(frozen=True)
class Suppression:
    """Its strings name features. Scores are (boxes, classes), and a box is its centre and size."""

    scores: str
    boxes: str
    kept_scores: str
    kept_boxes: str
    iou_input: str
    confidence_input: str
    iou_threshold: float
    confidence_threshold: float
    per_class: bool
    labels: tuple[str, ...] | tuple[int, ...]

    @property
    def thresholds(self) -> dict[str, float]:
        """The default of each input that overrides a threshold."""
        both = {
            self.iou_input: self.iou_threshold,
            self.confidence_input: self.confidence_threshold,
        }
        return {name: value for name, value in both.items() if name}

    @staticmethod
    def decode(message: Message) -> "Suppression":
        labels = message.WhichOneof("ClassLabels")
        return Suppression(
            **{name: getattr(message, field) for name, field in _FIELDS.items()},
            per_class=message.pickTop.perClass,
            labels=tuple(getattr(message, labels).vector) if labels else (),
        )

    def encode(self, message: Message) -> None:
        for name, field in _FIELDS.items():
            setattr(message, field, getattr(self, name))
        message.pickTop.perClass = self.per_class
        if self.labels:
            is_text = isinstance(self.labels[0], str)
            labels = message.stringClassLabels if is_text else message.int64ClassLabels
            labels.vector.extend(self.labels)
