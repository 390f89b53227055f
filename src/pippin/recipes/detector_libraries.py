"""The detectors of transformers, torchvision and Ultralytics, read as those libraries read them.

Each is run by its own `forward`, up to where it would drop or suppress boxes.
"""

import copy
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pippin.errors import PippinError
from pippin.recipes.detectors import Detector
from pippin.sources.notices import notify
from pippin.sources.ultralytics import image_size, is_ultralytics

# By model type: how many pairs of box and class its image processor takes, and whether that
# normalizes. With None it takes each query's best class of a softmax; with 0, one for each query.
_TRANSFORMERS = {
    **dict.fromkeys(["detr", "table-transformer", "yolos"], (None, True)),
    **dict.fromkeys(["conditional_detr", "dab-detr", "deformable_detr", "lw_detr"], (100, True)),
    **dict.fromkeys(["rt_detr", "rt_detr_v2", "d_fine", "deimv2"], (0, False)),
    "rf_detr": (0, True),
}
_TORCHVISION_PAIRS = 3000
# torchvision's own thresholds, down to 0.001, are meant for scoring on a benchmark.
_LEAST_CONFIDENCE = 0.25


@dataclass(frozen=True)
class KnownDetector:
    model: nn.Module
    detector: Detector
    size: tuple[int, int]
    """The height and width of an image, unless the user chooses."""
    is_normalized: bool = False
    """Whether it takes pixels less ImageNet's mean, over its deviation, and not from 0 to 1."""
    has_background: bool = False
    """Whether class 0 is never found."""


def known_detector(model: Any) -> KnownDetector | None:
    if is_ultralytics(model):
        return _ultralytics(model)
    if (config := getattr(model, "config", None)) and "ForObjectDetection" in type(model).__name__:
        return _transformers(model, config) if config.model_type in _TRANSFORMERS else None
    if "torchvision.models.detection" in sys.modules and isinstance(model, nn.Module):
        return _torchvision(model)
    return None


def _changed(module: Any, **attributes: Any) -> Any:
    """A copy that shares the module's weights and children."""
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    for name, value in attributes.items():
        setattr(twin, name, value)
    return twin


def _transformers(model: Any, config: Any) -> KnownDetector:
    pairs, is_normalized = _TRANSFORMERS[config.model_type]

    def decode(result: Any) -> tuple[Tensor, Tensor]:
        scores = result.logits.softmax(-1)[..., :-1] if pairs is None else result.logits.sigmoid()
        return scores, result.pred_boxes

    # These are trained to find each object once, so nothing is suppressed.
    detector = Detector(
        config.id2label,
        decode=decode,
        box_format="cxcywh",
        in_pixels=False,
        iou_threshold=1.0,
        confidence_threshold=0.5,
        top_k=config.num_queries if pairs == 0 else pairs,
    )
    return KnownDetector(
        model, detector, (800, 800) if is_normalized else (640, 640), is_normalized
    )


def _ultralytics(model: Any) -> KnownDetector:
    *layers, head = model.model
    kinds = {each.__name__ for each in type(head).__mro__}
    if "OBB" in kinds or not kinds & {"Detect", "RTDETRDecoder"}:
        raise PippinError(
            f"This model's head, {type(head).__name__}, gives no upright boxes, which are all that"
            " Vision's objects have. Leave out detector."
        )
    if extra := "masks" if "Segment" in kinds else "keypoints" if "Pose" in kinds else "":
        _notify_left_out(extra)
    is_transformer = "RTDETRDecoder" in kinds
    is_end_to_end = is_transformer or head.end2end

    def as_channels(*parts: Tensor) -> Tensor:
        return torch.cat(parts, -1).mT

    def decode(result: Any) -> tuple[Tensor, Tensor]:
        while not isinstance(result, Tensor):
            result = result[0]
        return result[:, 4 : 4 + head.nc].mT, result[:, :4].mT

    detector = Detector(
        model.names,
        decode=decode,
        box_format="xyxy" if not is_transformer and (is_end_to_end or head.xyxy) else "cxcywh",
        in_pixels=not is_transformer,
        iou_threshold=1.0 if is_end_to_end else 0.7,
        confidence_threshold=0.25,
        top_k=head.num_queries if is_transformer else head.max_det if is_end_to_end else None,
    )
    whole = _changed(model, model=nn.Sequential(*layers, _changed(head, postprocess=as_channels)))
    whole.model.training = model.model.training
    return KnownDetector(whole, detector, image_size(model))


