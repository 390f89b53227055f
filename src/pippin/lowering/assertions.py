"""What a model asserts of its data. Core ML cannot raise, so the outputs are spoiled instead."""

import functools
import math
from collections.abc import Iterator, Sequence

import sympy

from pippin.capture.program import Assertion
from pippin.lowering import shapes
from pippin.lowering.constants import INT32
from pippin.lowering.interpreter import Interpreter
from pippin.lowering.value import Value
from pippin.package.types import DType


def spoiled_unless(
    b: Interpreter, assertions: Sequence[Assertion], outputs: list[Value]
) -> list[Value]:
    """Returns outputs that turn to NaN, or to the least int32, where an assertion fails."""
    with b.exact():
        tests = list(_tests(b, assertions))
    if not tests:
        return outputs
    holds = functools.reduce(functools.partial(b.elementwise, "logical_and"), tests)
    return [
        x if 0 in x.shape else b.where(holds, x, math.nan if x.dtype is DType.FP32 else INT32.min)
        for x in outputs
    ]


def _tests(b: Interpreter, assertions: Sequence[Assertion]) -> Iterator[Value]:
    for expression, sources in assertions:
        # Each number is read anew, since the graph may have replaced it with what was asserted.
        renamed = {symbol: sympy.Dummy(**symbol.assumptions0) for symbol in sources}
        for symbol, tensor in sources.items():
            number = shapes.reshape(b.values[tensor], ())
            b.sizes.bind(renamed[symbol], *b.promote(number, at_least=DType.INT32))
        test = expression.xreplace(b.sizes.fixed | renamed)
        # No output depends on a size that the function never computes.
        if b.sizes.knows(test):
            yield b.sizes.scalar(test)
