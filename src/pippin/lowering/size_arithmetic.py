"""The ops that compute one step of an expression of sizes."""

import functools

import sympy
import torch

from pippin.capture.trace.internals import PythonReferenceAnalysis, sympy_interp
from pippin.lowering.formulas import modulo
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Ops, Value, plain
from pippin.package.types import DType

# By the names of SymPy's and PyTorch's expression classes.
_CHAINED = {
    "Add": "add",
    "Mul": "mul",
    "Max": "maximum",
    "Min": "minimum",
    "FloorDiv": "floor_div",
    "CleanDiv": "floor_div",
    "IntTrueDiv": "real_div",
    "FloatTrueDiv": "real_div",
    "Equality": "equal",
    "Unequality": "not_equal",
    "StrictLessThan": "less",
    "LessThan": "less_equal",
    "StrictGreaterThan": "greater",
    "GreaterThan": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
}
_POWERS = ("Pow", "FloatPow", "PowByNatural")
_ROUNDED = {
    **dict.fromkeys(("floor", "FloorToInt"), "floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "ceil"),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), "trunc"),
    "RoundToInt": "round",
}
_FUNCTIONS = {
    f"OpaqueUnaryFn_{name}": name
    for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh", "atan")
}
_LONGEST_TABLE = 1 << 13


def compute(b: Ops, expression: sympy.Basic) -> Value:
    kind, scalar = type(expression).__name__, b.sizes.scalar
    if kind in _ROUNDED:
        return _rounded(b, expression, _ROUNDED[kind])
    if kind in _POWERS:
        return _power(b, expression)
    if kind in ("Add", "Mul") and expression.is_rational:
        numerator, denominator = expression.as_numer_denom()
        if denominator != 1:
            # SymPy writes a division that it knows to be exact with a fraction.
            return scalar(numerator) // scalar(denominator)
    if kind == "Add":
        subtracted = [-term for term in expression.args if term.could_extract_minus_sign()]
        if 0 < len(subtracted) < len(expression.args):
            taken = sympy.Add(*subtracted)
            return scalar(expression + taken) - scalar(taken)
    if kind == "Piecewise" and len(expression.args) == 2:
        (if_true, condition), (if_false, _) = expression.args
        return b.where(scalar(condition), scalar(if_true), scalar(if_false))

    operands = [scalar(argument) for argument in expression.args]
    if kind in _CHAINED:
        return functools.reduce(functools.partial(b.elementwise, _CHAINED[kind]), operands)
    if kind in _FUNCTIONS:
        return b.unary(_FUNCTIONS[kind], operands[0])
    match kind:
        case "Mod" | "PythonMod":
            return modulo(*operands)
        case "ToFloat":
            return b.cast(operands[0], DType.FP32)
        case "Not":
            return ~operands[0]
        case "Abs":
            return abs(operands[0])
        case "Identity":
            return operands[0]
        case "Where":
            return b.where(*operands)
    return _required_table(b, expression)


def _power(b: Ops, expression: sympy.Basic) -> Value:
    base, exponent = expression.args
    if exponent.is_Integer and exponent < 0:
        return 1 / b.sizes.scalar(base**-exponent)
    if exponent.is_Integer and base.is_integer:
        return functools.reduce(Value.__mul__, [b.sizes.scalar(base)] * int(exponent))
    if expression.is_integer:
        return _required_table(b, expression)
    return b.elementwise("pow", b.cast(b.sizes.scalar(base), DType.FP32), b.sizes.scalar(exponent))


def _rounded(b: Ops, expression: sympy.Basic, how: str) -> Value:
    """Rounds as Python does in float64. float32 can land on the other side of a whole number."""
    (number,), scalar = expression.args, b.sizes.scalar
    if how == "trunc" and b.sizes.bounds(number)[0] >= 0:
        how = "floor"
    if (ratio := _as_ratio(number)) and how in ("floor", "ceil"):
        top, bottom = ratio
        if bottom == 1:
            return scalar(top)
        return (
            scalar(top) // scalar(bottom) if how == "floor" else -(scalar(-top) // scalar(bottom))
        )
    if (listed := _table(b, expression)) is not None:
        return listed
    if how == "round":
        # Core ML does not say which way a half goes.
        return _required_table(b, expression)
    x = scalar(number)
    return b.cast(x if how == "trunc" else b.unary(how, x), DType.INT32)


def _as_ratio(number: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr] | None:
    """Two integers whose quotient is exactly `number`: `n / 3`, or `1.5 * n`."""
    factor, rest = number.as_coeff_Mul()
    exact = sympy.Rational(factor)
    match type(rest).__name__:
        case "IntTrueDiv" if exact == 1:
            return rest.args
        case "ToFloat" if exact.q <= 256:
            return exact.p * rest.args[0], sympy.Integer(exact.q)
    return None


def _table(b: Ops, expression: sympy.Basic) -> Value | None:
    """Looks up Python's own answer, if that depends on one size with a short range."""
    symbol, *others = expression.free_symbols
    least, most = b.sizes.bounds(symbol)
    if others or not symbol.is_integer or most - least > _LONGEST_TABLE:
        return None
    if not b.sizes.may_be_zero(symbol):
        least = max(least, 1)
    try:
        answers = [
            plain(sympy_interp(PythonReferenceAnalysis, {symbol: size}, expression))
            for size in range(int(least), int(most) + 1)
        ]
    except (ArithmeticError, KeyError, NotImplementedError, ValueError):
        return None
    table = b.constant(torch.tensor(answers))
    return b.emit("gather", x=table, indices=b.sizes.scalar(symbol - least), axis=0)


def _required_table(b: Ops, expression: sympy.Basic) -> Value:
    if (listed := _table(b, expression)) is None:
        raise Unsupported(
            f"the size {expression} cannot be computed in Core ML",
            "Give this axis a fixed size, or list its sizes with sizes=.",
            "flexible-size",
        )
    return listed
