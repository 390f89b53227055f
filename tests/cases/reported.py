"""Reproductions of public reports about other converters. Each says what the reporter saw."""

import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.export import Dim

from tests.cases.registry import Case, case
from tests.support.compare import Fn, rand

# --- in-place writes to views


@case("https://github.com/apple/coremltools/issues/1065")
def elements_assigned_into_zeros():
    """Wrong result: values stored one by one into a fresh tensor were dropped and zeros
    came back.
    """

    def features(x):
        out = torch.zeros(5)
        out[0] = x[2] - x[5]
        out[3] = x[1] * x[4]
        return out

    return Case(Fn(features), (rand(6),))


@case("https://github.com/apple/coremltools/issues/1914")
def fill_after_cast():
    """Failed: fill_ on the result of a dtype cast found no slice to write to."""

    def fill(x):
        counts = x.to(torch.int32)
        counts.fill_(3)
        return x * counts

    return Case(Fn(fill), (rand(2, 3),))


# --- dtypes and integer width


@case("https://github.com/apple/coremltools/pull/2839")
def clamp_large_ints_on_one_side():
    """Wrong result: clamp with one bound turned integers into floats and rounded those
    above 2**24.
    """
    return Case(
        Fn(lambda n: (n * 16385 + 2).clamp(min=0)),
        (tensor([2047, 1025, -1500, 0, 3], dtype=torch.int32),),
    )


@case("https://github.com/ultralytics/ultralytics/issues/8918")
def position_grid_from_float_arange():
    """Failed: a detector's position grid reached a matrix product as int32 beside float weights."""

    def embed(x):
        cols, rows = (torch.arange(n, dtype=x.dtype) for n in x.shape[:2])
        cols, rows = torch.meshgrid(cols, rows, indexing="ij")
        rates = 0.5 ** torch.arange(2, dtype=x.dtype)[None]
        angles = torch.cat([cols.reshape(-1, 1) @ rates, rows.reshape(-1, 1) @ rates], 1)
        return x.flatten(0, 1) + angles.sin()

    return Case(Fn(embed), (rand(3, 2, 4),))


@case("https://github.com/apple/coremltools/pull/2626")
def signed_ints_gathered_in_sorted_order():
    """Wrong result: a pass that narrows gather operands to 16 bits made negative
    integers unsigned.
    """
    return Case(
        Fn(lambda values, keys: values.gather(0, keys.argsort())),
        (tensor([-5, 12, 7, -2000], dtype=torch.int32), tensor([0.5, -1.0, 3.0, 2.0])),
    )


# --- bool reductions


@case("https://github.com/apple/coremltools/pull/2770")
def any_all_of_numbers():
    """Wrong result: any and all read fractions as false and let a negative number hide a zero."""
    return Case(
        Fn(lambda x, n: (x.any(1), x.all(1), n.any(1), n.all(1))),
        (
            tensor([[0.25, -0.75], [0.0, 0.5], [0.0, 0.0]]),
            tensor([[-4, 0, 2], [-2, -6, -1], [-3, 0, 0]]),
        ),
    )


# --- indexing and scatter


@case("https://github.com/apple/coremltools/pull/2842")
def index_by_mask_and_positions():
    """Wrong result: reading with a bool mask and a second index ignored the second index."""
    # One column only: torch 2.13 cannot export a mask paired with a longer index.
    return Case(Fn(lambda x: x[tensor([True, False, True, True]), tensor([3])]), (rand(4, 5),))


@case("https://github.com/apple/coremltools/issues/1678")
def votes_accumulated_by_index():
    """Failed: summing values into a grid with index_put and accumulate=True gave no
    working model.
    """
    return Case(
        Fn(
            lambda rows, cols, votes: torch.zeros(3, 4).index_put(
                (rows, cols), votes, accumulate=True
            )
        ),
        (tensor([0, 2, 2, 1, 2]), tensor([3, 1, 1, 0, 1]), rand(5)),
    )


