"""What a model asserts of its data. Core ML cannot raise, so the outputs are spoiled instead."""

import functools
from collections.abc import Sequence

import sympy
import torch
from torch import fx

from pippin.capture.program import Assertion
from pippin.lowering import shapes
from pippin.lowering.constants import INT32
from pippin.lowering.interpreter import Interpreter
from pippin.lowering.value import Value
from pippin.package.types import DType

aten = torch.ops.aten

_READS_NUMBER = (aten.item, aten._local_scalar_dense, aten._assert_async)


def subjects_of(assertions: Sequence[Assertion]) -> list[fx.Node]:
    """The nodes to lower before `spoiled_unless`."""
    return [_subject(node) for each in assertions for node in each.sources.values()]


def spoiled_unless(
    b: Interpreter, assertions: Sequence[Assertion], outputs: list[Value]
) -> list[Value]:
    """If an assertion fails, floats are NaN and integers are the least int32."""
    with b.exact():
        tests = [b.value(_test(b, each)) for each in assertions if each.expression != sympy.true]
    if not tests:
        return outputs
    holds = functools.reduce(functools.partial(b.elementwise, "logical_and"), tests)
    return [b.where(holds, x, torch.nan if x.dtype is DType.FP32 else INT32.min) for x in outputs]


def _subject(node: fx.Node) -> fx.Node:
    is_number = getattr(node.target, "overloadpacket", None) in _READS_NUMBER
    return node.all_input_nodes[0] if is_number else node


def _test(b: Interpreter, assertion: Assertion) -> Value:
    """Each number is read anew, since the graph has already replaced it with what was asserted."""
    renamed = dict(b.sizes.fixed)
    for symbol, node in assertion.sources.items():
        if (subject := _subject(node)) is not node:
            number = shapes.reshape(b.value(b.values[subject]), ())
            renamed[symbol] = sympy.Dummy(**symbol.assumptions0)
            b.sizes.bind(renamed[symbol], *b.promote(number, at_least=DType.INT32))
    return b.sizes.scalar(assertion.expression.xreplace(renamed))
