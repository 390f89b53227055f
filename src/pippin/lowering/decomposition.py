"""The long tail: a call with no lowering is traced into simpler calls, once for each form."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import sympy
import torch
from torch import fx

from pippin.capture.nodes import SYMBOLIC, mutates
from pippin.capture.trace.internals import (
    FakeTensorMode,
    OpOverload,
    ShapeEnv,
    decomposition_table,
    detect_fake_mode,
    enable_python_dispatcher,
    make_fx,
    pytree,
)
from pippin.lowering.registry import DECOMPOSITIONS, PAIR_DECOMPOSITIONS, is_complex, look_up
from pippin.lowering.sizes import Sizes
from pippin.lowering.unsupported import Unsupported


class _Declined(Exception):
    pass


class Decomposer:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._traced: dict[Hashable, fx.GraphModule | None] = {}

    @functools.cached_property
    def _static_mode(self) -> FakeTensorMode:
        return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)

    def decompose(self, node: fx.Node) -> tuple[fx.GraphModule, list[fx.Node]] | None:
        """A graph that computes `node`, and the nodes that feed its placeholders."""
        candidates = _candidates(node)
        if not candidates:
            return None
        leaves, layout = pytree.tree_flatten((node.args, node.kwargs))
        examples = [leaf.meta.get("val") if isinstance(leaf, fx.Node) else leaf for leaf in leaves]
        forms = [self._form(example) for example in examples]
        is_static = not any(isinstance(leaf, sympy.Basic) for leaf in pytree.tree_leaves(forms))
        variable_kinds = torch.Tensor if is_static else (torch.Tensor, *SYMBOLIC)
        varying = [i for i, example in enumerate(examples) if isinstance(example, variable_kinds)]

        key = (node.target, layout, repr(forms))
        if key not in self._traced:
            if is_static:
                examples = list(map(self._static_example, examples, forms))

            def call(decomposition: Callable[..., Any], *variables: Any) -> Any:
                filled = dict(enumerate(examples)) | dict(zip(varying, variables, strict=True))
                args, kwargs = pytree.tree_unflatten(filled.values(), layout)
                # The lists of a graph are immutable, and some decompositions write to theirs.
                args = [list(item) if isinstance(item, list) else item for item in args]
                result = decomposition(*args, **kwargs)
                if result is NotImplemented:
                    raise _Declined
                return tuple(result) if isinstance(result, tuple) else result

            attempts = (
                self._trace(functools.partial(call, candidate), [examples[i] for i in varying])
                for candidate in candidates
            )
            self._traced[key] = next((graph for graph in attempts if graph is not None), None)
        graph = self._traced[key]
        return None if graph is None else (graph, [leaves[i] for i in varying])

    def _form(self, example: Any) -> Any:
        if isinstance(example, torch.Tensor):
            return example.dtype, [self._sizes.resolve(size) for size in example.shape]
        return self._sizes.resolve(example)

    def _static_example(self, example: Any, form: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return form
        with self._static_mode:
            return torch.empty(form[1], dtype=form[0])

    def _trace(self, function: Callable[..., Any], examples: list[Any]) -> fx.GraphModule | None:
        mode = detect_fake_mode(examples) or self._static_mode
        symbolic = [example for example in examples if isinstance(example, SYMBOLIC)]
        shape_env = symbolic[0].node.shape_env if symbolic else mode.shape_env
        guards = shape_env.guards if shape_env else []
        guards_before = len(guards)

        def trace(traced: Callable[..., Any]) -> fx.GraphModule:
            with mode, enable_python_dispatcher(), torch.no_grad():
                # A new object for each, as one tensor passed twice would become one placeholder.
                distinct = [e.detach() if isinstance(e, torch.Tensor) else e for e in examples]
                return make_fx(lambda *variables: traced(*variables))(*distinct)

        try:
            graph = trace(function)
            if any(map(mutates, graph.graph.nodes)):
                # Of the graph: a composite kernel that is called directly escapes the transform.
                graph = trace(torch.func.functionalize(graph))
            if any(map(mutates, graph.graph.nodes)):
                raise Unsupported("it writes to one of its arguments")
        except _Declined:
            return None
        except Unsupported:
            raise
        except Exception as error:
            # PyTorch's decompositions raise anything at all on forms that they do not cover.
            first_line = str(error).strip().partition("\n")[0].rstrip(".")
            raise Unsupported(f"PyTorch cannot decompose this form ({first_line})") from error
        for guard in guards[guards_before:]:
            if not self._sizes.always_holds(guard.expr):
                raise Unsupported(
                    "this form converts only when its sizes are fixed",
                    "Give the axes that it acts on fixed sizes, or list them with sizes=.",
                    "flexible-size",
                )
        return graph


def _candidates(node: fx.Node) -> list[Callable[..., Any]]:
    op = node.target
    if not isinstance(op, OpOverload):
        return [DECOMPOSITIONS[op]] if op in DECOMPOSITIONS else []
    found = [
        look_up(PAIR_DECOMPOSITIONS if is_complex(node) else DECOMPOSITIONS, op),
        op.decompose if op._can_decompose() else None,
        decomposition_table.get(op),
    ]
    return [candidate for candidate in found if candidate]
