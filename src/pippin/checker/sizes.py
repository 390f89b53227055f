"""The shape of every value in a function, for given inputs."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from pippin.checker.graph import Graph, inline, is_constexpr, tensor
from pippin.errors import PippinError
from pippin.package.inference import MOST_VALUES, Form, infer
from pippin.package.interface import Feature
from pippin.package.program import Operand, Operation
from pippin.quiet import quietly

Inputs = Mapping[str, Sequence[int] | np.ndarray]
"""By name, an input's shape, or an array where a size depends on its values."""


class Sizes:
    """Inputs that are not given have their default shapes."""

    def __init__(self, graph: Graph, inputs: Inputs) -> None:
        self._graph = graph
        self._forms: dict[Operand, Form] = {}
        features = {each.name: each for each in graph.interface.inputs}
        if unknown := inputs.keys() - features.keys():
            raise PippinError(
                f"{graph.name} has no input {min(unknown)!r}. It has {', '.join(features)}."
            )
        self.inputs: dict[str, tuple[int, ...]] = {}
        """The shapes of the flexible inputs."""
        for variable in graph.function.inputs:
            if feature := features.get(variable.name):
                form = self._forms[variable] = _input(variable, feature, inputs.get(variable.name))
                if None in tensor(variable).shape:
                    self.inputs[variable.name] = form.shape
        if any(None in tensor(each).shape for each in graph.function.variables()):
            for op in graph.complete:
                self._follow(op)

    def shape(self, operand: Operand) -> tuple[int | None, ...]:
        """None for a size that depends on data."""
        return self._forms.get(operand, tensor(operand)).shape

    def _form(self, operand: Operand) -> Form:
        if operand not in self._forms:
            of, data = tensor(operand), inline(operand)
            is_sizes = data is not None and (data.size <= MOST_VALUES or of.dtype.is_integer)
            values = None if data is None or not is_sizes else tuple(data.ravel().tolist())
            self._forms[operand] = Form(
                of.dtype, of.shape, self._graph.is_constant(operand), values
            )
        return self._forms[operand]

    def _follow(self, op: Operation) -> None:
        if op.blocks or is_constexpr(op) or any(None in self.shape(each) for each in op.operands()):
            return
        forms = {name: tuple(map(self._form, given)) for name, given in op.inputs.items()}
        is_known = op.type == "shape" or all(
            form.values is not None for given in forms.values() for form in given
        )
        if is_known or any(None in tensor(each).shape for each in op.outputs):
            # A malformed op is the business of the rules. Here its sizes just stay unknown.
            with suppress(ValueError, TypeError, KeyError, IndexError, ArithmeticError):
                for output, form in zip(op.outputs, self._results(op, forms), strict=True):
                    shape = tuple(size if isinstance(size, int) else None for size in form.shape)
                    values = form.values if is_known else None
                    self._forms[output] = Form(tensor(output).dtype, shape, values=values)

    def _results(self, op: Operation, forms: dict[str, tuple[Form, ...]]) -> Sequence[Form]:
        dtype, shape = tensor(op.outputs[0]).dtype, _grown(op.type, forms)
        if shape and math.prod(shape) > MOST_VALUES:
            return [Form(dtype, shape)]
        with quietly():
            return infer(op.type, self._graph.target, tuple(forms.items())).outputs


def _grown(op_type: str, forms: dict[str, tuple[Form, ...]]) -> tuple[int, ...]:
    """The shape of a result that coremltools would build whole, however large."""
    values = {name: given[0].values or () for name, given in forms.items()}
    match op_type:
        case "fill":
            return values["shape"]
        case "fill_like":
            return forms["ref_tensor"][0].shape
        case "tile":
            return tuple(map(math.prod, zip(forms["x"][0].shape, values["reps"], strict=True)))
        case "range_1d":
            (start,), (end,), (step,) = (values[name] for name in ("start", "end", "step"))
            return (max(0, math.ceil((end - start) / step)),)
    return ()


def _input(variable: Operand, feature: Feature, given: Sequence[int] | np.ndarray | None) -> Form:
    declared = tensor(variable)
    if given is None:
        fits = None in declared.shape and len(feature.shape) == len(declared.shape)
        return Form(declared.dtype, feature.shape if fits else declared.shape)
    is_array = isinstance(given, np.ndarray)
    shape = np.shape(given) if is_array else tuple(given)
    if feature.enumerated:
        allowed, fits = " or ".join(map(str, feature.enumerated)), shape in feature.enumerated
    else:
        ranges = feature.ranges or [(size, size) for size in feature.shape]
        allowed = " to ".join(dict.fromkeys(map(str, zip(*ranges, strict=True))))
        fits = len(shape) == len(ranges) and all(
            lower <= size and (upper < 0 or size <= upper)
            for size, (lower, upper) in zip(shape, ranges, strict=True)
        )
    if not fits:
        raise PippinError(f"{feature.name} cannot have the shape {shape}. It takes {allowed}.")
    is_known = is_array and math.prod(shape) <= MOST_VALUES
    return Form(declared.dtype, shape, values=tuple(np.ravel(given).tolist()) if is_known else None)