@case("https://github.com/apple/coremltools/pull/1598")
def scatter_a_scalar():
    """Failed: scatter with a number as its source, the usual way to make one-hot codes, was
    rejected.
    """
    return Case(
        Fn(lambda x: torch.zeros_like(x).scatter_(1, x.argmin(1, keepdim=True), 1)), (rand(4, 6),)
    )


@case("https://github.com/pytorch/executorch/issues/11718")
def diagonal_of_matrix():
    """Wrong result: diagonal returned wrong values on some runs and crashed the process
    on others.
    """
    return Case(Fn(lambda x: x.diagonal()), (rand(4, 4),))


# --- masks and float16 range


@case("https://github.com/apple/coremltools/pull/2669")
def fully_masked_rows_with_finfo_min():
    """Wrong result: the float32 minimum became -inf in float16, so rows of left padding
    gave NaN.
    """

    def weights(scores, keep):
        allowed = torch.ones(4, 4).tril() * keep[:, None, :]
        return (scores + (1 - allowed) * torch.finfo(torch.float32).min).softmax(-1)

    return Case(Fn(weights), (rand(2, 4, 4), tensor([[0, 0, 1, 1], [1, 1, 1, 1]])))


@case("https://github.com/apple/coremltools/pull/2763")
def log_softmax_with_dominant_class():
    """Wrong result: log_softmax computed as the log of a softmax gave -inf for unlikely classes."""
    return Case(Fn(lambda x: x.log_softmax(-1)), (tensor([[40.0, 1.0, -3.0], [-60.0, 0.5, 70.0]]),))


# --- division and remainder


@case("https://github.com/apple/coremltools/issues/2836")
def remainder_by_one():
    """Wrong result: the fractional part taken as x % 1 came back as all zeros."""
    return Case(Fn(lambda x: x % 1), (tensor([0.75, 3.5, -1.25, 12.125, -4.0]),))


@case("https://github.com/apple/coremltools/issues/2570")
def floor_divide_of_int64():
    """Wrong result: floor_divide of two integer tensors returned floats."""
    return Case(
        Fn(lambda a, b: torch.floor_divide(a, b)),
        (tensor([9, -9, 9, -9, 0, 2047]), tensor([4, 4, -4, -4, 3, 23])),
    )


# --- rank above five


@case("https://github.com/ashutosh1807/PixelFormer/issues/16")
def window_partition():
    """Failed: cutting a feature map into windows passes through a rank-6 tensor."""

    def windows(x):
        tiles = x.view(2, 2, 2, 3, 2, 3).transpose(2, 3).reshape(-1, 4, 3)
        tiles = tiles - tiles.mean(1, keepdim=True)
        return tiles.view(2, 2, 3, 2, 2, 3).transpose(2, 3).reshape(x.shape)

    return Case(Fn(windows), (rand(2, 4, 6, 3),))


# --- complex numbers and FFT


@case("https://github.com/apple/coremltools/issues/2212")
def arithmetic_on_stft():
    """Failed: type promotion tried to cast the complex result of stft, which no cast accepts."""
    window = torch.hann_window(16).half().float()

    def spectrum(wave, gain):
        bins = torch.stft(wave, 16, hop_length=4, window=window, return_complex=True)
        return torch.view_as_real(bins * gain)

    return Case(Fn(spectrum), (rand(1, 48), rand(1, 9, 13)))


@case("https://github.com/apple/coremltools/issues/2003")
def rotation_through_view_as_complex():
    """Failed: view_as_complex had no conversion."""
    return Case(
        Fn(
            lambda x, turn: torch.view_as_real(
                torch.view_as_complex(x) * torch.view_as_complex(turn)
            )
        ),
        (rand(2, 3, 4, 2), rand(3, 4, 2)),
    )


# --- recurrent layers


