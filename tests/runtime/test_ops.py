"""Ops and forms that Apple's recorded tests lack, against their definitions, NumPy and PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import pippin
from pippin.package.types import Target
from tests.runtime.programs import any_size, apple_package, mb, run_op, types


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_ceil_and_logic():
    assert run_op("ceil", "fp32[3]", x=torch.tensor([-1.5, 0.25, 2])).tolist() == [-1, 1, 2]
    x, y = np.array([False, False, True, True]), np.array([False, True, False, True])
    assert run_op("logical_not", "bool[4]", x=x).tolist() == [1, 1, 0, 0]
    for name, truth in {"and": [0, 0, 0, 1], "or": [0, 1, 1, 1], "xor": [0, 1, 1, 0]}.items():
        assert run_op(f"logical_{name}", "bool[4]", x=x, y=y).tolist() == truth


@pytest.mark.parametrize(
    ("mode", "ufunc"),
    [
        ("add", np.add),
        ("sub", np.subtract),
        ("mul", np.multiply),
        ("div", np.divide),
        ("max", np.maximum),
        ("min", np.minimum),
    ],
)
def test_scatter_modes_combine_repeated_indices(mode, ufunc):
    data, updates = torch.rand(3, 4) + 1, torch.rand(3, 3) + 1
    columns = ints(2, 0, 2)
    want = data.numpy().copy()
    ufunc.at(want, (slice(None), columns.numpy()), updates.numpy())
    common = {"data": data, "updates": updates, "mode": mode}
    pairs = torch.cartesian_prod(ints(0, 1, 2), columns).reshape(3, 3, 2)
    for got in (
        run_op("scatter", "fp32[3, 4]", indices=columns, axis=1, **common),
        run_op("scatter_along_axis", "fp32[3, 4]", indices=columns.repeat(3, 1), axis=1, **common),
        run_op("scatter_nd", "fp32[3, 4]", indices=pairs, **common),
    ):
        assert_close(got, torch.from_numpy(want))


def test_negative_indices_count_from_the_end_before_ios17():
    x = torch.arange(4.0)
    assert run_op("gather", "fp32[2]", Target.IOS16, x=x, indices=[-1, 0]).tolist() == [3, 0]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pools_match_pytorch(rank):
    sweep = itertools.product([5, 6], [2, 3], [1, 2, 3], [0, 1], [False, rank < 3], [False, True])
    for size, kernel, stride, pad, ceil, exclude in set(sweep):
        x = torch.randn(1, 2, *[size] * rank)
        if ceil and pad == 0 and -(-(size - kernel) // stride) * stride >= size:
            continue  # PyTorch drops a last window that is wholly outside; Core ML keeps it.
        how = {"kernel_sizes": [kernel] * rank, "strides": [stride] * rank, "ceil_mode": ceil}
        how |= {"x": x, "pad_type": "custom", "pad": [pad] * 2 * rank}
        largest = getattr(F, f"max_pool{rank}d")(x, kernel, stride, pad, ceil_mode=ceil)
        mean = getattr(F, f"avg_pool{rank}d")(x, kernel, stride, pad, ceil, not exclude)
        result = any_size(rank + 2)
        assert_close(run_op("max_pool", result, **how), largest)
        assert_close(run_op("avg_pool", result, exclude_padding_from_average=exclude, **how), mean)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_match_pytorch(rank):
    for kernel, stride, pad, dilation, groups in itertools.product(
        [1, 3], [1, 2], [0, 1], [1, 2], [1, 2]
    ):
        x, bias = torch.randn(2, 4, *[6] * rank), torch.randn(4)
        weight = torch.randn(4, 4 // groups, *[kernel] * rank)
        how = {"x": x, "weight": weight, "bias": bias, "groups": groups, "pad_type": "custom"}
        how |= {"strides": [stride] * rank, "pad": [pad] * 2 * rank, "dilations": [dilation] * rank}
        want = getattr(F, f"conv{rank}d")(x, weight, bias, stride, pad, dilation, groups)
        assert_close(run_op("conv", any_size(rank + 2), **how), want, atol=1e-4, rtol=1e-4)
        transposed = getattr(F, f"conv_transpose{rank}d")
        want = transposed(x, weight, bias, stride, pad, stride - 1, groups, dilation)
        got = run_op("conv_transpose", any_size(rank + 2), output_shape=list(want.shape), **how)
        assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_conv_quantized_scales_and_shifts_each_filter():
    x, steps = torch.randn(1, 2, 5), torch.randint(256, (3, 2, 2)).float()
    scale, shift = torch.rand(3) / 100, torch.randn(3)
    how = {"strides": [1], "pad": [0, 0], "dilations": [1], "quantization_type": "linear"}
    got = run_op(
        "conv_quantized",
        "fp32[1, 3, 4]",
        x=x,
        weight=steps,
        quant_scale=scale,
        quant_bias=shift,
        **how,
    )
    assert_close(got, F.conv1d(x, steps * scale[:, None, None] + shift[:, None, None]))


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_resample_matches_grid_sample(mode, align):
    x, grid = torch.randn(2, 3, 4, 5), torch.randn(2, 6, 7, 2) * 2
    mirror = "reflection" if align else "symmetric"
    for ours, theirs in {"constant": "zeros", "border": "border", mirror: "reflection"}.items():
        how = {"sampling_mode": mode, "padding_mode": ours, "padding_value": 0.0}
        how |= {"coordinates_mode": "normalized_minus_one_to_one", "align_corners": align}
        got = run_op("resample", "fp32[2, 3, 6, 7]", x=x, coordinates=grid, **how)
        assert_close(got, F.grid_sample(x, grid, mode, theirs, align))


@pytest.mark.parametrize("scale", [0.5, 1.0, 1.7, 2.0, 3.0])
def test_upsampling_matches_interpolate(scale):
    x = torch.randn(1, 2, 7, 11)
    how = {"x": x, "scale_factor_height": scale, "scale_factor_width": scale}
    size = [int(7 * scale), int(11 * scale)]
    assert_close(run_op("upsample_nearest_neighbor", any_size(4), **how), F.interpolate(x, size))
    for align in (False, True):
        got = run_op("upsample_bilinear", any_size(4), align_corners=align, **how)
        assert_close(got, F.interpolate(x, size, mode="bilinear", align_corners=align))
    sizes = {"target_size_height": size[0], "target_size_width": size[1]}
    got = run_op("resize_nearest_neighbor", any_size(4), x=x, **sizes)
    assert_close(got, F.interpolate(x, size, mode="nearest-exact"))


def test_nearest_upsampling_repeats_every_pixel_equally():
    x = torch.arange(49.0).reshape(1, 1, 49)
    for factor in range(2, 50):
        got = run_op("upsample_nearest_neighbor", any_size(3), x=x, scale_factor_width=factor)
        assert_close(got, x.repeat_interleave(factor, -1))


def test_slices_match_numpy():
    x = np.arange(6, dtype=np.float32)
    for begin, end, stride in itertools.product(
        [-8, -2, 0, 3, 8], [-8, -1, 0, 4, 8], [-2, -1, 1, 3]
    ):
        how = {"x": x, "begin": [begin], "end": [end], "stride": [stride]}
        want = x[begin:end:stride]
        assert run_op("slice_by_index", "fp32[?]", **how).tolist() == want.tolist()
        updated = x.copy()
        updated[begin:end:stride] = -want
        assert run_op("slice_update", "fp32[6]", update=-want, **how).tolist() == updated.tolist()


@pytest.mark.parametrize("rows", [1, 2, 3, 40])
@pytest.mark.parametrize("outputs", [16, 2100])
def test_every_kernel_of_linear_rounds_once(rows, outputs):
    """Sums of these values are exact in fp32, so the right answer is known to the bit."""
    x = torch.randint(-64, 64, (1, rows, 1024)).half() / 8
    weight, bias = (
        torch.randint(-64, 64, (outputs, 1024)).half() / 8,
        torch.rand(outputs).mul(64).round().half() / 64,
    )
    got = run_op("linear", any_size(3, "fp16"), x=x, weight=weight, bias=bias)
    assert torch.equal(got, F.linear(x.double(), weight.double(), bias.double()).half())


def test_random_ops_follow_their_distributions():
    def draw(name, **parameters):
        return run_op(f"random_{name}", "fp32[20000]", shape=[20000], seed=1, **parameters)

    normal, uniform = draw("normal", mean=3.0, stddev=2.0), draw("uniform", low=2.0, high=4.0)
    assert (normal.mean(), normal.std()) == pytest.approx((3, 2), abs=0.05)
    assert (uniform.min(), uniform.mean(), uniform.max()) == pytest.approx((2, 3, 4), abs=0.02)
    assert draw("bernoulli", prob=0.2).mean() == pytest.approx(0.2, abs=0.01)
    assert torch.equal(normal, draw("normal", mean=3.0, stddev=2.0))
    odds = torch.tensor([[0.0, 0.25, 0.75]])
    for mode, x in {"probs": odds, "logits": odds.log()}.items():
        picks = run_op("random_categorical", "fp32[1, 9000]", x=x, mode=mode, size=9000)
        assert (picks.min(), picks.mean()) == pytest.approx((1, 1.75), abs=0.02)


@pytest.mark.parametrize(("per_class", "kept"), [(False, [1, 2, -1, -1]), (True, [1, 0, 2, -1])])
def test_suppression_drops_overlapping_boxes(per_class, kept, tmp_path):
    def detect(boxes, scores):
        return mb.non_maximum_suppression(
            boxes=boxes,
            scores=scores,
            iou_threshold=0.5,
            max_boxes=4,
            per_class_suppression=per_class,
        )

    boxes = np.array([[[0, 0, 2, 2], [0.1, 0, 2, 2], [9, 9, 2, 2], [9, 9.1, 2, 2]]]).swapaxes(1, 2)
    scores = np.array([[[0.8, 0], [0, 0.9], [0.7, 0], [0.6, 0]]]).swapaxes(1, 2)
    model = pippin.load(apple_package(tmp_path, detect, (1, 4, 4), (1, 2, 4)))
    chosen, _, indices = model(boxes, scores).values()
    assert indices.tolist() == [kept]
    assert_close(chosen[0, :, 0], torch.tensor([0.1, 0, 2, 2]))
    assert not chosen[0, :, 3].any()


def test_a_write_leaves_the_list_that_it_came_from(tmp_path):
    def branch(x, index):
        start = mb.list_write(ls=mb.make_list(elem_shape=(2,)), index=0, value=x)
        changed = mb.list_write(ls=start, index=0, value=mb.add(x=x, y=1.0))
        at = mb.squeeze(x=index)
        return mb.list_read(ls=changed, index=at), mb.list_read(ls=start, index=at)

    index = mb.TensorSpec((1,), types.int32)
    model = pippin.load(apple_package(tmp_path, branch, (2,), index), backend="portable")
    assert [each.tolist() for each in model([1, 2], [0]).values()] == [[2, 3], [1, 2]]
    with pytest.raises(pippin.PippinError, match="index 1 is out of range for a list of 1"):
        model([1, 2], [1])
