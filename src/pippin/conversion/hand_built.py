"""Converts a program written with coremltools' MIL builder, at listed sizes."""

from typing import Any

import torch
from torch import Tensor, nn

from pippin.apple import mil
from pippin.conversion import sizes as named_sizes
from pippin.conversion.classifier import add_classifier, is_bounded_as_probabilities
from pippin.conversion.draft import Draft, one_package, recommend_units
from pippin.conversion.options import INTERFACE_OPTIONS, LANGUAGE_OPTIONS, Options
from pippin.errors import PippinError
from pippin.lowering import Lowered, Plan, finish
from pippin.lowering.hand_built import translate
from pippin.lowering.lowered import LoweredModel
from pippin.package.interface import Feature
from pippin.package.program import Model
from pippin.package.signature import Branch, Leaf, Signature, Tree
from pippin.runtime import LoadedModel, from_model
from pippin.verification.agreement import FULL_TOLERANCE, HALF_TOLERANCE
from pippin.verification.calls import Call, sample_calls
from pippin.verification.reference import CallVerifier
from pippin.verification.runs import given_runs
from pippin.verification.samples import Input, Role, stressed


def hand_built_draft(program: Any, options: Options) -> Draft:
    """It has no PyTorch model, so the package is verified against the program in float32."""
    unused = (*LANGUAGE_OPTIONS, "dynamic_shapes", *(x for x in INTERFACE_OPTIONS if x != "labels"))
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
    part = one_package(functions, options)

    def decorate(model: Model) -> None:
        for function in model.functions.values() if options.labels is not None else ():
            needs_softmax = not is_bounded_as_probabilities(function)
            add_classifier(function, options.labels or (), needs_softmax=needs_softmax)
        recommend_units(model)

    return Draft([part], lambda _: _verifier(part, options), decorate=decorate)


def _verifier(part: LoweredModel, options: Options) -> CallVerifier:
    finished = {name: finish(each, Plan(is_full=True)) for name, each in part.functions.items()}
    full, random = from_model(part.assemble(finished)), torch.Generator().manual_seed(0)
    calls: list[Call] = []
    for name, function in finished.items():
        features, module = function.interface.inputs, _Program(full.entry(name))
        for row in range(max(len(feature.enumerated or [()]) for feature in features)):
            example = {feature.name: _sample(feature, row, random) for feature in features}
            result = module(**example)
            outputs = Branch(kind="dict", keys=list(result), children=[*_leaves(result).values()])
            signature = Signature(parameters=[], arguments=_leaves(example), result=outputs)
            label = f"{name}, sample {row + 1}"
            calls.append(Call(name, module, signature, ((), example), "noise", label))
            floats = (item for item in example.items() if item[1].is_floating_point())
            inputs = {key: Input(value, Role.SIGNAL) for key, value in floats}
            calls += [
                calls[-1].with_features(
                    values, title=stress.title, label=f"{label}: {stress.title}", kind=stress.kind
                )
                for stress, values in (() if row else stressed(inputs, is_cheap=False))
            ]
    calls += sample_calls(options.samples, full, [call for call in calls if call.title == "noise"])
    usual = FULL_TOLERANCE if options.precision == "float32" else HALF_TOLERANCE
    return CallVerifier(
        given_runs(calls, has_state=False),
        lambda models, **how: from_model(models[0], **how),
        options.tolerance or usual,
        against="the program in float32",
    )


class _Program(nn.Module):
    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self.loaded = model

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return self.loaded.run(inputs, self.loaded.make_state())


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
