"""Small linear systems, by elimination unrolled over the columns."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, ops

from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.formulas import equal
from pippin.lowering.indices import positions
from pippin.lowering.ops.reductions import first_extreme, reduce
from pippin.lowering.registry import decomposes, lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Value, is_static
from pippin.package.types import DType

aten = ops.aten

LARGEST_MATRIX = 64


class Elimination(NamedTuple):
    solution: Value
    pivots: Value
    """On a last axis. Each is negated if rows were swapped, so they multiply to the determinant."""


def _order(matrix: Value) -> int:
    order = matrix.shape[-1]
    if not is_static(order) or not 0 < order <= LARGEST_MATRIX:
        columns = order if is_static(order) else "a flexible number of"
        raise Unsupported(
            f"the matrix has {columns} columns; Core ML has no solver, and Pippin writes one out"
            f" for a fixed size from 1 to {LARGEST_MATRIX}",
            "Solve it outside the model, or pass fallback=True.",
        )
    return order


def _line(x: Value, axis: int, index: int) -> Value:
    return shapes.narrow(x, axis, index, index + 1)


def _eliminate(matrix: Value, right: Value) -> Elimination:
    """Gauss and Jordan's method, with partial pivoting. A singular matrix solves to inf or NaN."""
    b, order = matrix.builder, _order(matrix)
    batch = shapes.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    rest = shapes.concat([shapes.expand(x, (*batch, *x.shape[-2:])) for x in (matrix, right)], -1)
    rows, pivots = positions(rest, -2), []
    with b.exact():
        for step in range(order):
            sizes = b.where(rows >= step, abs(_line(rest, -1, 0)), -1)
            _, best = first_extreme(sizes, "reduce_max", -2, keepdim=True)
            row = reduce(b.where(equal(rows, best), rest, 0), "reduce_sum", -2, keepdim=True)
            rest = b.where(equal(rows, best), _line(rest, -2, step), rest)
            pivot = _line(row, -1, 0)
            pivots.append(b.where(equal(best, step), pivot, -pivot))
            row = row / b.where(equal(pivot, 0), 1, pivot)
            rest = b.where(equal(rows, step), row, rest - _line(rest, -1, 0) * row)
            rest = shapes.narrow(rest, -1, 1, rest.shape[-1])
        found = shapes.concat(pivots, -1)
        is_regular = reduce(b.cast(found, DType.BOOL), "reduce_min", -1, keepdim=True)
        return Elimination(rest / is_regular, shapes.squeeze(found, -2))


def _invert(matrix: Value) -> Elimination:
    return _eliminate(matrix, matrix.builder.constant(torch.eye(_order(matrix))))


def _first(failed: Value) -> Value:
    """LAPACK's `info`: the first step that failed, counted from 1, or else 0."""
    any_failed, step = first_extreme(failed, "reduce_max", -1, keepdim=False)
    return any_failed * (step + 1)


@lowers(aten.linalg_inv_ex)
def inverse(b: Builder, matrix: Value, *, check_errors: bool) -> tuple[Value, Value]:
    solution, pivots = _invert(matrix)
    return solution, _first(equal(pivots, 0))


@lowers(aten._linalg_det)
def determinant(b: Builder, matrix: Value) -> tuple[Value, None, None]:
    with b.exact():
        return reduce(_invert(matrix).pivots, "reduce_prod", -1), None, None


@lowers(aten._linalg_slogdet)
def log_determinant(b: Builder, matrix: Value) -> tuple[Value, Value, None, None]:
    pivots = _invert(matrix).pivots
    with b.exact():
        sign = reduce(b.unary("sign", pivots), "reduce_prod", -1)
        return sign, reduce(b.unary("log", abs(pivots)), "reduce_sum", -1), None, None


def _solve(matrix: Value, right: Value, left: bool) -> Value:
    if left:
        return _eliminate(matrix, right).solution
    transposed = (shapes.transpose(x, -2, -1) for x in (matrix, right))
    return shapes.transpose(_eliminate(*transposed).solution, -2, -1)


@lowers(aten._linalg_solve_ex)
def solve(b: Builder, matrix: Value, right: Value, *, left: bool, check_errors: bool) -> Any:
    is_vector = right.rank == 1 or right.shape == matrix.shape[:-1]
    solution = _solve(matrix, shapes.unsqueeze(right, -1) if is_vector else right, left)
    info = _first(equal(_invert(matrix).pivots, 0))
    return shapes.reshape(solution, b.result.shape), None, None, info


@lowers(aten.linalg_solve_triangular)
def solve_triangular(
    b: Builder, matrix: Value, right: Value, *, upper: bool, left: bool, unitriangular: bool
) -> Value:
    """By substitution, which needs no pivots."""
    if not left:
        matrix, right, upper = *(shapes.transpose(x, -2, -1) for x in (matrix, right)), not upper
    rows, steps = positions(matrix, -2), range(_order(matrix))
    with b.exact():
        for step in reversed(steps) if upper else steps:
            column = _line(matrix, -1, step)
            row = _line(right, -2, step) / (1 if unitriangular else _line(column, -2, step))
            unsolved = b.where(rows < step if upper else rows > step, column, 0)
            right = b.where(equal(rows, step), row, right - unsolved * row)
    return right if left else shapes.transpose(right, -2, -1)


@lowers(aten.linalg_cholesky_ex)
def cholesky(b: Builder, matrix: Value, *, upper: bool, check_errors: bool) -> tuple[Value, Value]:
    rest = shapes.transpose(matrix, -2, -1) if upper else matrix
    rows, columns, pivots = positions(rest, -2), [], []
    with b.exact():
        for step in range(_order(matrix)):
            column = _line(rest, -1, step)
            pivots.append(_line(column, -2, step))
            columns.append(b.where(rows >= step, column / b.unary("sqrt", pivots[-1]), 0))
            rest = rest - columns[-1] * shapes.transpose(columns[-1], -2, -1)
    factor, failed = shapes.concat(columns, -1), ~(shapes.concat(pivots, -1) > 0)
    info = _first(shapes.squeeze(failed, -2))
    return shapes.transpose(factor, -2, -1) if upper else factor, info


# Later releases of PyTorch no longer have this op.
@decomposes(*([aten.cholesky] if hasattr(aten, "cholesky") else []))
def old_cholesky(matrix: Tensor, upper: bool = False) -> Tensor:
    return torch.linalg.cholesky_ex(matrix, upper=upper).L


@decomposes(aten.cholesky_solve)
def cholesky_solve(right: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    halfway = torch.linalg.solve_triangular(lower, right, upper=False)
    return torch.linalg.solve_triangular(lower.mT, halfway, upper=True)


@decomposes(aten.cholesky_inverse)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    return cholesky_solve(identity, factor, upper)


@decomposes(aten.triangular_solve)
def triangular_solve(
    right: Tensor,
    matrix: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> tuple[Tensor, Tensor]:
    solution = torch.linalg.solve_triangular(
        matrix.mT if transpose else matrix,
        right,
        upper=upper != transpose,
        unitriangular=unitriangular,
    )
    return solution, matrix.expand(*solution.shape[:-2], -1, -1)


@decomposes(aten._cdist_forward)
def distances(x: Tensor, y: Tensor, order: float, _: int | None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1)


@decomposes(aten._pdist_forward)
def distances_within(x: Tensor, order: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], order, -1)
