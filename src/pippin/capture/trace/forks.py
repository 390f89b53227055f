"""Answers the tests that a model's Python makes of numbers which only a run can tell.

A test of a count or a length is a fork: one trace takes each way. Any other is an obstacle, which
is passed by a guess, so that those after it are found too.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import sympy

from pippin.capture.nodes import is_from_data
from pippin.capture.origins import refusal_at
from pippin.capture.sizes.dims import between
from pippin.capture.sizes.prover import is_about_layout, is_proved
from pippin.capture.trace.internals import ShapeEnv, ValueRanges, bound_sympy
from pippin.errors import Refusal
from pippin.package.program import Origin

_MOST_FORKS = 12
_FEW_BOXES = 8
_TYPICAL = 1009
DATA_DEPENDENT = "data-dependent Python"
BRANCH = (
    "this branch depends on the values in a tensor, which a graph of fixed steps cannot follow",
    "Use torch.where or torch.cond, or for a loop torch.while_loop. If it always goes one way, test"
    " its .item(), and say so with torch._check.",
)
LOOP = (
    "a loop or a plain number here depends on the values in a tensor",
    "Work on all the entries at once, with a mask, or use torch.while_loop.",
)


class Way(NamedTuple):
    """Which way a trace goes."""

    answers: tuple[bool, ...] = ()
    """For the first forks, whether to go as for a typical size. The rest do."""
    pins: bool = True
    """Whether a size that an untypical answer leaves only one value gets that value."""
    guess: bool = True
    """The first answer at each obstacle."""


class Fork(NamedTuple):
    condition: sympy.Basic
    """What holds on the way that was taken."""
    is_typical: bool
    place: Origin
    ranges: dict[sympy.Symbol, ValueRanges]
    """Of the sizes from the data, before either way narrows them."""
    is_of_earlier_call: bool = False

    @property
    def pins(self) -> dict[sympy.Symbol, sympy.Integer]:
        """The sizes that have only one value on this way."""
        condition, found = self.condition, {}
        if isinstance(condition, sympy.Eq) and condition.lhs in self.ranges:
            return {condition.lhs: condition.rhs} if condition.rhs.is_Integer else {}
        if condition.free_symbols <= self.ranges.keys():
            for symbol in condition.free_symbols:
                least, most = self.ranges[symbol].lower, self.ranges[symbol].upper
                if least.is_Integer and least < most:
                    above = self.ranges | {symbol: between(least + 1, most)}
                    if bound_sympy(condition, above).upper == sympy.false:
                        found[symbol] = least
        return found


class Forks:
    def __init__(self, env: ShapeEnv, way: Way) -> None:
        self._env, self._way = env, way
        self.taken: list[Fork] = []
        self.obstacles: list[Refusal] = []
        self._guesses: Counter[str] = Counter()

    def answer(self, test: sympy.Basic, place: Origin, is_own: bool, is_count: bool) -> sympy.Basic:
        """`is_own` says whether the model asks, or an op; `is_count`, whether it may fork."""
        env = self._env
        test = env.replace(test)
        typical = test.xreplace(self._typical(test))
        if isinstance(test, sympy.Expr):
            self._obstruct(place, *LOOP)
            return typical
        if not is_count or not all(symbol.is_integer for symbol in test.free_symbols):
            return self._guess(place, BRANCH)
        is_typical = isinstance(test, sympy.Ne) if test.has(sympy.Eq, sympy.Ne) else bool(typical)
        usual = test if is_typical else ~test
        if not is_own and is_about_layout(usual):
            return sympy.sympify(is_typical)
        for known in (is_typical, not is_typical):
            if self._follows(test if known else ~test):
                return sympy.sympify(known)
        if sum(not fork.is_of_earlier_call for fork in self.taken) >= _MOST_FORKS:
            return self._guess(place, LOOP)
        goes_usual = (*self._way.answers[len(self.taken) :], True)[0]
        ranges = {s: allowed for s, allowed in env.var_to_range.items() if is_from_data(s)}
        self.taken.append(fork := Fork(usual if goes_usual else ~usual, goes_usual, place, ranges))
        if self._way.pins and not goes_usual:
            for symbol, value in fork.pins.items():
                env._set_replacement(symbol, value, "fork")
        return sympy.sympify(is_typical == goes_usual)

    def start_next_call(self) -> None:
        self.taken[:] = [fork._replace(is_of_earlier_call=True) for fork in self.taken]
        self._guesses.clear()

    def _obstruct(self, place: Origin, reason: str, cure: str) -> None:
        self.obstacles.append(refusal_at(place, DATA_DEPENDENT, reason, cure, "data-dependent"))

    def _guess(self, place: Origin, cause: tuple[str, str]) -> sympy.Basic:
        """Answers take turns at each place, so that a loop ends."""
        self._obstruct(place, *cause)
        self._guesses[place.site] += 1
        return sympy.sympify(self._guesses[place.site] % 2 == self._way.guess)

    def _follows(self, test: sympy.Basic) -> bool:
        """Whether the ranges and the earlier answers prove it."""
        earlier = [fork.condition for fork in self.taken]
        related = (~each for each in earlier if each.free_symbols <= test.free_symbols)
        return test in earlier or is_proved(
            sympy.Or(test, *related), self._env.var_to_range, _FEW_BOXES
        )

    def _typical(self, test: sympy.Basic) -> Mapping[sympy.Symbol, sympy.Basic]:
        """The example's sizes, and large ones from the data; small where they count turns."""
        size = sympy.Integer(2 if isinstance(test, sympy.Expr) else _TYPICAL)
        ranges = {symbol: self._env.var_to_range[symbol] for symbol in test.free_symbols}
        within = {s: sorted((r.lower, size, r.upper))[1] for s, r in ranges.items()}
        return within | self._env.backed_var_to_val
