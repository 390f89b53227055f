"""Complex numbers. A complex tensor is a real one with a last axis of two: real, imaginary.

Arithmetic takes that apart and stacks it again. A stack that only the next op reads is dead code.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, ops

from pippin.capture.trace.internals import pytree
from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.registry import decomposes, lowers
from pippin.lowering.value import Value
from pippin.package.types import DType

aten, prims = ops.aten, ops.prims
on_complex = functools.partial(decomposes, pairs=True)


def join(real: Value, imaginary: Value) -> Value:
    b, shape = real.builder, shapes.broadcast_shapes(real.shape, imaginary.shape)
    both = [b.full(shape, part, DType.FP32) for part in (real, imaginary)]
    pair = shapes.stack(both, len(shape))
    pair.parts = both
    return pair


def split(z: Value) -> list[Value]:
    return z.parts or [shapes.squeeze(shapes.narrow(z, -1, i, i + 1), -1) for i in range(2)]


@lowers(aten.view_as_real, aten.view_as_real_copy, pairs=True)
@lowers(aten.view_as_complex, aten.view_as_complex_copy, pairs=True)
def same(b: Builder, x: Value) -> Value:
    return x


@lowers(aten.complex, pairs=True)
def from_parts(b: Builder, real: Value, imaginary: Value) -> Value:
    return join(real, imaginary)


@lowers(prims.real, pairs=True)
def real_part(b: Builder, z: Value) -> Value:
    return split(z)[0]


@lowers(prims.imag, pairs=True)
def imaginary_part(b: Builder, z: Value) -> Value:
    return split(z)[1]


def parts(z: Any) -> tuple[Any, Any]:
    """The real and imaginary parts of a tensor or a number, complex or not."""
    if isinstance(z, Tensor):
        return (prims.real(z), prims.imag(z)) if z.is_complex() else (z, torch.zeros_like(z))
    return (z.real, z.imag) if isinstance(z, complex) else (z, 0)


def _pair(real: Tensor, imaginary: Tensor) -> Tensor:
    dtype = torch.promote_types(torch.result_type(real, imaginary), torch.float32)
    return torch.complex(real.to(dtype), imaginary.to(dtype))


def _is_complex(z: Any) -> bool:
    return z.is_complex() if isinstance(z, Tensor) else isinstance(z, complex)


# Each part of the result is the same op on that part of the operands.
_PARTWISE = (
    *("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "copy", "view"),
    *("reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "t"),
    *("permute", "transpose", "slice", "select", "split", "split_with_sizes", "unbind", "cat"),
    *("stack", "flip", "roll", "repeat", "diagonal", "unfold", "as_strided", "tril", "triu"),
    *("index", "index_select", "gather", "index_put", "index_add", "index_copy", "scatter_add"),
    *("slice_scatter", "select_scatter", "diagonal_scatter", "constant_pad_nd", "masked_fill"),
    *("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d", "where"),
    *("neg", "sum", "mean", "cumsum", "full", "full_like", "new_full", "fill", "scalar_tensor"),
    *("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty"),
    *("empty_strided", "new_empty_strided", "empty_permuted", "add", "sub", "rsub"),
)
_NOT_DATA = ("index", "indices", "mask", "condition", "alpha")


def _partwise(op: Any, *args: Any, **kwargs: Any) -> Any:
    schema = {argument.name: str(argument.type) for argument in op._schema.arguments}
    given = dict(zip(schema, args, strict=False)) | kwargs
    if isinstance(alpha := given.get("alpha"), complex):
        return NotImplemented if alpha.imag else _partwise(op, **given | {"alpha": alpha.real})

    def part(which: int, name: str, item: Any) -> Any:
        if isinstance(item, torch.dtype):
            return item.to_real()
        is_data = name not in _NOT_DATA and schema[name] in ("Tensor", "List[Tensor]", "number")
        return pytree.tree_map(lambda z: parts(z)[which], item) if is_data else item

    calls = ({name: part(which, name, item) for name, item in given.items()} for which in range(2))
    return pytree.tree_map(_like, op(**given), *(op(**call) for call in calls))


def _like(example: Tensor, real: Tensor, imaginary: Tensor) -> Tensor:
    return _pair(real, imaginary) if example.is_complex() else real


def _bilinear(product: Callable[[Any, Any], Tensor], x: Any, y: Any) -> Tensor:
    if not _is_complex(x):
        return _pair(*(product(x, part) for part in parts(y)))
    if not _is_complex(y):
        return _pair(*(product(part, y) for part in parts(x)))
    (a, b), (c, d) = parts(x), parts(y)
    return _pair(product(a, c) - product(b, d), product(a, d) + product(b, c))


for _name in _PARTWISE:
    _packet = getattr(aten, _name)
    for _op in (getattr(_packet, overload) for overload in _packet.overloads()):
        if _op is not aten.view.dtype:
            on_complex(_op)(functools.partial(_partwise, _op))
for _packet in (aten.mul, aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot):
    on_complex(_packet)(functools.partial(_bilinear, _packet))


@on_complex(aten.einsum)
def einsum(equation: str, operands: list[Tensor], *, path: Any = None) -> Tensor:
    if len(operands) != 2:
        return NotImplemented
    return _bilinear(functools.partial(torch.einsum, equation), *operands)


@on_complex(aten._to_copy, prims.convert_element_type)
def to(z: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    dtype, (real, imaginary) = dtype or z.dtype, parts(z)
    if dtype.is_complex:
        return torch.complex(real.to(dtype.to_real()), imaginary.to(dtype.to_real()))
    return z != 0 if dtype == torch.bool else real.to(dtype)


@on_complex(aten.ones)
def ones(size: list[int], **options: Any) -> Tensor:
    return torch.full(size, 1, **options)


@on_complex(aten.div.Tensor, aten.div.Scalar)
def div(x: Any, y: Any) -> Tensor:
    if not _is_complex(y):
        return _pair(*(part / y for part in parts(x)))
    # Dividing twice by the size, and not once by its square, keeps it in range.
    size = abs(y)
    return x / size * _conjugate(y / size)


def _conjugate(z: Any) -> Any:
    real, imaginary = parts(z)
    return _pair(real, -imaginary) if isinstance(z, Tensor) else z.conjugate()


def _exp(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return torch.polar(real.exp(), imaginary)


def _sin(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return _pair(real.sin() * imaginary.cosh(), real.cos() * imaginary.sinh())


def _power(z: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return functools.reduce(torch.mul, [z] * int(exponent))
    base = z if isinstance(z, Tensor) else torch.full_like(exponent, z)
    return torch.where((base == 0) & (exponent != 0), 0, (_log(base) * exponent).exp())


def _log(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return _pair(torch.hypot(real, imaginary).log(), torch.atan2(imaginary, real))


def _equal(x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = parts(x), parts(y)
    return (a == c) & (b == d)


_IDENTITIES: dict[tuple[Any, ...], Callable[..., Tensor]] = {
    (aten.real,): lambda z: parts(z)[0],
    (aten.imag,): lambda z: parts(z)[1],
    (aten._conj, aten._conj_physical, aten.conj_physical, prims.conj): _conjugate,
    (aten.resolve_conj, aten.resolve_neg): torch.clone,
    (aten._neg_view, prims.neg): torch.neg,
    (aten.polar,): lambda size, angle: _pair(size * angle.cos(), size * angle.sin()),
    (aten.abs,): lambda z: torch.hypot(*parts(z)),
    (aten.angle,): lambda z: torch.atan2(*reversed(parts(z))),
    (aten.sgn,): lambda z: z / torch.where(z == 0, 1, z.abs()),
    (aten.reciprocal,): lambda z: div(1, z),
    (aten.exp,): _exp,
    (aten.cos,): lambda z: (_exp(z * 1j) + _exp(z * -1j)) / 2,
    (aten.sin,): _sin,
    (aten.log,): _log,
    (aten.pow,): _power,
    (aten.sqrt,): lambda z: torch.polar(z.abs().sqrt(), z.angle() / 2),
    (aten.eq,): _equal,
    (aten.ne,): lambda x, y: ~_equal(x, y),
    (aten.isnan,): lambda z: torch.logical_or(*map(torch.isnan, parts(z))),
    (aten.ones_like,): lambda z, **options: torch.full_like(z, 1, **options),
    (aten.new_ones,): lambda z, size, **options: z.new_full(size, 1, **options),
    (aten.linalg_vector_norm,): lambda z, *how, **_: torch.linalg.vector_norm(z.abs(), *how),
}
for _targets, _identity in _IDENTITIES.items():
    on_complex(*_targets)(_identity)
