"""An exported program as something to capture. It is run again, and so never changed."""

import math
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from pippin.capture.nodes import traced_size
from pippin.capture.sizes.dims import Dims, Flexible, Form, Multiple
from pippin.capture.trace.internals import pytree, reorder_kwargs
from pippin.capture.trace_input import TraceInput, bind, dims_of
from pippin.errors import PippinError
from pippin.package.names import legal

# It names the device and the dtype that the program was exported with.
_SKIPPED = torch.ops.aten._assert_tensor_metadata.default
_OPENS_SUBCLASS = "export.access_subclass_inner_tensor.default"


class _Runner(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if str(target) == _OPENS_SUBCLASS:
            return getattr(*args)
        if target is torch.ops.aten._assert_scalar.default:
            return torch._check(args[0])
        return None if target is _SKIPPED else target(*args, **kwargs)


def example_of(program: ExportedProgram) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The program's own example, or one of ones if it was saved without."""
    if program.example_inputs:
        return program.example_inputs

    items = [
        torch.ones(list(map(traced_size, x.shape)), dtype=x.dtype)
        if isinstance(x, Tensor)
        else traced_size(x)
        for x in _inputs(program)
    ]
    return pytree.tree_unflatten(items, program.call_spec.in_spec)


def exported_input(
    program: ExportedProgram, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> TraceInput:
    module = program.module()
    in_spec, out_spec = program.call_spec

    def run(*args: Any, **kwargs: Any) -> Any:
        runner = _Runner(module)
        runner.extra_traceback = False
        results = runner.run(*pytree.tree_leaves((args, kwargs)), enable_io_processing=False)
        return pytree.tree_unflatten(pytree.tree_leaves(results, _is_none), out_spec)

    keywords = in_spec.child(1).context
    if set(keywords) == kwargs.keys():
        kwargs = reorder_kwargs(kwargs, in_spec)
    given, layout = pytree.tree_flatten((args, kwargs))
    if layout != in_spec:
        raise PippinError(
            "The example is not in the form that the program was exported with. Leave it out, and"
            " the program's own is used."
        )
    bound = bind(module.forward, args, kwargs)
    names = list(bound.signature.parameters)
    paths = pytree.tree_leaves_with_path(dict(zip(names, args, strict=False)) | kwargs)
    labels = [
        legal(pytree.keystr(path).replace("'", "")[1:-1].replace("][", "_")) for path, _ in paths
    ]
    dims = _own_dims(program, labels, given)
    if dynamic_shapes is not None:
        dims = _renamed(dims, dims_of(module.forward, bound, args, kwargs, dynamic_shapes))
    return TraceInput(run, module, names, args, kwargs, dims, is_exported=True)


def _is_none(item: Any) -> bool:
    return item is None


def _inputs(program: ExportedProgram) -> list[Any]:
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    return [
        getattr(spec.arg, "value", node.meta.get("val"))
        for node, spec in pairs
        if spec.kind is torch.export.graph_signature.InputKind.USER_INPUT
    ]


def _own_dims(program: ExportedProgram, labels: list[str], given: list[Any]) -> Dims:
    """Reads a program's flexible sizes. One that has lost its name is named by its first axis."""
    dims = Dims()
    names: dict[sympy.Symbol, str] = {}

    def read(size: Any, example: int, label: str, is_number: bool = False) -> int | Multiple:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            if int(size) != example:
                raise PippinError(f"The program was exported with {label}={size}, not {example}.")
            return example
        offset, term = size.node.expr.as_coeff_Add()
        factor, root = term.as_coeff_Mul()
        if not root.is_Symbol or not factor.is_Integer:
            raise PippinError(
                f"The program's size {label} is {size}. Export it with a named Dim for that axis."
            )
        name = names.setdefault(root, _declared_name(size, root) or label)
        allowed = program.range_constraints.get(root) or size.node.shape_env.var_to_range[root]
        lower, upper = (
            int(end) if end.is_Integer else float(end) for end in (allowed.lower, allowed.upper)
        )
        value = (example - int(offset)) // int(factor)
        lower = lower if is_number or offset > 0 else max(lower, 1)
        dims.flexible.setdefault(name, Flexible(lower, upper, value, is_number=is_number))
        return Multiple(name, int(factor), int(offset))

    for label, traced, example in zip(labels, _inputs(program), given, strict=True):
        form: Form = None
        if isinstance(traced, Tensor):
            if not isinstance(example, Tensor) or example.ndim != traced.ndim:
                raise PippinError(f"The program takes {label} as a tensor of rank {traced.ndim}.")
            sizes = enumerate(zip(traced.shape, example.shape, strict=True))
            form = tuple(read(*pair, f"{label}_{axis}") for axis, pair in sizes)
        elif isinstance(traced, torch.SymInt):
            number = read(traced, example, label, is_number=True)
            form = number if isinstance(number, Multiple) else None
        dims.forms.append(form)
    return dims


def _declared_name(size: torch.SymInt, root: sympy.Symbol) -> str | None:
    shape_env = size.node.shape_env
    sources = shape_env.var_to_sources.get(root, ())
    names = (shape_env.source_name_to_debug_name.get(s.name, s.name) for s in sources)
    return next((name for name in names if name.isidentifier() and name != root.name), None)


def _renamed(own: Dims, wanted: Dims) -> Dims:
    """Applies `dynamic_shapes`, which may name, narrow or fix the program's flexible sizes."""
    for old_form, new_form in zip(own.forms, wanted.forms, strict=True):
        for old, new in zip(_sizes(old_form), _sizes(new_form), strict=True):
            if not isinstance(new, Multiple):
                continue
            if not isinstance(old, Multiple):
                raise PippinError(
                    f"The program was exported with a fixed size where dynamic_shapes has"
                    f" {new.name}. Export it again with that Dim, or pass its module."
                )
            allowed, asked = own.flexible[old.name], wanted.flexible[new.name]
            lower, upper = (
                (end * old.factor + old.offset - new.offset) / new.factor
                for end in (allowed.lower, allowed.upper)
            )
            wanted.flexible[new.name] = replace(
                asked,
                lower=asked.lower if asked.lower >= lower else math.ceil(lower),
                upper=asked.upper if asked.upper <= upper else math.floor(upper),
            )
    return wanted


def _sizes(form: Form) -> tuple[Any, ...]:
    return (form,) if form is None or isinstance(form, Multiple) else form
