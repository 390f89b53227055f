"""Convert, read back with Apple's loader, run and compare with eager PyTorch."""

import copy
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import pippin
from pippin.package.reader import read
from tests.support.apple import read_back
from tests.support.zoo import tensors

TOLERANCES = {"float32": 1e-4, "auto": 2e-2, "float16": 2e-2}

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(
    not HAS_TORCHSCRIPT, reason="this PyTorch has no TorchScript"
)


class Fn(nn.Module):
    """A plain function as a module. Its parameter names become the input names."""

    def __init__(self, function):
        super().__init__()
        self.forward = function


class Branches(nn.ModuleList):
    """Several layers side by side, so that one conversion covers them all."""

    def __init__(self, *layers):
        super().__init__(layers)

    def forward(self, x):
        return [layer(x) for layer in self]


def rand(*shape, scale=1.0):
    """Normally distributed float32 values that float16 holds exactly."""
    return (torch.randn(shape) * scale).half().float()


def assert_converts(module, *args, kwargs=None, others=(), precision="float32", **options):
    """Checks the example call and then each tuple or dict in `others`; returns the op types.

    Pippin's own verification is off for float32, so that this comparison stands alone.
    """
    module = (module if isinstance(module, nn.Module) else Fn(module)).eval()
    kwargs = kwargs or {}
    reference = copy.deepcopy(module)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.mlpackage"
        options.setdefault("verify", precision != "float32")
        pippin.convert(module, args, kwargs, path=path, precision=precision, **options)
        read_back(path)
        converted = pippin.load(path)
        for call in (args, *others):
            call, named = ((), call) if isinstance(call, dict) else (call, kwargs)
            with torch.no_grad():
                expected = reference(
                    *pytree.tree_map_only(torch.Tensor, torch.clone, call), **named
                )
            assert_same(converted(*call, **named), expected, TOLERANCES[precision])
        model = read(path)
    return [op.type for op in model.functions[model.default_function].block.walk()]


def assert_same(actual, expected, tolerance):
    """Same shapes and dtypes. Floats agree to `tolerance` of the largest value; others exactly."""
    for got, want in zip(tensors(actual), tensors(expected), strict=True):
        if want.is_floating_point() or want.is_complex():
            finite = want[want.isfinite()].abs()
            scale = finite.max().item() if finite.numel() else 1.0
            limits = {"rtol": tolerance, "atol": tolerance * max(scale, 1e-2)}
            torch.testing.assert_close(got, want, equal_nan=True, **limits)
        else:
            torch.testing.assert_close(got, want, rtol=0, atol=0)
