"""The kernel calls of a saved program, made on PyTorch's kernels."""

from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from torch import Tensor

from pippin.capture.trace.internals import pytree
from pippin.errors import PippinError
from pippin.executorch.memory import Memory
from pippin.runtime.plan import Ops, cpu_call
from pippin.runtime.pure_ops import aten_op, only_computes, pure_op


def call_kernel(operator: Any, indices: list[int], memory: Memory, ops: Ops) -> None:
    """The last index is for the result. Those before are the arguments, `out` ones included."""
    *arguments, result = [memory[index] for index in indices]
    namespace, name = operator.name.split("::")
    with cpu_call(f"{namespace}.{name}"):
        if namespace == "aten":
            made = _aten(f"aten.{name}.{operator.overload or 'default'}", arguments)
        elif namespace == "executorch_prim":
            made = _primitive(name, arguments)
        elif name == "_empty_dim_order":
            made = result.new_zeros(arguments[0])
        elif namespace == "dim_order_ops":
            made = arguments[0]
        elif supplied := ops.get(f"{namespace}.{name}"):
            made = supplied(*arguments[: -len(pytree.tree_leaves(result))])
        else:
            raise PippinError("It is a custom op. Supply it, as in Program(path, ops=...).")
        memory[indices[-1]] = pytree.tree_leaves(made) if isinstance(result, list) else made


def _primitive(name: str, arguments: list[Any]) -> Any:
    if name == "et_view":
        return arguments[0].reshape(arguments[1])
    for known in (f"operator.{name}", f"math.{name}", f"torch.{name}", name):
        if function := pure_op(known):
            return function(*arguments)
    raise PippinError("Pippin cannot run this primitive of ExecuTorch.")


def _aten(name: str, arguments: list[Any]) -> Any:
    op = aten_op(name)
    if op is None or not only_computes(op):
        raise PippinError("Pippin runs only PyTorch's pure tensor ops.")
    positional, named, outs = [], {}, []
    for slot, argument in zip(op._schema.arguments, arguments, strict=True):
        kind = str(slot.real_type)
        if slot.is_out:
            # It has the largest size that it may take. PyTorch resizes only an empty one quietly.
            argument = pytree.tree_map_only(Tensor, lambda out: out.new_empty(0), argument)
            outs.append(argument)
        elif argument is not None and "ScalarType" in kind:
            argument = get_scalar_type(schema.ScalarType(argument))
        elif "MemoryFormat" in kind:
            argument = None
        if slot.kwarg_only:
            named[slot.name] = argument
        else:
            positional.append(argument)
    result = op(*positional, **named)
    return outs[0] if len(outs) == 1 else outs or result
