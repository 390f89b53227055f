"""Models that Pippin refuses: the first refusal's code, and why. A test fails once one converts."""

REFUSED = {
    "torchvision-keypoint_rcnn": (
        "data-dependent",
        "It loops over the people found, and resizes each heat map to the size of its box",
    ),
}