@case("https://github.com/apple/coremltools/issues/2643")
def stacked_lstm_called_twice():
    """Failed: feeding a two-layer LSTM its own final state crashed a graph pass."""

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 4, num_layers=2, batch_first=True)

        def forward(self, x, h, c):
            _, state = self.lstm(x, (h, c))
            return self.lstm(x, state)[0]

    return Case(Twice(), (rand(3, 1, 3), rand(2, 3, 4), rand(2, 3, 4)))


@case("https://github.com/apple/coremltools/issues/1124")
def gru_with_large_hidden_bias():
    """Wrong result: Core ML's GRU adds the hidden bias outside the reset gate, PyTorch's inside."""
    gru = nn.GRU(3, 4)
    nn.init.uniform_(gru.bias_hh_l0, 1, 2)
    return Case(gru, (rand(5, 2, 3), rand(1, 2, 4)))


# --- interpolation and sampling


@case("https://github.com/apple/coremltools/issues/2837")
def nearest_1d_to_flexible_size():
    """Failed: nearest interpolation to a size taken from a flexible input gained a dim and broke
    the next conv.
    """

    class Stretch(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Conv1d(2, 3, 3, padding=1)

        def forward(self, x):
            return self.mix(F.interpolate(x, size=3 * x.shape[2]))

    return Case(
        Stretch(),
        (rand(1, 2, 5),),
        dynamic_shapes=({2: Dim("length", min=2, max=16)},),
        other_inputs=[(rand(1, 2, 2),), (rand(1, 2, 16),)],
    )


@case("https://github.com/roboflow/rf-detr/issues/318")
def bicubic_resize():
    """Failed: bicubic interpolation had no conversion."""
    return Case(Fn(lambda x: F.interpolate(x, size=(7, 5), mode="bicubic")), (rand(1, 2, 4, 4),))


@case("https://github.com/apple/coremltools/issues/1372")
def grid_sample_of_volume():
    """Failed: grid_sample accepted images but not volumes."""
    return Case(
        Fn(lambda x, grid: F.grid_sample(x, grid, align_corners=False)),
        (rand(1, 2, 3, 4, 5), rand(1, 2, 2, 3, 3, scale=0.7)),
    )


# --- pooling and padding


@case("https://github.com/apple/coremltools/issues/2772")
def avg_pool_ceil_mode_overhang():
    """Wrong result: windows hanging over the edge under ceil_mode were divided by the full kernel
    size.
    """
    return Case(
        Fn(
            lambda x: (
                F.avg_pool2d(x, 2, ceil_mode=True),
                F.avg_pool2d(x, 3, 2, padding=1, ceil_mode=True),
            )
        ),
        (rand(1, 2, 5, 6),),
    )


@case("https://github.com/pytorch/executorch/issues/11695")
def avg_pool_with_own_divisor():
    """Failed: average pooling with divisor_override was rejected."""
    return Case(Fn(lambda x: F.avg_pool2d(x, 2, divisor_override=3)), (rand(1, 2, 4, 6),))


@case("https://github.com/pytorch/executorch/issues/11703")
def conv_with_circular_padding():
    """Failed: a convolution with circular padding stopped at its pad op."""
    return Case(nn.Conv1d(2, 3, 3, padding=2, padding_mode="circular"), (rand(1, 2, 6),))


# --- norms


@case("https://github.com/apple/coremltools/issues/2821")
def rms_norm_of_spiky_rows():
    """Wrong result: rms_norm scaled its epsilon by the square of the largest value, even in
    float32.
    """
    x = rand(3, 256)
    x[0, 5], x[1, 100] = 200.0, -96.0
    return Case(nn.RMSNorm(256, eps=1e-3), (x,))


# --- einsum


@case("https://github.com/apple/coremltools/issues/2644")
def einsum_with_ellipsis():
    """Failed: the dots of an ellipsis in an einsum were read as a repeated index."""
    return Case(
        Fn(lambda steps, rates: torch.einsum("...,r->...r", steps, rates)), (rand(5), rand(3))
    )


# --- attention


@case("https://github.com/apple/coremltools/pull/2855")
def grouped_query_attention():
    """Failed: enable_gqa was ignored, so keys with fewer heads than the queries did not fit."""
    return Case(
        Fn(
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        ),
        (rand(1, 6, 5, 4), rand(1, 2, 5, 4), rand(1, 2, 5, 4)),
    )


# --- dynamic shapes


@case("https://github.com/apple/coremltools/issues/2583")
def pad_by_flexible_amount():
    """Failed: padding by an amount read from a flexible size raised an AttributeError."""
    return Case(
        Fn(lambda x: F.pad(x, (x.shape[1], 2), value=0.5)),
        (rand(2, 4),),
        dynamic_shapes=({1: Dim("length", min=2, max=12)},),
        other_inputs=[(rand(2, 2),), (rand(2, 11),)],
    )


@case("https://github.com/apple/coremltools/issues/977")
def adaptive_pool_of_flexible_image():
    """Wrong result: adaptive pooling kept the kernel of the example size, so other sizes gave other
    shapes.
    """
    return Case(
        nn.AdaptiveAvgPool2d(2),
        (rand(1, 2, 8, 6),),
        dynamic_shapes=({2: Dim("height", min=4, max=16), 3: Dim("width", min=4, max=16)},),
        other_inputs=[(rand(1, 2, 16, 4),), (rand(1, 2, 7, 9),)],
    )


# --- mutable buffers


@case("https://github.com/apple/coremltools/issues/1726")
def buffer_updated_after_use():
    """Wrong result: in-place updates of a buffer were dropped without a word, so later calls saw no
    history.
    """

    class Adapt(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.ones(4))

        def forward(self, x):
            out = x - self.level
            self.level.mul_(0.5).add_(x)
            return out

    return Case(Adapt(), (rand(4),), other_inputs=[(rand(4),), (rand(4),)])


# --- inputs and outputs


@case("https://github.com/apple/coremltools/issues/2104")
def dict_in_dict_out():
    """Failed: a sentence encoder that takes and returns dicts needed a hand-written wrapper."""

    def pool(batch):
        keep = batch["mask"][..., None]
        return {
            "tokens": batch["tokens"] * keep,
            "sentence": (batch["tokens"] * keep).sum(1) / keep.sum(1),
        }

    return Case(Fn(pool), ({"tokens": rand(2, 3, 4), "mask": tensor([[1, 1, 0], [1, 1, 1]])},))


@case("https://github.com/pytorch/executorch/issues/2769")
def rank_zero_inputs_and_output():
    """Failed: a program with 0-d tensor inputs was rejected."""
    return Case(
        Fn(lambda a, b: a * b - a),
        (tensor(1.5), tensor(-0.25)),
        other_inputs=[(tensor(-3.0), tensor(2.0))],
    )


@case("https://github.com/apple/coremltools/pull/1910")
def bool_inputs_added_and_multiplied():
    """Failed: + and * of two bool tensors, which mean or and and, were rejected."""
    return Case(
        Fn(lambda a, b: (a + b, a * b)),
        (tensor([True, True, False, False]), tensor([True, False, True, False])),
    )


# --- arithmetic rewrites


@case("https://github.com/apple/coremltools/pull/2801")
def constant_minus_matmul():
    """Wrong result: fusing bias - x @ w into a linear layer flipped the sign."""
    weight, bias = rand(3, 4), rand(4)
    return Case(Fn(lambda x: bias - x @ weight), (rand(2, 3),))


@case("https://github.com/apple/coremltools/issues/2573")
def add_and_sub_with_alpha():
    """Wrong result: the alpha factor of add and sub was ignored."""
    return Case(
        Fn(lambda x, y: (torch.sub(x, y, alpha=3), torch.add(x, y, alpha=-0.5))),
        (rand(2, 3), rand(2, 3)),
    )
