"""Makes the functions of one model hold each weight as one constant."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from pippin.lowering.constants import TorchConstant
from pippin.package.program import Function, Operand


def share_constants(functions: Iterable[Function]) -> None:
    """A named constant is replaced by an equal one of an earlier function, if there is one."""
    earlier: dict[Hashable, list[TorchConstant]] = defaultdict(list)
    readers: dict[Operand, str] = {}
    for function in functions:
        found: dict[TorchConstant, TorchConstant] = {}

        def shared(operand: Operand, found: dict = found) -> Operand:
            if not isinstance(operand, TorchConstant) or not operand.name:
                return operand
            if operand not in found:
                equal = (other for other in earlier[_form(operand)] if _equal(operand, other))
                found[operand] = next(equal, operand)
            return found[operand]

        for operation in function.block.walk():
            operation.inputs = {
                name: tuple(map(shared, operands)) for name, operands in operation.inputs.items()
            }
            for operand in operation.operands():
                if isinstance(operand, TorchConstant):
                    operand.is_tied |= readers.setdefault(operand, operation.type) != operation.type
        for constant in found.values():
            earlier[_form(constant)].append(constant)


def _form(constant: TorchConstant) -> Hashable:
    return constant.name, constant.dtype, constant.shape


def _equal(first: TorchConstant, second: TorchConstant) -> bool:
    """Views of one weight are told to be equal without reading it."""
    a, b = first.compute(), second.compute()
    return a.dtype == b.dtype and (a.is_set_to(b) or a.equal(b))
