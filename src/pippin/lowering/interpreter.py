"""Walks a captured graph, and folds, lowers, decomposes or refuses each call."""

import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from pippin.capture.nodes import SYMBOLIC, needed_by
from pippin.capture.origins import origin_of, refusal_of
from pippin.capture.trace.internals import pytree
from pippin.errors import Refusal
from pippin.lowering.builder import Builder, Expected
from pippin.lowering.constants import TorchConstant, logical_dtype
from pippin.lowering.decomposition import Decomposer
from pippin.lowering.folding import fold
from pippin.lowering.integers import as_integer, in_common_type
from pippin.lowering.registry import LOWERINGS, PAIR_LOWERINGS, bind, is_complex, look_up
from pippin.lowering.shapes import expand, settle
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Value, is_static
from pippin.package.types import DType, Target

_DEFAULT_CURE = "Write it with other ops, or register a lowering for it with pippin.lowers."


class Interpreter(Builder):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.refusals: dict[fx.Node, Refusal] = {}
        self.values: dict[fx.Node, Any] = {}
        """What each node of the top graph came to."""
        self._decomposer = Decomposer(self.sizes)
        self._decomposing: list[Any] = []

    def run(self, wanted: Iterable[fx.Node]) -> None:
        """Lowers the calls that `wanted` needs. It goes on past a refusal, to list them all."""
        results = set(wanted)
        for node in needed_by(results, self.values):
            if node not in self.values:
                self.origin = origin_of(node)
                try:
                    self.values[node] = self._evaluate(node, self.values)
                    if node in results:
                        self._require_returnable(node)
                except Unsupported as problem:
                    self.refuse(node, problem)

    def refuse(self, node: fx.Node, problem: Unsupported) -> None:
        """Records a refusal, and makes up a value of the right type for the calls after it."""
        refusal = refusal_of(node, problem.reason, problem.cure or _DEFAULT_CURE, problem.code)
        self.refusals[node] = replace(refusal, call=node.name)
        self.values[node] = pytree.tree_map(self._stand_in, node.meta.get("val"))

    def call_graph(self, module: fx.GraphModule, arguments: Iterable[Any]) -> Any:
        """Lowers a whole graph in place: a branch, a loop body or a decomposition."""
        graph = module.graph
        values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        output = graph.output_node()
        outer = self.node, self.results
        try:
            with self.sizes.own_symbols(graph):
                for node in needed_by(output.all_input_nodes):
                    if node not in values:
                        values[node] = self._evaluate(node, values)
        finally:
            self.node, self.results = outer
        return fx.map_arg(output.args[0], values.__getitem__)

    def expected(self, example: torch.Tensor) -> Expected:
        shape = tuple(map(self.sizes.resolve, example.shape))
        if example.is_complex():
            return Expected(example.dtype.to_real(), (*shape, 2))
        return Expected(example.dtype, shape)

    def _require_returnable(self, node: fx.Node) -> None:
        """Checks a constant result, which no op reads and so nothing else has checked."""
        constant = getattr(self.values[node], "operand", None)
        if isinstance(constant, TorchConstant):
            constant.require_fit()
            if not constant.size and not is_static(*self.expected(node.meta["val"]).shape):
                raise Unsupported(
                    "its result is empty and has a flexible size", "Do not return it."
                )

    def _evaluate(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if node.op == "get_attr":
            found = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return self.constant(found) if isinstance(found, torch.Tensor) else found
        example = node.meta.get("val")
        if isinstance(example, (*SYMBOLIC, int, float)):
            number = self.sizes.resolve(example)
            if self.sizes.knows(number):
                return number
        arguments: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        args, kwargs = arguments
        if node.target is operator.getitem:
            results, index = args
            if results[index] is None and example is not None:
                source = node.all_input_nodes[0].target
                raise Unsupported(f"result {index} of {source} is not computed")
            return results[index]

        examples = example if isinstance(example, list | tuple) else [example]
        self.node = node
        self.results = [self.expected(item) for item in examples if isinstance(item, torch.Tensor)]
        if len(self.results) == len(examples) > 0 and all(0 in r.shape for r in self.results):
            empties = [self.empty(result.dtype, result.shape) for result in self.results]
            return empties if examples is example else empties[0]
        result = self._lower(node, args, kwargs, values)
        if isinstance(example, list | tuple):
            return [self._conform(*pair) for pair in zip(result, example, strict=False)]
        return self._conform(result, example)

    def _lower(self, node: fx.Node, args: Any, kwargs: Any, values: dict[fx.Node, Any]) -> Any:
        op = node.target
        has_pairs = is_complex(node)
        lowering = look_up(PAIR_LOWERINGS if has_pairs else LOWERINGS, op)
        if not has_pairs and (lowering is None or lowering.folds):
            folded = fold(self, op, args, kwargs)
            if folded is not NotImplemented:
                return folded
        if lowering and (bound := bind(lowering.function, op, in_common_type(self, args), kwargs)):
            positional, named = bound
            if lowering.promotes:
                dtype = self.result.dtype
                positional = [
                    self.cast(x, dtype) if isinstance(x, Value) else x for x in positional
                ]
            lowered = lowering.function(self, *positional, **named)
            if lowered is not NotImplemented:
                return lowered
        decomposed = None if self._decomposing.count(op) > 1 else self._decomposer.decompose(node)
        if decomposed is None:
            subject = f"it needs {op}, and " if self._decomposing else ""
            form = "this form of it" if lowering else "it"
            form += " on complex numbers" if has_pairs else ""
            raise Unsupported(f"{subject}Core ML has no op for {form}")
        graph, feeds = decomposed
        self._decomposing.append(op)
        try:
            return self.call_graph(graph, [values[feed] for feed in feeds])
        finally:
            self._decomposing.pop()

    def _conform(self, result: Any, example: Any) -> Any:
        """Gives a result the dtype and the sizes that the exported graph has for it."""
        if isinstance(example, SYMBOLIC):
            return self._name_number(result, self.sizes.resolve(example))
        if not isinstance(example, torch.Tensor) or result is None:
            return result
        expected = self.expected(example)
        if 0 in expected.shape:
            return self.empty(expected.dtype, expected.shape)
        for size, found in zip(expected.shape, result.shape, strict=False):
            if is_static(found) and isinstance(size, sympy.Symbol) and not self.sizes.knows(size):
                self.sizes.fixed[size] = found
        shape = self.expected(example).shape
        if result.rank == len(shape) and not is_static(*shape):
            # What is computed from an empty tensor has 1 for each flexible size.
            pairs = zip(result.shape, shape, strict=True)
            result = expand(result, [new if old == 1 else old for old, new in pairs])
        result = settle(self.cast(result, expected.dtype), shape)
        return as_integer(result, example.dtype, self.node.target)

    def _name_number(self, result: Any, expression: Any) -> Any:
        """Ties the symbol that PyTorch made up for an `item()` to the value that it stands for."""
        if self.sizes.knows(expression):
            return expression
        (symbol,) = expression.free_symbols
        if isinstance(result, Value):
            self.sizes.bind(symbol, self.cast(result, DType.INT32) if symbol.is_integer else result)
            return expression
        self.sizes.fixed[symbol] = sympy.sympify(
            int(result) if isinstance(result, bool) else result
        )
        return result

    def _stand_in(self, example: Any) -> Any:
        if isinstance(example, SYMBOLIC):
            return self._name_number(self.variable("", DType.FP32, ()), self.sizes.resolve(example))
        if not isinstance(example, torch.Tensor):
            return example
        dtype = logical_dtype(example.dtype.to_real())
        value = self.variable("", dtype, self.expected(example).shape)
        self.sizes.learn(value)
        return value
