"""Runs a saved ExecuTorch program on any machine.

ExecuTorch's own runtime has the Core ML delegate only on Apple's systems. Here the program's
instructions are followed in Python: segments run on Pippin's runtime, and kernels on PyTorch's.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary
from torch import Tensor

from pippin.errors import PippinError
from pippin.executorch.backend import DELEGATE, feature_names, predict_on_zeros, unpack
from pippin.executorch.instructions import call_kernel
from pippin.executorch.memory import Memory
from pippin.package.layout import PathLike
from pippin.package.program import Model
from pippin.runtime import Emulation, Observer, from_model
from pippin.runtime.plan import Ops, as_feature


class Program:
    """A .pte file that you trust. Its methods take and give flat lists, and keep their state.

    `ops` has a function for each custom op, as `pippin.load` takes them, and so is `emulate`.
    `segments` run in place of those in the file.
    """

    def __init__(
        self,
        path: PathLike,
        ops: Ops | None = None,
        segments: Sequence[Model] | None = None,
        emulate: Emulation | None = None,
    ) -> None:
        try:
            self._file = deserialize_pte_binary(Path(path).expanduser().read_bytes())
        except Exception as error:  # The deserializer raises many types over a bad file.
            raise PippinError(f"ExecuTorch cannot read {path} as a program.") from error
        self._ops = ops or {}
        self._plans = {plan.name: plan for plan in self._file.program.execution_plan}
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        for delegate in (each for plan in self._plans.values() for each in plan.delegates):
            if delegate.id != DELEGATE:
                raise PippinError(f"This program uses {delegate.id}, which Pippin cannot run.")
        if segments is None:
            blobs = (bytes(each.data) for each in self._file.program.backend_delegate_data)
            found = [unpack(blob, Path(tempfile.mkdtemp(dir=self._folder.name))) for blob in blobs]
        else:
            found = [(segment, *feature_names(segment)) for segment in segments]
        self.segments = [segment for segment, _, _ in found]
        self._delegates = {
            name: [
                _Delegate(*found[each.processed.index], emulate=emulate) for each in plan.delegates
            ]
            for name, plan in self._plans.items()
        }
        self.reset_state()

    def reset_state(self) -> None:
        self._memories = {name: Memory(self._file, plan) for name, plan in self._plans.items()}
        for delegates in self._delegates.values():
            for delegate in delegates:
                delegate.model.reset_state()

    def __call__(
        self, *inputs: Any, method: str = "forward", observer: Observer | None = None
    ) -> list[Any]:
        if method not in self._plans:
            raise PippinError(f"There is no method {method!r}. There are {list(self._plans)}.")
        plan, memory = self._plans[method], self._memories[method]
        if len(inputs) != len(plan.inputs):
            raise PippinError(f"{method} takes {len(plan.inputs)} inputs, not {len(inputs)}.")
        for index, given in zip(plan.inputs, inputs, strict=True):
            memory[index] = given
        instructions, position = plan.chains[0].instructions, 0
        while position < len(instructions):
            step, position = instructions[position].instr_args, position + 1
            if isinstance(step, schema.KernelCall):
                call_kernel(plan.operators[step.op_index], step.args, memory, self._ops)
            elif isinstance(step, schema.DelegateCall):
                self._delegates[method][step.delegate_index].run(step.args, memory, observer)
            elif isinstance(step, schema.MoveCall):
                memory.move(step.move_from, step.move_to)
            elif isinstance(step, schema.JumpFalseCall) and not memory[step.cond_value_index]:
                position = step.destination_instruction
        outputs = [memory[index] for index in plan.outputs]
        return [each.clone() if isinstance(each, Tensor) else each for each in outputs]


class _Delegate:
    """Does as the Core ML delegate does: only tensors, of rank 1 or more, cast both ways.

    It reads an input by its strides, but writes each output as if it were contiguous.
    """

    def __init__(
        self, package: Model, inputs: list[str], outputs: list[str], *, emulate: Emulation | None
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self.model = from_model(package, emulate=emulate)
        predict_on_zeros(package)

    def run(self, indices: list[int], memory: Memory, observer: Observer | None) -> None:
        tensors = [memory[index] for index in indices]
        count = len(self._inputs)
        if len(tensors) != count + len(self._outputs) or not all(map(torch.is_tensor, tensors)):
            raise PippinError("A Core ML segment is called with other than its tensors.")
        given = dict(zip(self._inputs, map(as_feature, tensors[:count]), strict=True))
        outputs = self.model.run(given, self.model.state, observer)
        for index, name in zip(indices[count:], self._outputs, strict=True):
            memory.fill(index, outputs[name] if memory[index].ndim else outputs[name].reshape(()))
