"""Runs a saved ExecuTorch program on any machine.

ExecuTorch's own runtime has the Core ML delegate only on Apple's systems. Here the program's
instructions are followed in Python: segments run on Pippin's runtime, and kernels on PyTorch's.
"""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.tensor import get_scalar_type, stride_from_dim_order
from torch import Tensor

from pippin.errors import PippinError
from pippin.executorch.backend import DELEGATE, unpack
from pippin.package.layout import PathLike
from pippin.package.program import Model
from pippin.runtime import Observer, from_model
from pippin.runtime.plan import Ops, as_feature
from pippin.runtime.pure_ops import aten_op, only_computes, pure_op

_COPIES = {"dim_order_ops::_to_dim_order_copy", "dim_order_ops::_clone_dim_order"}
_PRIMITIVES = "executorch_prim::"


class Program:
    """A .pte file that you trust. Its methods take and give flat lists, and keep their state.

    `ops` has a function for each custom op, as `pippin.load` takes them.
    """

    def __init__(self, path: PathLike, ops: Ops | None = None) -> None:
        try:
            self._file = deserialize_pte_binary(Path(path).expanduser().read_bytes())
        except Exception as error:  # The deserializer raises many types over a bad file.
            raise PippinError(f"ExecuTorch cannot read {path} as a program.") from error
        self._ops = ops or {}
        self._plans = {plan.name: plan for plan in self._file.program.execution_plan}
        self._folder = tempfile.TemporaryDirectory()
        self._delegates = {
            name: [self._delegate(each) for each in plan.delegates]
            for name, plan in self._plans.items()
        }
        self.reset_state()

    @property
    def segments(self) -> list[Model]:
        return [each.model.package for some in self._delegates.values() for each in some]

    def reset_state(self) -> None:
        self._values = {
            name: [self._first_value(each.val) for each in plan.values]
            for name, plan in self._plans.items()
        }
        for delegates in self._delegates.values():
            for delegate in delegates:
                delegate.model.reset_state()

    def __call__(
        self, *inputs: Any, method: str = "forward", observer: Observer | None = None
    ) -> list[Any]:
        if method not in self._plans:
            raise PippinError(f"There is no method {method!r}. There are {list(self._plans)}.")
        plan, values = self._plans[method], self._values[method]
        if len(inputs) != len(plan.inputs):
            raise PippinError(f"{method} takes {len(plan.inputs)} inputs, not {len(inputs)}.")
        for index, given in zip(plan.inputs, inputs, strict=True):
            values[index] = given.detach().clone() if isinstance(given, Tensor) else given
        instructions, position = plan.chains[0].instructions, 0
        while position < len(instructions):
            step, position = instructions[position].instr_args, position + 1
            if isinstance(step, schema.KernelCall):
                self._kernel(plan.operators[step.op_index], step.args, values)
            elif isinstance(step, schema.DelegateCall):
                self._delegates[method][step.delegate_index].run(step.args, values, observer)
            elif isinstance(step, schema.MoveCall):
                values[step.move_to] = values[step.move_from]
            elif isinstance(step, schema.JumpFalseCall) and not values[step.cond_value_index]:
                position = step.destination_instruction
        outputs = [values[index] for index in plan.outputs]
        return [each.clone() if isinstance(each, Tensor) else each for each in outputs]

    def _delegate(self, delegate: Any) -> "_Delegate":
        if delegate.id != DELEGATE:
            raise PippinError(f"This program uses {delegate.id}, which Pippin cannot run.")
        blob = self._file.program.backend_delegate_data[delegate.processed.index].data
        return _Delegate(bytes(blob), Path(tempfile.mkdtemp(dir=self._folder.name)))

    def _first_value(self, value: Any) -> Any:
        if isinstance(value, schema.Tensor):
            return self._first_tensor(value)
        if isinstance(value, schema.IntList | schema.TensorList | schema.OptionalTensorList):
            return value
        if isinstance(value, schema.Double):
            return float(value.double_val)
        return next(iter(vars(value).values()), None)

    def _first_tensor(self, tensor: Any) -> Tensor:
        dtype, is_mutable = get_scalar_type(tensor.scalar_type), tensor.allocation_info is not None
        if not tensor.data_buffer_idx or 0 in tensor.sizes:
            return torch.zeros(tensor.sizes, dtype=dtype)
        buffers = self._file.mutable_data if is_mutable else self._file.program.constant_buffer
        data = torch.frombuffer(bytearray(buffers[tensor.data_buffer_idx].storage), dtype=dtype)
        return data.as_strided(tensor.sizes, stride_from_dim_order(tensor.sizes, tensor.dim_order))

    def _kernel(self, operator: Any, indices: list[int], values: list[Any]) -> None:
        """Its last index is for the result. Those before are the arguments, `out` ones included."""
        *arguments, result = [_resolved(values[index], values) for index in indices]
        name = f"{operator.name.replace('::', '.')}.{operator.overload or 'default'}"
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                if operator.name in _COPIES:
                    made = arguments[0].to(result.dtype, copy=True)
                elif operator.name == "dim_order_ops::_empty_dim_order":
                    made = result.new_zeros(arguments[0])
                elif operator.name.startswith(_PRIMITIVES):
                    made = _primitive(operator.name.removeprefix(_PRIMITIVES), arguments)
                elif supplied := self._ops.get(name.rpartition(".")[0]):
                    outs = result if isinstance(result, list) else [result]
                    made = supplied(*arguments[: -len(outs)])
                    made = made if isinstance(result, list) else [made]
                    for index, tensor in zip(indices[-1 - len(outs) : -1], made, strict=True):
                        values[index] = tensor
                    return
                else:
                    made = _aten(name, arguments)
        except PippinError:
            raise
        except Exception as error:  # Kernels raise anything.
            reason = str(error).strip().partition("\n")[0]
            raise PippinError(f"{name} failed on the CPU: {reason}") from error
        if made is not None and not isinstance(result, list):
            values[indices[-1]] = made