def _torchvision(model: Any) -> KnownDetector | None:
    from torchvision.models import detection
    from torchvision.ops import clip_boxes_to_image

    chooser = getattr(model, "roi_heads", model)
    method = getattr(chooser, "postprocess_detections", None)
    if not getattr(method, "__module__", "").startswith(detection.__name__):
        return None
    coder = chooser.box_coder

    def one_stage(outputs: dict[str, Any], anchors: Any, shapes: Any) -> Any:
        # RetinaNet and FCOS split these by level.
        joined = {
            k: torch.cat(x, 1)[0] if isinstance(x, list) else x[0] for k, x in outputs.items()
        }
        places = torch.cat(anchors[0]) if isinstance(anchors[0], list) else anchors[0]
        logits = joined["cls_logits"]
        scores = _foreground(logits) if has_background else logits.sigmoid()
        if "bbox_ctrness" in joined:
            scores = (scores * joined["bbox_ctrness"].sigmoid()).sqrt()
        boxes = getattr(coder, "decode_single", coder.decode)(joined["bbox_regression"], places)
        return [{"scores": scores, "boxes": clip_boxes_to_image(boxes, shapes[0])}]

    def two_stages(logits: Tensor, regression: Tensor, proposals: Any, shapes: Any) -> Any:
        boxes = clip_boxes_to_image(coder.decode_single(regression, proposals[0]), shapes[0])
        boxes = boxes.reshape(-1, 4)
        has_area = ((boxes[:, 2:] - boxes[:, :2]).amin(1) >= 1e-2).view(-1, logits.shape[1])
        return [boxes], [_foreground(logits) * has_area], [None]

    has_background = chooser is not model or isinstance(model, detection.ssd.SSD)
    if chooser is model:
        whole = _changed(model, postprocess_detections=one_stage)
        head = model.head.classification_head
        classes = head.num_columns if has_background else head.num_classes
    else:
        if (
            extra := "masks"
            if chooser.has_mask()
            else "keypoints"
            if chooser.has_keypoint()
            else ""
        ):
            _notify_left_out(extra)
        unused = {"mask_roi_pool": None, "keypoint_roi_pool": None}
        heads = _changed(chooser, postprocess_detections=two_stages, **unused)
        whole = _changed(model, roi_heads=heads)
        classes = getattr(getattr(chooser.box_predictor, "cls_score", None), "out_features", 0)
    coco = detection.SSD300_VGG16_Weights.DEFAULT.meta["categories"]
    detector = Detector(
        coco if classes == len(coco) else None,
        decode=lambda result: (result[0]["scores"], result[0]["boxes"]),
        box_format="xyxy",
        in_pixels=True,
        iou_threshold=chooser.nms_thresh,
        confidence_threshold=max(chooser.score_thresh, _LEAST_CONFIDENCE),
        top_k=_TORCHVISION_PAIRS,
    )
    width, height = model.transform.fixed_size or [model.transform.min_size[-1]] * 2
    return KnownDetector(whole, detector, (height, width), has_background=has_background)


def _foreground(logits: Tensor) -> Tensor:
    return logits.softmax(-1) * (torch.arange(logits.shape[-1], device=logits.device) > 0)


def _notify_left_out(what: str) -> None:
    notify(
        f"The model's {what} are left out, as Vision's objects have none."
        " Without detector, they stay."
    )
