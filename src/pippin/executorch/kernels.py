"""Which ops ExecuTorch can run on the CPU."""

import functools
import re
from importlib.resources import files
from typing import Any

import torch
from executorch.exir.operator.convert import to_out_variant
from executorch.exir.tracer import _default_decomposition_table
from torch import fx

from pippin.capture.trace.internals import (
    OpOverload,
    detect_fake_mode,
    enable_python_dispatcher,
    make_fx,
)

# Its runtime has these built in, or it rewrites them to ops on dim orders.
_BUILT_IN = {"_local_scalar_dense", "sym_size.int", "sym_numel", "empty.memory_format"}


@functools.cache
def _portable_kernels() -> set[str]:
    listing = (files("executorch") / "kernels" / "portable" / "functions.yaml").read_text("utf-8")
    names = {*re.findall(r"^- op: (\S+)", listing, re.MULTILINE), *_BUILT_IN}
    return {f"aten::{name}" for name in names}


@functools.cache
def has_kernel(op: Any) -> bool:
    if not isinstance(op, OpOverload) or op.is_view or not op._schema.returns:
        return True  # ExecuTorch rewrites these itself.
    try:
        forms = [op, to_out_variant(op)[0]]
    except (AssertionError, RuntimeError):
        forms = [op]
    return any(form.name() in _portable_kernels() for form in forms)


@functools.cache
def _decompositions() -> dict[OpOverload, Any]:
    return dict(_default_decomposition_table().items())


def passes_verifier(op: OpOverload) -> bool:
    """Whether the edge dialect takes an op that a partitioner asks to keep whole."""
    is_core = not {torch.Tag.core, torch.Tag.view_copy}.isdisjoint(op.tags)
    return is_core or op.namespace != "aten" or op in _decompositions()


def ops_without_kernels(call: fx.Node) -> list[OpOverload]:
    """Among those that ExecuTorch will decompose a call of the ATen dialect into."""
    if not isinstance(op := call.target, OpOverload) or has_kernel(op):
        return []
    sources = call.all_input_nodes
    examples = [source.meta["val"] for source in sources]

    def run(*given: Any) -> Any:
        by_node = dict(zip(sources, given, strict=True))
        args, kwargs = fx.map_arg((call.args, call.kwargs), by_node.__getitem__)
        return op(*args, **kwargs)

    if (mode := detect_fake_mode([*examples, call.meta.get("val")])) is None or not mode.shape_env:
        return []
    fresh_sizes = mode.shape_env.ignore_fresh_unbacked_symbols()
    with mode, fresh_sizes, enable_python_dispatcher(), torch.no_grad():
        traced = make_fx(run, _decompositions())(*examples)
    return [node.target for node in traced.graph.nodes if not has_kernel(node.target)]
