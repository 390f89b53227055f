"""Pictures, and objects to compare a detector's with."""

import PIL.Image
import torch

import pippin
from pippin.runtime.suppression import detections
from pippin.verification import samples


def picture(seed, height=32, width=48):
    """An image, and its pixels from 0 to 1."""
    pixels = samples.picture((1, 3, height, width), torch.Generator().manual_seed(seed))
    return PIL.Image.fromarray(pixels[0].permute(1, 2, 0).byte().numpy()), pixels / 255


def found_in(path, image, **thresholds):
    model = pippin.load(path)
    return detections(
        model.package.stages[1].suppression, model.run({"image": image, **thresholds})
    )


def overlap(a, b):
    def area(left, top, right, bottom):
        return max(right - left, 0) * max(bottom - top, 0)

    common = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
    return common / (area(*a) + area(*b) - common)


def suppressed(scores, corners, labels, iou, confidence):
    """The label, score and box of each object that is kept."""
    kept = []
    for row, box in sorted(
        zip(scores.tolist(), corners.tolist(), strict=True), key=lambda x: -max(x[0])
    ):
        label = labels[row.index(max(row))]
        rivals = (other for name, _, other in kept if name == label)
        if max(row) >= confidence and all(overlap(box, other) <= iou for other in rivals):
            kept.append((label, max(row), box))
    return kept


def assert_same_objects(found, wanted, tolerance=0.01):
    assert len(found) == len(wanted) > 0
    for some, others in (found, wanted), (wanted, found):
        for label, score, box in some:
            gaps = (
                max(abs(a - b) for a, b in zip([score, *box], [x[1], *x[2]], strict=True))
                for x in others
                if x[0] == label
            )
            assert min(gaps, default=1) < tolerance, (label, score, box)
