"""Finds GELU and SiLU written by hand, in whatever order their sums and products come."""

import math
from collections import defaultdict
from collections.abc import Mapping

from pippin.lowering.passes.lean.graph import Graph, number
from pippin.package.program import Operand, Operation

Polynomial = Mapping[tuple[Operand, ...], float]
"""The coefficient of each product of operands."""

_DEPTH = 5
_ROOT = math.sqrt(2 / math.pi)
# By the function inside: the coefficients of x, x^2 and x^3 in its argument, and the fused op.
_FORMS: dict[str, list[tuple[tuple[float, ...], str, dict[str, str]]]] = {
    "tanh": [((_ROOT, 0, _ROOT * 0.044715), "gelu", {"mode": "TANH_APPROXIMATION"})],
    "erf": [((math.sqrt(0.5),), "gelu", {"mode": "EXACT"})],
    "sigmoid": [((1,), "silu", {}), ((1.702,), "gelu", {"mode": "SIGMOID_APPROXIMATION"})],
}


def fuse(graph: Graph, operation: Operation) -> bool:
    """x sigmoid(p(x)), or (x + x f(p(x))) / 2 where f is tanh or erf."""
    if operation.type not in ("mul", "add", "real_div") or operation in graph.exact:
        return False
    outer = _expanded(graph, operation, _DEPTH)
    pair = max(outer, key=len)
    for x, gate in (pair, pair[::-1]) if len(pair) == 2 else ():
        if inner := graph.private(gate, *_FORMS):
            wanted = {pair: 1.0} if inner.type == "sigmoid" else {pair: 0.5, (x,): 0.5}
            argument = _polynomial(graph, inner.operand("x"), _DEPTH)
            for coefficients, op_type, options in _FORMS[inner.type]:
                powers = {(x,) * n: each for n, each in enumerate(coefficients, 1) if each}
                if _is_close(outer, wanted) and _is_close(argument, powers):
                    return graph.become(operation, op_type, x=x, **options)
    return False


def _polynomial(graph: Graph, operand: Operand, depth: int) -> Polynomial:
    """The activation's input has several uses, so the expansion stops there."""
    if (constant := number(operand)) is not None:
        return {(): constant}
    producer = graph.private(operand, "mul", "add", "real_div", "pow", "square")
    return _expanded(graph, producer, depth - 1) if producer and depth else {(operand,): 1}


def _expanded(graph: Graph, operation: Operation, depth: int) -> Polynomial:
    x = operation.operand("x")
    if operation.type in ("pow", "square"):
        power = 2 if operation.type == "square" else number(operation.operand("y"))
        return {(x,) * int(power): 1} if power in (2, 3) else {(*operation.outputs,): 1}
    first, y = _polynomial(graph, x, depth), operation.operand("y")
    if operation.type == "real_div":
        if not (divisor := number(y)):
            return {(*operation.outputs,): 1}
        second: Polynomial = {(): 1 / divisor}
    else:
        second = _polynomial(graph, y, depth)
    if len(first) * len(second) > 4:
        return {(*operation.outputs,): 1}
    total: dict[tuple[Operand, ...], float] = defaultdict(float)
    if operation.type == "add":
        for term, coefficient in (*first.items(), *second.items()):
            total[term] += coefficient
    else:
        for left, factor in first.items():
            for right, coefficient in second.items():
                total[tuple(sorted(left + right, key=id))] += factor * coefficient
    return total


def _is_close(found: Polynomial, wanted: Polynomial) -> bool:
    """To the rounding of constants to float32."""
    return found.keys() == wanted.keys() and all(
        math.isclose(found[term], wanted[term], rel_tol=1e-6) for term in wanted
    )
