"""Ultralytics' and torchvision's detectors, whole, with their decoding and suppression."""

import torch
from torch.export import Dim

from tests.wild.registry import Wild, models, picture, with_statistics

# Their signals die out under the usual floor of `with_statistics`.
DAMPED = ("yolov8", "yolo12", "yolo11n-cls", "ssdlite", "fasterrcnn")
YOLOS = {
    f"yolo{version}{task.replace('-', '_')}{sizes}": (f"yolo{version}n{task}", sizes)
    for version in ("v8", "11", "26")
    for task in ("", "-seg", "-pose")
    for sizes in ("", "_listed")
}


@models(
    "ultralytics",
    **YOLOS,
    yolo11_obb=("yolo11n-obb", ""),
    yolo11_cls=("yolo11n-cls", ""),
    yolo12=("yolo12n", ""),
    yolov10=("yolov10n", ""),
    yolo11_used_at_ranges=("yolo11n", "_ranges"),
)
def yolo(name, sizes):
    from ultralytics import YOLO

    net = YOLO(f"{name}.yaml").model.eval()
    head = net.model[-1]
    # This call also leaves anchors in the head's cache, for another shape than the example's.
    batch = torch.cat([picture(1, 3, 64, 64) for _ in range(4)])
    with_statistics(net, batch, floor=0.2 if name.startswith(DAMPED) else 1)
    built = Wild(net, lambda: (picture(1, 3, 64, 64),))
    if getattr(head, "end2end", False):
        head.max_det = 10
        built.split = _best_rows
    if sizes:
        built.options = {"dynamic_shapes": ({2: 32 * Dim("h", max=4), 3: 32 * Dim("w", max=4)},)}
        built.other_calls = [lambda: (picture(1, 3, 96, 64),), lambda: (picture(1, 3, 64, 96),)]
        net(picture(1, 3, 64, 64) if sizes == "_ranges" else picture(1, 3, 96, 64))
    if sizes == "_listed":
        built.options["sizes"] = [{"h": 2, "w": 2}, {"h": 3, "w": 2}, {"h": 2, "w": 3}]
    return built


def _best_rows(tensors):
    rows = tensors[0][0]
    return [[x for x in rows.tensor_split([4, 5, 6], 1) if x.numel()]], tensors[1:]


@models(
    "torchvision",
    ssdlite=("ssdlite320_mobilenet_v3_large", {"score_thresh": 0.3, "topk_candidates": 20}),
    retinanet=("retinanet_resnet50_fpn", {"score_thresh": 0.0, "topk_candidates": 20}),
    fcos=("fcos_resnet50_fpn", {"score_thresh": 0.0, "topk_candidates": 20}),
    faster_rcnn=("fasterrcnn_mobilenet_v3_large_320_fpn", {"rpn_post_nms_top_n_test": 12}),
    mask_rcnn=("maskrcnn_resnet50_fpn", {"rpn_post_nms_top_n_test": 12}),
    keypoint_rcnn=("keypointrcnn_resnet50_fpn", {"rpn_post_nms_top_n_test": 4}),
)
def detector(name, options):
    from torchvision.models import detection

    if "ssd" not in name:
        options = {"min_size": 64, "max_size": 96, **options}
    most = "box_detections_per_img" if "rcnn" in name else "detections_per_img"
    net = getattr(detection, name)(weights_backbone=None, num_classes=3, **{most: 5}, **options)
    if name.startswith(("retinanet", "fcos")):
        # Their heads start so near zero that all scores tie.
        for layer in net.head.classification_head.modules():
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)
    net = with_statistics(
        net, [picture(3, 64, 80) for _ in range(2)], floor=0.2 if name.startswith(DAMPED) else 1
    )
    # A mask is pasted at whole pixels, so in float16 a box's edge now and then moves it by one.
    precision = {"precision": "float32"} if "mask" in name else {}
    return Wild(net, lambda: ([picture(3, 64, 80)],), precision, split=_rows_of_all)


def _rows_of_all(tensors):
    return [[x.reshape(len(x), -1).float() for x in tensors]], []