class _Delegate:
    """Does as the Core ML delegate does: only tensors, of rank 1 or more, cast both ways."""

    def __init__(self, blob: bytes, folder: Path) -> None:
        package, self._inputs, self._outputs = unpack(blob, folder)
        self.model = from_model(package)

    def run(self, indices: list[int], values: list[Any], observer: Observer | None) -> None:
        tensors = [values[index] for index in indices]
        count = len(self._inputs)
        if len(tensors) != count + len(self._outputs) or not all(map(torch.is_tensor, tensors)):
            raise PippinError("A Core ML segment is called with other than its tensors.")
        given = dict(zip(self._inputs, map(as_feature, tensors[:count]), strict=True))
        outputs = self.model.run(given, self.model.state, observer)
        for index, name in zip(indices[count:], self._outputs, strict=True):
            made = outputs[name].to(values[index].dtype)
            values[index] = made if values[index].ndim else made.reshape(())


def _resolved(value: Any, values: list[Any]) -> Any:
    """A list holds the indices of its items, and -1 for None."""
    if isinstance(value, schema.IntList | schema.TensorList | schema.OptionalTensorList):
        return [None if index < 0 else values[index] for index in value.items]
    return value


def _primitive(name: str, arguments: list[Any]) -> Any:
    if name == "et_view":
        return arguments[0].reshape(arguments[1]).clone()
    for known in (f"operator.{name}", f"math.{name}", f"torch.{name}", name):
        if function := pure_op(known):
            return function(*arguments)
    raise PippinError(f"Pippin cannot run ExecuTorch's {name}.")


def _aten(name: str, arguments: list[Any]) -> Any:
    op = aten_op(name)
    if op is None or not only_computes(op):
        raise PippinError(f"This program calls {name}. Supply it, as in Program(path, ops=...).")
    positional, named = [], {}
    for slot, argument in zip(op._schema.arguments, arguments, strict=True):
        kind = str(slot.real_type)
        if argument is not None and "ScalarType" in kind:
            argument = get_scalar_type(schema.ScalarType(argument))
        elif "MemoryFormat" in kind:
            argument = None
        if slot.kwarg_only:
            named[slot.name] = argument
        else:
            positional.append(argument)
    return op(*positional, **named)
