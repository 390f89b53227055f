"""Sizes known only at run time: what can be proved of them, and the ops that compute them."""

import functools
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import fx

from pippin.capture.nodes import SYMBOLIC, is_from_data, sizes_in
from pippin.capture.sizes.dims import between
from pippin.capture.sizes.prover import is_about_layout, is_proved
from pippin.capture.trace.internals import (
    FloorDiv,
    Max,
    Min,
    ValueRanges,
    bound_sympy,
    int_oo,
)
from pippin.lowering import size_arithmetic
from pippin.lowering.value import Ops, Size, Value, plain
from pippin.package.types import MAX_RANK


def _symbols_from_data(graph: fx.Graph) -> dict[sympy.Symbol, ValueRanges]:
    given, found = set(), {}
    for node in graph.nodes:
        for number in (size for size in sizes_in(node) if isinstance(size, SYMBOLIC)):
            for symbol in number.node.expr.free_symbols:
                if node.op == "placeholder":
                    given.add(symbol)
                elif symbol not in given and is_from_data(symbol):
                    found[symbol] = number.node.shape_env.var_to_range[symbol]
    return found


class Sizes:
    def __init__(self, builder: Ops) -> None:
        self._builder = builder
        self.ranges: dict[sympy.Symbol, ValueRanges] = {}
        self.fixed: dict[sympy.Symbol, Any] = {}
        """Symbols whose value is settled in this function."""
        self._axes: ChainMap[sympy.Basic, tuple[Value, int]] = ChainMap()
        self._computed: ChainMap[sympy.Basic, Value] = ChainMap()
        self._solved: dict[sympy.Symbol, sympy.Expr] = {}
        self._renamed: dict[sympy.Symbol, sympy.Symbol] = {}
        self._vanishes: dict[sympy.Expr, bool] = {}
        self._simplest = functools.cache(self._find_simplest)

    def resolve(self, item: Any) -> Any:
        """PyTorch's symbolic number as a number if it is settled, or else as an expression."""
        if not isinstance(item, SYMBOLIC):
            return item
        expression = item.node.expr
        if self._renamed:
            expression = sympy.sympify(expression.xreplace(self._renamed))
        size = plain(sympy.sympify(expression.xreplace(self.fixed)) if self.fixed else expression)
        return self._simplest(size) if isinstance(item, torch.SymInt) else size

    def _find_simplest(self, size: Size) -> Size:
        """A number, if clamping leaves only that. It may be 1, which then must broadcast."""
        if isinstance(size, int) or len(size.free_symbols) != 1 or not size.has(Min):
            return size
        ranges = self._possible(size)
        first = size.xreplace({symbol: found.lower for symbol, found in ranges.items()})
        is_constant = first.is_Integer and is_proved(sympy.Eq(size, first), ranges)
        return plain(first) if is_constant else size

    def fresh(self) -> sympy.Symbol:
        return sympy.Dummy(integer=True, nonnegative=True)

    def learn(self, value: Value) -> None:
        """Notes where each size of `value` can be read, unless that is known already."""
        if value.rank > MAX_RANK and value.producer:
            return
        for axis, size in enumerate(value.shape):
            if not isinstance(size, int) and not self.knows(size):
                self._axes[size] = value, axis
                self._solve(size)

    def bind(self, symbol: sympy.Symbol, scalar: Value) -> None:
        self._computed[symbol] = scalar

    def knows(self, expression: Any) -> bool:
        return expression in self._axes or all(
            symbol in self._axes or symbol in self._computed or symbol in self._solved
            for symbol in getattr(expression, "free_symbols", ())
        )

    def bounds(self, size: Size) -> tuple[float, float]:
        """The least and greatest values that `size` can take."""
        if isinstance(size, int):
            return size, size
        found = bound_sympy(size, self.ranges)
        lower = -math.inf if found.lower == -int_oo else plain(found.lower)
        return lower, math.inf if found.upper == int_oo else plain(found.upper)

    def is_at_most(self, size: Size, limit: Size) -> bool:
        """Whether `size <= limit` is proved for all inputs."""
        return self.bounds(plain(limit - size))[0] >= 0

    def allow_zero(self, size: Size) -> None:
        """Notes that a size with no name counts something in the data."""
        if isinstance(size, sympy.Dummy):
            self.ranges[size] = ValueRanges(0, int_oo)

    def may_be_zero(self, size: Size) -> bool:
        """Whether `size` is not proved to be positive for every input."""
        if isinstance(size, int):
            return size <= 0
        if size not in self._vanishes:
            self._vanishes[size] = not is_proved(size > 0, self._possible(size))
        return self._vanishes[size]

    def _possible(self, size: sympy.Expr) -> dict[sympy.Symbol, ValueRanges]:
        """The ranges of a size's symbols. Only one that counts data can be 0."""
        ranges = {}
        for symbol in size.free_symbols:
            lower, upper = self.bounds(symbol)
            is_nameless = isinstance(symbol, sympy.Dummy)
            is_count = symbol in self.ranges if is_nameless else is_from_data(symbol)
            ranges[symbol] = between(min(max(lower, 0 if is_count else 1), upper), upper)
        return ranges

    def always_holds(self, condition: sympy.Basic) -> bool:
        """Whether a guard of PyTorch's holds for all inputs. As there, 1 is like any other size."""
        condition = sympy.sympify(condition.xreplace(self.fixed))
        ranges = {
            symbol: found & ValueRanges(2, int_oo) if found.upper >= 2 else found
            for symbol, found in self.ranges.items()
        }
        return is_about_layout(condition) or is_proved(condition, ranges)

    def minimum(self, first: Size, second: Size) -> Size:
        if self.is_at_most(first, second):
            return first
        return second if self.is_at_most(second, first) else Min(first, second)

    def maximum(self, first: Size, second: Size) -> Size:
        if self.is_at_most(first, second):
            return second
        return first if self.is_at_most(second, first) else Max(first, second)

    def vector(self, sizes: Sequence[Size]) -> Value:
        for size in sizes:
            if size in self._axes and (source := self._axes[size][0]).shape == tuple(sizes):
                return self._builder.emit("shape", x=source)
        return self._builder.emit("concat", values=list(map(self.scalar, sizes)), axis=0)

    def scalar(self, expression: Any) -> Value:
        """Emits the ops that compute an expression of sizes, with rank 0."""
        expression = plain(expression)
        if not isinstance(expression, sympy.Basic):
            return self._builder.literal(expression)
        if expression not in self._computed:
            with self._builder.exact():
                self._computed[expression] = self._compute(expression)
        return self._computed[expression]

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self._axes, self._computed
        self._axes, self._computed = self._axes.new_child(), self._computed.new_child()
        try:
            yield
        finally:
            self._axes, self._computed = outer

    @contextmanager
    def own_symbols(self, graph: fx.Graph) -> Iterator[None]:
        """Gives the sizes that `graph` takes from data new symbols, for one call of it.

        A graph may be called many times, and one traced apart reuses the names of the main one's.
        """
        outer = self._renamed
        self._renamed = dict(outer)
        for symbol, found in _symbols_from_data(graph).items():
            self._renamed[symbol] = sympy.Dummy(**symbol.assumptions0)
            self.ranges[self._renamed[symbol]] = found
        try:
            yield
        finally:
            self._renamed = outer

    def _solve(self, size: sympy.Expr) -> None:
        """Recovers the root of a derived size, such as `n` from an input of size `2 * n + 1`."""
        offset, term = size.as_coeff_Add()
        factor, root = term.as_coeff_Mul()
        if root.is_Symbol and root != size:
            whole = self.fresh()
            self._axes[whole] = self._axes[size]
            self._solved[root] = FloorDiv(whole - offset, factor)

    def _compute(self, expression: sympy.Basic) -> Value:
        b = self._builder
        if expression in self._axes:
            value, axis = self._axes[expression]
            return b.emit("gather", x=b.emit("shape", x=value), indices=axis, axis=0)
        if expression in self._solved:
            return self.scalar(self._solved[expression])
        return size_arithmetic.compute(b, expression)
