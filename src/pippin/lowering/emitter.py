"""Appends MIL ops to a function, each type-checked by Apple's definition and emitted only once."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import sympy
import torch

from pippin.lowering import high_rank
from pippin.lowering.constants import TorchConstant, logical_dtype
from pippin.lowering.definitions import infer, placeholder_size
from pippin.lowering.sizes import Sizes
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Ops, Shape, Size, Value, is_static, tensors_in
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.inference import Form
from pippin.package.program import Block, Operation, Origin, Variable
from pippin.package.types import MAX_RANK, DType, StateType, Target, TensorType

# Constants this small are parameters, such as axes: type inference sees their values.
_PARAMETER_SIZE = 16
# Folded constants up to this size are computed at once, and larger ones when they are written.
EAGER_SIZE = 1 << 14


class Emitter:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.block = Block([], [])
        self.sizes = Sizes(self._builder)
        self.origin = Origin()
        self.exact_operations: set[Operation] = set()
        """Ops that must stay in fp32."""
        self.states: dict[str, Value] = {}
        self._is_exact = False
        self._emitted: ChainMap[Hashable, list[Value]] = ChainMap()
        self._parameters: dict[Hashable, Value] = {}
        self._forms: dict[Constant, Form] = {}
        self._writes = 0

    @property
    def _builder(self) -> Ops:
        return cast(Ops, self)

    def variable(self, name: str, dtype: DType, shape: Shape) -> Value:
        """A value that comes from outside: an input of the function or of a block."""
        declared = tuple(size if isinstance(size, int) else None for size in shape)
        return Value(self._builder, Variable(name, TensorType(dtype, declared)), dtype, shape)

    def constant(self, tensor: torch.Tensor, name: str = "") -> Value:
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        dtype = logical_dtype(tensor.dtype)
        is_parameter = tensor.numel() <= _PARAMETER_SIZE and not tensor.is_meta
        key = (tensor.dtype, tensor.shape, repr(tensor.tolist())) if is_parameter else None
        if key in self._parameters:
            return self._parameters[key]
        value = self.lazy(lambda: tensor, dtype, tuple(tensor.shape), name)
        if is_parameter:
            self._parameters[key] = value
        return value

    def lazy(
        self, compute: Callable[[], torch.Tensor], dtype: DType, shape: Shape, name: str = ""
    ) -> Value:
        return Value(self._builder, TorchConstant(compute, dtype, shape, name), dtype, shape)

    def fold(
        self,
        function: Callable[..., torch.Tensor],
        *constants: Value,
        shape: Sequence[int],
        dtype: DType | None = None,
    ) -> Value:
        """The constant `function(*constants)`. It takes the first one's name and default dtype."""

        def compute() -> torch.Tensor:
            return function(*(constant.data() for constant in constants))

        first = constants[0]
        if torch.Size(shape).numel() <= EAGER_SIZE:
            return self.constant(compute(), first.operand.name)
        return self.lazy(compute, dtype or first.dtype, tuple(shape), first.operand.name)

    def shared(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` gives, made once for each key, so that its constants are stored once."""
        if key not in self._emitted:
            self._emitted[key] = make()
        return self._emitted[key]

    def emit(self, op_type: str, *, sized: Sequence[Size] | None = None, **inputs: Any) -> Value:
        """One MIL op, exactly as given. Inputs are values, literals or lists of sizes.

        `sized` is the result's shape, for an op that takes it as a computed input.
        """
        (result,) = self.emit_several(op_type, sized=sized, **inputs)
        return result

    def emit_several(
        self, op_type: str, *, sized: Sequence[Size] | None = None, **inputs: Any
    ) -> list[Value]:
        """Like `emit`, for an op with several results."""
        if high_rank.is_needed(op_type, inputs, sized):
            return high_rank.emit(self._builder, op_type, inputs, sized)
        if any(0 in value.shape for item in inputs.values() for value in tensors_in(item)):
            raise Unsupported("it reads an empty tensor", "Skip the call when the tensor is empty.")
        given = {name: self._values(item) for name, item in inputs.items() if item is not None}
        operands = {name: tuple(v.operand for v in values) for name, values in given.items()}
        epoch = self._writes if op_type == "read_state" else 0
        key = (op_type, self._is_exact, epoch, *operands.items())
        if key in self._emitted:
            return list(self._emitted[key])

        symbols: dict[Size, sympy.Symbol] = {}
        forms = tuple(
            (name, tuple(self._form(value, symbols, name) for value in values))
            for name, values in given.items()
        )
        inferred = infer(op_type, self.target, forms)
        meanings = {symbol: size for size, symbol in symbols.items()}
        types = [
            (
                form.dtype,
                [_meaning(size, meanings) for size in form.shape] if sized is None else sized,
            )
            for form in inferred.outputs
        ]
        results = self.append(Operation(op_type, operands | inferred.defaults, []), types)
        for result in results:
            result.inputs = inputs
        if not op_type.startswith("random_"):
            self._emitted[key] = results
        return list(results)

    def append(
        self, operation: Operation, types: Sequence[tuple[DType, Sequence[Size | None]]]
    ) -> list[Value]:
        """Adds an op whose result types the caller knows. None is a size that has no name yet."""
        results = []
        for dtype, shape in types:
            sizes = tuple(self.sizes.fresh() if size is None else size for size in shape)
            result = self.variable("", dtype, sizes)
            result.producer = operation
            self.sizes.learn(result)
            results.append(result)
        operation.outputs = [cast(Variable, result.operand) for result in results]
        operation.origin = self.origin
        self.block.operations.append(operation)
        if self._is_exact:
            self.exact_operations.add(operation)
        return results

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Keeps the ops emitted inside in fp32, at any precision."""
        before, self._is_exact = self._is_exact, True
        try:
            yield
        finally:
            self._is_exact = before

    @contextmanager
    def nested_block(self) -> Iterator[Block]:
        """Sends the ops emitted inside to a new block, for a branch or a loop."""
        outer = self.block, self._emitted
        self.block, self._emitted = Block([], []), self._emitted.new_child()
        try:
            with self.sizes.scope():
                yield self.block
        finally:
            self.block, self._emitted = outer

    def state(self, name: str, shape: Sequence[int]) -> Value:
        """Declares a state on first use. Core ML keeps it in fp16, and starts it at zero."""
        if self.target < Target.IOS18:
            raise Unsupported("Core ML has state only from ios18", 'Pass target="ios18".')
        if len(shape) > MAX_RANK:
            raise high_rank.too_many_axes(tuple(shape), "a buffer kept as state")
        if name not in self.states:
            variable = Variable(name, StateType(TensorType(DType.FP16, tuple(shape))))
            self.states[name] = Value(self._builder, variable, DType.FP16, tuple(shape))
        return self.states[name]

    def read_state(self, state: Value) -> Value:
        return self.emit("cast", x=self.emit("read_state", input=state), dtype="fp32")

    def write_state(self, state: Value, value: Value) -> None:
        data = self.emit("cast", x=value, dtype="fp16")
        write = Operation("write_state", {"input": (state.operand,), "data": (data.operand,)}, [])
        self.append(write, [])
        self._writes += 1

    def literal(self, item: Any) -> Value:
        """A string, number or list of them, or an expression of sizes, as a value."""
        if isinstance(item, sympy.Basic):
            return self.sizes.scalar(item)
        is_list = isinstance(item, list | tuple)
        if is_list and any(isinstance(entry, sympy.Basic) for entry in item):
            return self.sizes.vector(item)
        key = repr(list(item) if is_list else item)
        if key not in self._parameters:
            if isinstance(item, str):
                value = Value(self._builder, ArrayConstant(item), DType.STRING, ())
            elif isinstance(item, int) and not -(1 << 63) <= item < 1 << 63:
                value = self.constant(torch.tensor(float(item)))
            elif isinstance(item, float) and abs(item) > torch.finfo(torch.float32).max:
                value = self.constant(torch.tensor(item, dtype=torch.float64))
            else:
                value = self.constant(
                    torch.tensor(item, dtype=torch.int32 if key == "[]" else None)
                )
            self._parameters[key] = value
        return self._parameters[key]

    def _values(self, item: Any) -> Sequence[Value]:
        if isinstance(item, Value):
            return (item,)
        if isinstance(item, list | tuple) and item and isinstance(item[0], Value):
            return item
        return (self.literal(item),)

    def _form(self, value: Value, symbols: dict[Size, sympy.Symbol], name: str) -> Form:
        operand = value.operand
        if isinstance(operand, Variable):
            shape = value.shape
            if not is_static(*shape):
                shape = tuple(
                    size
                    if isinstance(size, int)
                    else symbols.setdefault(size, placeholder_size(len(symbols)))
                    for size in shape
                )
            return Form(value.dtype, shape, is_state=isinstance(operand.type, StateType))
        if name == "split_sizes":  # However many they are, they give the results' shapes.
            return Form(operand.dtype, operand.shape, True, tuple(operand.array().tolist()))
        if operand not in self._forms:
            if isinstance(operand, TorchConstant):
                operand.require_fit()
            is_parameter = operand.size <= _PARAMETER_SIZE
            values = tuple(operand.array().ravel().tolist()) if is_parameter else None
            self._forms[operand] = Form(operand.dtype, operand.shape, True, values)
        return self._forms[operand]


def _meaning(size: Size, meanings: dict[sympy.Symbol, Size]) -> Size | None:
    """Apple's arithmetic on symbols is exact only for sums: it does not round quotients."""
    if isinstance(size, int):
        return size
    terms = sympy.Add.make_args(size)
    if all(term in meanings or term.is_Integer for term in terms):
        return size.xreplace(meanings)
    return None
