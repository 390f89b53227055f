import pytest
import torch
from torch.export import Dim

from tests.support.compare import assert_converts, rand

ops = pytest.importorskip("torchvision").ops


def boxes(count, seed=0):
    """Some are thinner than a pixel, and some reach far outside an image of 20 x 24."""
    generator = torch.Generator().manual_seed(seed)
    low = torch.rand(count, 2, generator=generator) * 36 - 12
    return torch.cat([low, low + torch.rand(count, 2, generator=generator) ** 3 * 90], 1)


@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_suppression_after_a_threshold_that_may_leave_nothing(precision):
    def detect(found, scores, labels):
        likely = scores > 0
        kept = ops.nms(found[likely], scores[likely], 0.3)
        return kept, ops.batched_nms(found, scores, labels, 0.1)

    scores, labels = (torch.randperm(40) - 15) / 32, torch.arange(40) % 3
    others = [(boxes(40, 1), -scores, labels), (boxes(40), scores - 9, labels)]
    assert_converts(detect, boxes(40), scores, labels, others=others, precision=precision)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("samples", [-1, 2])
def test_roi_align(samples, aligned):
    def pool(x, rois):
        return ops.roi_align(x, rois, (3, 2), 0.9, samples, aligned)

    x, rois = rand(2, 5, 20, 24), torch.cat([torch.arange(30)[:, None] % 2, boxes(30)], 1)
    flexible = (None, {0: Dim("boxes", max=40)})
    assert_converts(pool, x, rois, others=[(x, rois[3:4])], dynamic_shapes=flexible)


@pytest.mark.parametrize("masked", [False, True])
def test_deformable_convolution(masked):
    layer = ops.DeformConv2d(8, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2)
    given = rand(2, 8, 9, 7), 3 * rand(2, 4 * 12, 5, 9), rand(2, 4 * 6, 5, 9)
    assert_converts(layer, *given[: 2 + masked])


@pytest.mark.parametrize("count", [30, 1200])
def test_batched_nms_of_many_one_or_no_boxes(count):
    def suppress(corners, scores):
        is_likely = scores > 1
        labels = (torch.arange(count) % 3)[is_likely]
        kept = ops.batched_nms(corners[is_likely], scores[is_likely], labels, 0.5)
        return labels[kept], torch.arange(3).expand(len(kept), 3)

    generator = torch.Generator().manual_seed(0)
    low = torch.rand(count, 2, generator=generator) * 20 - 5
    corners, ranks = torch.cat([low, low + 9], 1), torch.randperm(count, generator=generator)
    others = [(corners, ranks - count + above + 0.5) for above in (1, 2)]
    assert_converts(suppress, corners, ranks + 2.0, others=others)
