"""Converts a program written with coremltools' MIL builder, at listed sizes."""

from typing import Any

import torch
from torch import Tensor, nn

from pippin.apple import mil
from pippin.conversion import sizes as named_sizes
from pippin.conversion.draft import Draft
from pippin.conversion.options import LANGUAGE_OPTIONS, Options
from pippin.errors import PippinError
from pippin.lowering import Lowered
from pippin.lowering.hand_built import translate
from pippin.package.interface import Feature
from pippin.package.signature import Branch, Leaf, Signature, Tree
from pippin.runtime import LoadedModel, from_model
from pippin.verification.calls import given_call
from pippin.verification.reference import Reference


class HandBuiltJob(Draft):
    """It has no PyTorch model, so the package is verified against the program in float32."""

    def __init__(self, program: Any, options: Options) -> None:
        unused = (*LANGUAGE_OPTIONS, "dynamic_shapes", "images")
        options.forbid(unused, "a MIL program declares its own inputs")
        rows = [{}] if options.sizes is None else named_sizes.combinations(options.sizes)
        known = {name for function in program.functions.values() for name in _symbols(function)}
        if known != rows[0].keys():
            raise PippinError(
                f"The symbolic sizes are {sorted(known)}, and sizes lists {list(rows[0])}."
                " Give the values of each, and of no others."
            )
        functions: dict[str, Lowered] = {}
        for entry, function in program.functions.items():
            own = named_sizes.restricted(rows, _symbols(function))
            has_state = any(mil.types.is_state(var.sym_type) for var in function.inputs.values())
            functions |= _lower(
                entry, function, own, options, len(program.functions) == 1 and not has_state
            )
        super().__init__(functions, options)

    def make_reference(self) -> Reference:
        full = from_model(self._build(None))
        generator = torch.Generator().manual_seed(0)
        calls = []
        for name, function in full.package.functions.items():
            inputs = function.interface.inputs
            for row in range(max(len(feature.enumerated or [()]) for feature in inputs)):
                example = {feature.name: _sample(feature, row, generator) for feature in inputs}
                result = full.entry(name).run(example, full.make_state())
                signature = Signature(
                    parameters=[],
                    arguments=_leaves(example),
                    result=Branch(
                        kind="dict", keys=list(result), children=[*_leaves(result).values()]
                    ),
                )
                label = f"{name}, sample {row + 1}"
                calls.append(
                    given_call(name, _Program(full.entry(name)), signature, ((), example), label)
                )
        return Reference(calls, name="the program in float32")


class _Program(nn.Module):
    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self.loaded = model

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return self.loaded.run(inputs, self.loaded.state)


def _symbols(function: Any) -> set[str]:
    shapes = (var.shape for var in function.inputs.values())
    return {size.name for shape in shapes for size in shape if hasattr(size, "free_symbols")}


def _lower(
    entry: str,
    function: Any,
    rows: list[named_sizes.Combination],
    options: Options,
    may_enumerate: bool,
) -> dict[str, Lowered]:
    def shape(name: str, row: named_sizes.Combination) -> tuple[int, ...]:
        sizes = function.inputs[name].shape
        return tuple(
            row[size.name] if hasattr(size, "free_symbols") else int(size) for size in sizes
        )

    if may_enumerate and len(named_sizes.varying(rows)) == 1:
        lowered = translate(function, options.target)
        named_sizes.enumerate_shapes(lowered.function, rows, shape, options.target)
        return {entry: lowered}
    if rows == [{}]:
        return {entry: translate(function, options.target)}
    names = [named_sizes.variant_name(entry, row) for row in rows]
    scratch = mil.Program()
    scratch.add_function("source", function)
    materialize = mil.passes.defs.symbol_transform.materialize_symbolic_shape_program()
    materialize.source_function_name = "source"
    materialize.function_name_to_materialization_map = {
        name: {feature: shape(feature, row) for feature in function.inputs}
        for name, row in zip(names, rows, strict=True)
    }
    materialize.apply(scratch)
    return {name: translate(scratch.functions[name], options.target) for name in names}


def _leaves(tensors: dict[str, Tensor]) -> dict[str, Tree]:
    return {
        name: Leaf(feature=name, dtype="float64", rank=each.ndim) for name, each in tensors.items()
    }


def _sample(feature: Feature, row: int, generator: torch.Generator) -> Tensor:
    shape = feature.enumerated[row] if feature.enumerated else feature.shape
    if not feature.dtype.is_float:
        return torch.zeros(shape, dtype=torch.int32)
    return torch.randn(shape, generator=generator).half().float()
