"""Special functions: a closed form for the growth, and a fitted series for the smooth rest."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.polynomial import chebyshev
from numpy.typing import NDArray
from torch import Tensor, ops, special

from pippin.lowering import formulas
from pippin.lowering.builder import Builder
from pippin.lowering.formulas import equal
from pippin.lowering.registry import lowers
from pippin.lowering.value import Value

aten, prims = ops.aten, ops.prims

_NEGLIGIBLE = 3e-8


def _special(*targets: object) -> Callable[[Callable[[Value], Value]], Callable[[Value], Value]]:
    def register(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
        @lowers(*targets, promote=True)
        def lowering(b: Builder, x: Value) -> Value:
            with b.exact():
                return function(x)

        return function

    return register


def _fitted(z: Value, smooth: Callable[[Tensor], Tensor], most: float = math.inf) -> Value:
    """A bounded function of z from 0 to `most`, as a Chebyshev series that PyTorch's values fix."""
    span = 1 - 2 / (most + 2)
    t = (1 - 2 / (z + 2)) * (2 / span) - 1

    def at(nodes: NDArray[np.float64]) -> Any:
        return smooth(2 / (1 - (torch.as_tensor(nodes) + 1) * span / 2) - 2).numpy()

    first, *rest = chebyshev.chebtrim(chebyshev.chebinterpolate(at, 48), _NEGLIGIBLE).tolist()
    # Clenshaw's recurrence.
    near = far = z.builder.value(0.0)
    for coefficient in reversed(rest):
        near, far = t * 2 * near - far + coefficient, near
    return t * near - far + first


def _exp(x: Value) -> Value:
    return x.builder.unary("exp", x)


def _log(x: Value) -> Value:
    return x.builder.unary("log", x)


def _scaled_tail(z: Value) -> Value:
    return _fitted(z, lambda z: special.erfcx(z) * (z + 1)) / (z + 1)


@_special(aten.special_erfcx, prims.erfcx)
def erfcx(x: Value) -> Value:
    tail = _scaled_tail(abs(x))
    return x.builder.where(x < 0, 2 * _exp(x * x) - tail, tail)


@_special(aten.erfc, prims.erfc)
def erfc(x: Value) -> Value:
    tail = _scaled_tail(abs(x)) * _exp(-(x * x))
    return x.builder.where(x < 0, 2 - tail, tail)


def _inverse_erf(x: Value, gap: Value) -> Value:
    """`gap` is 1 - x², which the caller can compute without cancelling."""

    def ratio(depth: Tensor) -> Tensor:
        x = (-(-depth * depth).expm1()).sqrt()
        tail = (-depth * depth).exp() / (2 + 2 * x)
        return -special.ndtri(tail) / (math.sqrt(2) * x * (depth + 1))

    b = x.builder
    depth = b.unary("sqrt", -_log(formulas.clamp(gap, None, 1)))
    return x * b.where(equal(gap, 0), math.inf, _fitted(depth, ratio, most=10.5) * (depth + 1))


@_special(aten.erfinv, prims.erf_inv)
def erfinv(x: Value) -> Value:
    return _inverse_erf(x, (1 - x) * (1 + x))


@_special(aten.special_ndtri, prims.ndtri)
def ndtri(p: Value) -> Value:
    return _inverse_erf(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2)


def _turn(x: Value) -> Value:
    """Pi x, less whole multiples of pi."""
    return (x - x.builder.unary("round", x)) * math.pi


@_special(aten.lgamma, prims.lgamma)
def lgamma(x: Value) -> Value:
    """Stirling's formula for |x|, then reflected."""
    b, z = x.builder, abs(x)
    rest = _fitted(z, lambda z: (z + 1).lgamma() - (z + 0.5) * (z + 1).log() + z)
    of_factorial = z * (_log(z + 1) - 1) + _log(z + 1) * 0.5 + rest
    reflected = _log(math.pi / abs(b.unary("sin", _turn(x)))) - of_factorial
    return b.where(formulas.isinf(x), math.inf, b.where(x < 0, reflected, of_factorial - _log(z)))


@_special(aten.digamma, prims.digamma)
def digamma(x: Value) -> Value:
    b, z = x.builder, abs(x)
    of_next = _log(z + 1) + _fitted(z, lambda z: (z + 1).digamma() - (z + 1).log())
    pole = b.where(equal(_turn(x), 0), math.nan, math.pi / b.unary("tan", _turn(x)))
    return of_next - b.where(x < 0, pole, 1 / x)


@lowers(aten.polygamma, promote=True)
def polygamma(b: Builder, order: int, x: Value) -> Value:
    if order > 1:
        return NotImplemented
    with b.exact():
        if order == 0:
            return digamma(x)
        z, sine = abs(x), b.unary("sin", _turn(x))
        of_next = _fitted(z, lambda z: special.polygamma(1, z + 1) * (z + 1)) / (z + 1)
        return b.where(x < 0, math.pi**2 / (sine * sine) - of_next, of_next + 1 / (x * x))


@_special(aten.special_i0e, prims.bessel_i0e)
def i0e(x: Value) -> Value:
    root = x.builder.unary("sqrt", abs(x) + 1)
    return _fitted(abs(x), lambda z: special.i0e(z) * (z + 1).sqrt()) / root


@_special(aten.special_i1e, prims.bessel_i1e)
def i1e(x: Value) -> Value:
    z = abs(x)
    envelope = x / (z + 1) / x.builder.unary("sqrt", z + 1)
    envelope = x.builder.where(formulas.isinf(x), 0, envelope)
    return _fitted(z, lambda z: special.i1e(z) * (z + 1) ** 1.5 / z) * envelope


@_special(aten.i0, aten.special_modified_bessel_i0, prims.bessel_i0)
def i0(x: Value) -> Value:
    return i0e(x) * _exp(abs(x))


@_special(aten.special_i1, aten.special_modified_bessel_i1, prims.bessel_i1)
def i1(x: Value) -> Value:
    return i1e(x) * _exp(abs(x))


@_special(prims.spherical_bessel_j0)
def spherical_bessel_j0(x: Value) -> Value:
    b = x.builder
    return b.where(equal(x, 0), 1, b.where(formulas.isinf(x), 0, b.unary("sin", x) / x))
